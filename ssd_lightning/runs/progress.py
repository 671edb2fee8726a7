"""A worker tells the display how far it is through a file, which works from any process or machine."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from ssd_lightning.files import write_json

_INTERVAL = 1.0  # seconds


class ProgressFile(pl.Callback):
    """Counts the batches of a fit, or of an evaluation alone. `standing` gives what else the file is to say."""

    def __init__(self, path: Path, standing: Callable[[], dict[str, Any]] = dict) -> None:
        self.path, self.standing = path, standing
        self.done = self.total = self.epochs = self.resumed_at = 0
        self.started = self.written = 0.0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        steps_per_epoch = -(-int(trainer.num_training_batches) // trainer.accumulate_grad_batches)
        self.total = int(trainer.estimated_stepping_batches)
        self.epochs = -(-self.total // max(1, steps_per_epoch))
        self.started, self.done = time.monotonic(), trainer.global_step
        self.resumed_at = self.done

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self.epochs:
            self.started, self.total = time.monotonic(), int(sum(trainer.num_val_batches))

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        self.done = trainer.global_step
        self._write(trainer, "training")

    def on_validation_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self.done += not self.epochs
        self._write(trainer, "scoring")

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._write(trainer, "training", epoch_over=True)

    def _write(self, trainer: pl.Trainer, state: str, epoch_over: bool = False) -> None:
        if not trainer.is_global_zero or not (epoch_over or time.monotonic() - self.written > _INTERVAL):
            return
        self.written = time.monotonic()
        pace = (self.written - self.started) / max(1, self.done - self.resumed_at)
        progress = {
            "state": state,
            "epoch": min(trainer.current_epoch + epoch_over, self.epochs),
            "epochs": self.epochs,
            "fraction": self.done / max(1, self.total),
            "seconds_left": pace * (self.total - self.done),
        }
        write_json(self.path, progress | self.standing())
