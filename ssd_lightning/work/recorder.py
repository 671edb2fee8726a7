"""Lightning's best checkpoint and logs cover a whole module. This callback keeps them for each member."""

import time
from functools import cached_property
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from ssd_lightning.runs.checkpoint import Checkpoint, save
from ssd_lightning.runs.config import build
from ssd_lightning.runs.folder import Figures, Group
from ssd_lightning.runs.loggers import Logger
from ssd_lightning.training import SSDModule


class Recorder(pl.Callback):
    """Writes each training's `best.ckpt`, each run's history, and the group's `last.ckpt`.

    Attributes:
        histories: For each member, a row of figures for each epoch.
        best: For each member, its best value of the monitor so far.
    """

    def __init__(self, group: Group, module: SSDModule, categories: dict[str, int]) -> None:
        self.group, self.module, self.categories = group, module, categories
        self.configs = {run.identity: run.config for run in group.runs}
        self.loggers: dict[str, Logger] = {
            key: build(config["logger"], "logger") for key, config in self.configs.items()
        }
        self.histories: list[list[Figures]] = [[] for _ in group.trainings]
        self.best: list[float | None] = [None] * len(group.trainings)
        self._origin = time.monotonic()

    @property
    def seconds(self) -> float:
        """That the group has taken, over all its resumes."""
        return time.monotonic() - self._origin

    def standing(self) -> dict[str, Any]:
        """By run: the best scores so far, and the status of those that have stopped."""
        scores: dict[str, float] = {}
        stopped: dict[str, str] = {}
        for runs, best, member in zip(self.group.trainings, self.best, self.module.members, strict=True):
            scores |= {run.identity: best for run in runs if best is not None}
            stopped |= {run.identity: member.stop.status for run in runs if member.stop}
        return {"scores": scores, "stopped": stopped}

    def load(self, path: Path) -> None:
        """The state of the module and of this callback from `last.ckpt`, with no more training."""
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        self.module.on_load_checkpoint(checkpoint)
        self.module.load_state_dict(checkpoint["state_dict"])
        self.load_state_dict(checkpoint["callbacks"][self.state_key])

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        # Lightning would leave the last weights unscored, if the training ends between two validations.
        if trainer.global_step >= trainer.estimated_stepping_batches:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Runs while the members still hold the weights that were scored: with EMA, the averages."""
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        for index, (member, runs) in enumerate(zip(self.module.members, self.group.trainings, strict=True)):
            if member.stop:
                continue
            figures = {f"val/{name}": value for name, value in member.figures[0].items()}
            self._row(index, trainer).update(figures)
            score, best = figures.get(self.configs[runs[0].identity]["monitor"], 0.0), self.best[index]
            if best is None or score >= best:
                self.best[index] = score
                backbone = self._checksum or self.module.backbone.state_dict()
                if trainer.is_global_zero:  # the training's other runs get their copies at the end
                    config, head = self.configs[runs[0].identity], member.head.state_dict()
                    Checkpoint(config, self.categories, 0.5, trainer.current_epoch + 1, head, backbone).save(
                        runs[0].best
                    )

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.module.active:
            return
        for index, member in enumerate(self.module.members):
            classes, boxes, positives, objects, steps = trainer.strategy.reduce(member.totals, reduce_op="sum").tolist()
            if not member.stop:
                self._row(index, trainer).update(
                    {
                        "train/loss": (classes + boxes) / steps,
                        "train/class_loss": classes / steps,
                        "train/box_loss": boxes / steps,
                        "train/positives_per_object": positives / max(1, objects),
                        "train/lr": _rate(trainer, member.head),
                    }
                )
        # First the checkpoint, so that no logger hears of an epoch that a resume would repeat.
        trainer.save_checkpoint(self.group.last)
        for runs, history in zip(self.group.trainings, self.histories, strict=True):
            for run in runs if trainer.is_global_zero else []:
                run.write_history(history)
                self.loggers[run.identity].update(run, history)

    def state_dict(self) -> dict[str, Any]:
        return {"histories": self.histories, "best": self.best, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.histories, self.best = state_dict["histories"], state_dict["best"]
        self._origin = time.monotonic() - state_dict["seconds"]

    @cached_property
    def _checksum(self) -> str | None:
        return self.module.backbone.checksum() if self.module.backbone.from_hub else None

    def _row(self, index: int, trainer: pl.Trainer) -> Figures:
        history, epoch = self.histories[index], trainer.current_epoch + 1
        if not history or history[-1]["epoch"] != epoch:
            history.append({"epoch": epoch})
        return history[-1]


def _rate(trainer: pl.Trainer, head: torch.nn.Module) -> float:
    own = set(head.parameters())
    return next(group["lr"] for group in trainer.optimizers[0].param_groups if own.intersection(group["params"]))


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes to the system's temporary folder first, which may be on another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save(checkpoint, Path(path))
