"""A worker tells the display how far it is through a file, which works from any process or machine."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from ssd_lightning.files import write_json

_INTERVAL = 1.0  # seconds


class ProgressFile(pl.Callback):
    """Counts the batches of a fit, or of an evaluation alone. It is also the feature cache's listener.

    Args:
        extra: Returns whatever else the file is to say.
    """

    def __init__(self, path: Path, extra: Callable[[], dict[str, Any]] = dict) -> None:
        self.path = path
        self.extra = extra
        self.notes: list[str] = []
        self.epochs = 0  # stays 0 in an evaluation alone
        self.steps = 0
        self.steps_done = 0
        self.resumed_at_step = 0
        self.started_at = 0.0
        self.written_at = 0.0
        self.is_writer = True

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.is_writer = trainer.is_global_zero
        trainer.datamodule.listener = self  # type: ignore[attr-defined]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
        self._write("caching", epoch=0, fraction=0, seconds_left=0)

    def count(self, items: Sequence[int], state: str = "caching") -> Iterator[int]:
        """Yields the items, and reports the progress through them under the name `state`."""
        started_at = time.monotonic()
        for done, item in enumerate(items):
            if self._is_due():
                seconds_left = (time.monotonic() - started_at) * (len(items) / max(1, done) - 1)
                self._write(state, epoch=0, fraction=done / len(items), seconds_left=seconds_left)
            yield item

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        self.steps = int(trainer.estimated_stepping_batches)
        self.epochs = math.ceil(self.steps / max(1, steps_per_epoch))
        self.steps_done = self.resumed_at_step = trainer.global_step
        self.started_at = time.monotonic()

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.epochs:
            self.steps = int(sum(trainer.num_val_batches))
            self.started_at = time.monotonic()

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        self.steps_done = trainer.global_step
        if self._is_due():
            self._write_steps("training", trainer.current_epoch)

    def on_validation_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if not self.epochs:
            self.steps_done += 1
        if self._is_due():
            self._write_steps("scoring", trainer.current_epoch)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._write_steps("training", trainer.current_epoch + 1)

    def _is_due(self) -> bool:
        return time.monotonic() - self.written_at > _INTERVAL

    def _write_steps(self, state: str, epochs_done: int) -> None:
        seconds_per_step = (time.monotonic() - self.started_at) / max(1, self.steps_done - self.resumed_at_step)
        seconds_left = seconds_per_step * (self.steps - self.steps_done)
        self._write(state, min(epochs_done, self.epochs), self.steps_done / max(1, self.steps), seconds_left)

    def _write(self, state: str, epoch: int, fraction: float, seconds_left: float) -> None:
        self.written_at = time.monotonic()
        if self.is_writer:
            content = {
                "state": state,
                "epoch": epoch,
                "epochs": self.epochs,
                "fraction": fraction,
                "seconds_left": seconds_left,
                "notes": self.notes,
            }
            write_json(self.path, content | self.extra(), durable=False)  # a training step does not wait for the disk
