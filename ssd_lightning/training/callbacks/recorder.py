"""Keeps a history and a best checkpoint for each member, where Lightning keeps them for a whole module."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from ssd_lightning.config import Config, build
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint, ModelMetadata, save
from ssd_lightning.inference.nms_caps import default_caps, raised_caps
from ssd_lightning.model import NMS
from ssd_lightning.runs.folder import Group, Metrics, Run
from ssd_lightning.training import Member, SSDModule
from ssd_lightning.training.fine_tuning import continues_training
from ssd_lightning.training.member import StopReason
from ssd_lightning.training.saving import UNTUNED_SCORE


@dataclass(eq=False)
class Training:
    """A training is one member, the runs that it serves, and what has been recorded of it.

    Attributes:
        runs: They differ only in `nms`. The first one's folder holds the best checkpoint during the training.
        history: A row of metrics for each epoch.
        best_score: The best value of the monitor so far.
        best: The best checkpoint, once the member has been given its weights.
        holds_best: The member's latest validation in this process was its best, so it need not be repeated.
        unscored_epoch: The epoch of the member's present weights, unless they have been validated. 0 is the start.
        lr: The head's learning rate after the member's latest step.
    """

    member: Member
    runs: list[Run]
    history: list[Metrics] = field(default_factory=list)
    best_score: float | None = None
    best: Checkpoint | None = None
    holds_best: bool = False
    unscored_epoch: int | None = None
    lr: float = 0.0

    @cached_property
    def config(self) -> Config:
        return self.runs[0].config

    def record(self, epoch: int, metrics: Metrics) -> None:
        if not self.history or self.history[-1]["epoch"] != epoch:
            self.history.append({"epoch": epoch})
        self.history[-1].update(metrics)

    def save_best(self, run: Run, score_threshold: float) -> int:
        """Writes the best weights as this run's `best.ckpt`, with its own config. Returns their epoch."""
        assert self.best is not None
        replace(self.best, config=run.config, score=score_threshold).save(run.best)
        return self.best.epoch


