"""Lightning's best checkpoint and logs cover a whole module. This callback keeps them for each member."""

import time
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from ssd_lightning.data import Catalog
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint, save
from ssd_lightning.runs.folder import Group, Metrics
from ssd_lightning.training import Member, SSDModule

_UNTUNED_SCORE = 0.5  # the threshold for viewing, until the training has ended and the best one is known


class Recorder(pl.Callback):
    """Writes each training's `best.ckpt`, each run's history, and the group's `last.ckpt`.

    Args:
        default_caps: The NMS caps that the data calls for.
        continuing: The members whose starting weights are a candidate for the best. The Trainer's sanity check
            scores them, as epoch 0.

    Attributes:
        histories: For each member, a row of metrics for each epoch.
        best: For each member, its best value of the monitor so far.
        just_saved: The members whose latest validation in this process was their best.
    """

    def __init__(
        self,
        group: Group,
        module: SSDModule,
        catalog: Catalog,
        default_caps: dict[str, int],
        continuing: Collection[Member] = (),
    ) -> None:
        self.group, self.module, self.catalog = group, module, catalog
        self.default_caps, self.continuing = default_caps, continuing
        self.histories: list[list[Metrics]] = [[] for _ in group.trainings]
        self.best: list[float | None] = [None] * len(group.trainings)
        self.just_saved: set[Member] = set()
        self._configs = [runs[0].config for runs in group.trainings]
        self._held_out, self._trained_on = catalog.held_out(), catalog.trained_on()
        self._unscored_epoch: int | None = None  # the epoch of the latest step, unless it has been validated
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
        checkpoint = read_last(path)
        self.module.on_load_checkpoint(checkpoint)
        self.module.load_state_dict(checkpoint["state_dict"])
        self.load_state_dict(checkpoint["callbacks"][self.state_key])

    def score_last_weights(self, trainer: pl.Trainer, data: pl.LightningDataModule) -> None:
        """Validates once more, if a callback or `max_time` ended the training between two validations."""
        if self._unscored_epoch is not None:
            trainer.validate(self.module, data, verbose=False)
            trainer.save_checkpoint(self.group.last)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        self._unscored_epoch = trainer.current_epoch + 1
        # Lightning would leave the last weights unscored, if the training ends between two validations.
        if trainer.global_step >= trainer.estimated_stepping_batches:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Runs while the members still hold the weights that were scored: with EMA, the averages."""
        epoch = 0 if trainer.sanity_checking else self._unscored_epoch
        if epoch is None:  # the best weights are being scored for the results
            return
        self._unscored_epoch, self.just_saved = None, set()
        for index, (member, runs) in enumerate(zip(self.module.members, self.group.trainings, strict=True)):
            if member.stop or (epoch == 0 and member not in self.continuing):
                continue
            metrics = {f"val/{name}": value for name, value in member.figures[0].items()}
            self._row(index, epoch).update(metrics)
            score, best = metrics[self._configs[index]["monitor"]], self.best[index]
            if best is None or score >= best:
                self.best[index] = score
                self.just_saved.add(member)
                if trainer.is_global_zero:  # the training's other runs get their copies at the end
                    self._checkpoint(index, epoch).save(runs[0].best)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.module.active:
            return
        for index, member in enumerate(self.module.members):
            classes, boxes, positives, objects, steps = trainer.strategy.reduce(member.totals, reduce_op="sum").tolist()
            if not member.stop:
                self._row(index, trainer.current_epoch + 1).update(
                    {
                        "train/loss": (classes + boxes) / steps,
                        "train/class_loss": classes / steps,
                        "train/box_loss": boxes / steps,
                        "train/positives_per_object": positives / max(1, objects),
                        "train/lr": _rate(trainer, member.head),
                    }
                )
        trainer.save_checkpoint(self.group.last)
        if trainer.is_global_zero:
            for runs, history in zip(self.group.trainings, self.histories, strict=True):
                for run in self.group.waiting(runs):
                    run.write_history(history)

    def state_dict(self) -> dict[str, Any]:
        state = {"histories": self.histories, "best": self.best, "seconds": self.seconds}
        return state | {"unscored_epoch": self._unscored_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.histories, self.best = state_dict["histories"], state_dict["best"]
        self._unscored_epoch = state_dict.get("unscored_epoch")
        self._origin = time.monotonic() - state_dict["seconds"]

    def _checkpoint(self, index: int, epoch: int) -> Checkpoint:
        """Returns the detector that member number `index` is now."""
        member = self.module.members[index]
        return Checkpoint(
            config=self._configs[index],
            categories=self.catalog.categories,
            score=_UNTUNED_SCORE,
            epoch=epoch,
            head=member.head.state_dict(),
            backbone=self._checksum or self.module.backbone_of(member).state_dict(),
            held_out=self._held_out,
            trained_on=self._trained_on,
            default_caps=self.default_caps,
        )

    @cached_property
    def _checksum(self) -> str | None:
        return self.module.backbone.checksum() if self.module.backbone.from_hub else None

    def _row(self, index: int, epoch: int) -> Metrics:
        history = self.histories[index]
        if not history or history[-1]["epoch"] != epoch:
            history.append({"epoch": epoch})
        return history[-1]


def read_last(path: Path) -> dict[str, Any]:
    """Returns the content of a group's `last.ckpt`."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise anything
        raise UserError(
            f"{path} is damaged, so its training cannot resume: delete it to train again from the start."
        ) from None


def _rate(trainer: pl.Trainer, head: torch.nn.Module) -> float:
    own = set(head.parameters())
    return next(group["lr"] for group in trainer.optimizers[0].param_groups if own.intersection(group["params"]))


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes to the system's temporary folder first, which may be on another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save(checkpoint, Path(path))