class Recorder(pl.callbacks.Checkpoint):
    """Writes each training's `best.ckpt`, each run's history, and the group's `last.ckpt`.

    Lightning calls a `Checkpoint` after the other callbacks, so `last.ckpt` has their state and the members they stop.

    Args:
        start: The checkpoint that the members started from. A member that continues its training has to beat it.
    """

    def __init__(self, group: Group, module: SSDModule, data: DetectionDataModule, start: Checkpoint | None) -> None:
        self.group = group
        self.module = module
        self.data = data
        self.trainings = [Training(*pair) for pair in zip(module.members, group.trainings, strict=True)]
        catalog = data.catalog
        caps = default_caps([catalog.split("train"), catalog.split("val")], start)
        self._metadata = ModelMetadata(
            config={},
            categories=catalog.categories,
            score=UNTUNED_SCORE,
            held_out=catalog.held_out(),
            trained_on=catalog.trained_on(),
            default_caps=caps,
        )
        # The best epoch is chosen under one NMS config, so that a run's own `nms` never changes its weights.
        for training in self.trainings:
            nms = NMS(candidates=caps["candidates"], top=caps["top"])
            if start and continues_training(start, training.config, data):
                # The start was ranked under its own NMS config, so an epoch has to beat it under that.
                nms = build(start.config["nms"] | raised_caps(start.config["nms"], caps, start, ()), "nms")
                if not group.last.exists():  # which has the start's score already
                    training.unscored_epoch = 0
            training.member.use_nms([nms])
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time that the group has taken, over all its resumes."""
        return time.monotonic() - self._started

    @property
    def scores_start(self) -> bool:
        """Whether some starting weights compete for the best. The Trainer's sanity check then has to score them."""
        return any(training.unscored_epoch == 0 for training in self.trainings)

    def progress(self) -> dict[str, Any]:
        """Returns, by run, the best scores so far and the status of those that have stopped."""
        scores: dict[str, float] = {}
        stopped: dict[str, str] = {}
        for training in self.trainings:
            for run in training.runs:
                if training.best_score is not None:
                    scores[run.identity] = training.best_score
                if training.member.stop_reason:
                    stopped[run.identity] = training.member.stop_reason.status
        return {"scores": scores, "stopped": stopped}

    # Before and after the fit

    def resume_path(self) -> Path | None:
        """Returns the checkpoint that the fit resumes from, if there is one."""
        if not self.group.last.exists():
            return None
        _read_last(self.group.last)  # Lightning would end in a traceback on a damaged one
        return self.group.last

    def mark_trained(self, trainer: pl.Trainer) -> None:
        """Records that the fit is over, so that a resume goes straight on to the scoring."""
        trainer.strategy.barrier()
        if self.module.scorable and trainer.is_global_zero:
            self.group.trained.touch()

    def restore(self) -> None:
        """Loads the state of the module and of this callback from `last.ckpt`, where no training is left to do."""
        checkpoint = _read_last(self.group.last)
        self.module.on_load_checkpoint(checkpoint)
        self.module.load_state_dict(checkpoint["state_dict"])
        self.load_state_dict(checkpoint["callbacks"][self.state_key])

    def score_last_weights(self, trainer: pl.Trainer) -> None:
        """Validates once more, if a callback or `max_time` stopped a member between two validations."""
        if any(training.unscored_epoch is not None and training.member.is_healthy for training in self.trainings):
            trainer.validate(self.module, self.data, verbose=False)
            trainer.save_checkpoint(self.group.last)

    def score_best_weights(self, trainer: pl.Trainer) -> None:
        """Gives each member its best weights, and scores them under the NMS config of each run that waits for it."""
        needs_validation = False
        for training in self.trainings:
            member = training.member
            nms_configs = [build(run.config["nms"], "nms") for run in self.group.waiting(training.runs)]
            is_scored = training.holds_best and nms_configs == member.nms_configs
            member.use_nms(nms_configs)
            if member in self.module.scorable:
                self._load_best(training)
            if member in self.module.scorable and not is_scored:
                needs_validation = True
        if needs_validation:
            trainer.validate(self.module, self.data, verbose=False)

    # Lightning's hooks

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._param_groups = {training: _param_group(trainer, training.member.head) for training in self.trainings}

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        self._stepping = [training for training in self.trainings if training.member.is_active]

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        for training in self._stepping:
            training.unscored_epoch = trainer.current_epoch + 1
            training.lr = self._param_groups[training]["lr"]
        # Lightning would leave the last weights unscored, if the training ends between two validations.
        if trainer.global_step >= trainer.estimated_stepping_batches:
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for training in self.trainings:
            member, epoch = training.member, training.unscored_epoch
            if epoch is None or member not in self.module.last_scored or not member.is_healthy:
                continue
            training.unscored_epoch = None
            metrics = {f"val/{name}": value for name, value in member.figures[0].items()}
            training.record(epoch, metrics)
            score = metrics[training.config["monitor"]]
            training.holds_best = training.best_score is None or score >= training.best_score
            if training.holds_best:
                training.best_score = score
                if trainer.is_global_zero:
                    metadata = replace(self._metadata, config=training.config)
                    self.module.save_member(member, training.runs[0].best, metadata, epoch)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.module.scorable:
            return
        for training in self.trainings:
            if training.member.training_metrics:
                metrics = {f"train/{name}": value for name, value in training.member.training_metrics.items()}
                training.record(trainer.current_epoch + 1, metrics | {"train/lr": training.lr})
        trainer.save_checkpoint(self.group.last)
        if trainer.is_global_zero:
            for training in self.trainings:
                for run in self.group.waiting(training.runs):
                    run.write_history(training.history)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["should_stop"] = trainer.should_stop  # Lightning would resume a training that a callback has ended

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        trainer.should_stop = checkpoint.get("should_stop", False)

    def state_dict(self) -> dict[str, Any]:
        return {
            "histories": [training.history for training in self.trainings],
            "best": [training.best_score for training in self.trainings],
            "unscored_epoch": [training.unscored_epoch for training in self.trainings],
            "seconds": self.seconds,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        unscored = state_dict.get("unscored_epoch")
        for index, training in enumerate(self.trainings):
            training.history = state_dict["histories"][index]
            training.best_score = state_dict["best"][index]
            training.unscored_epoch = unscored[index] if isinstance(unscored, list) else unscored
        self._started = time.monotonic() - state_dict["seconds"]

    def _load_best(self, training: Training) -> None:
        path = training.runs[0].best
        try:
            training.best = Checkpoint.load(path, trust=True)
        except UserError:
            remedy = "run the command again to train this variant from the start"
            training.member.stop(StopReason("failed", f"{path} is missing or damaged: {remedy}."))
        else:
            self.module.load_member(training.member, training.best)


def _read_last(path: Path) -> dict[str, Any]:
    """Returns the content of a group's `last.ckpt`."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} is damaged, so its training cannot resume: delete it to train again from the start."
        ) from None


def _param_group(trainer: pl.Trainer, head: torch.nn.Module) -> dict[str, Any]:
    """Returns the optimizer's first parameter group that has weights of this head."""
    weights = set(head.parameters())
    return next(group for group in trainer.optimizers[0].param_groups if weights.intersection(group["params"]))


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint in one step. Lightning's own class writes to a temporary folder, maybe on another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save(checkpoint, Path(path))
