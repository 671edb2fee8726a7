"""A worker tells the display how far it is through a file, which works from any process or machine."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from ssd_lightning.files import write_json

_INTERVAL = 1.0  # seconds


class ProgressFile(pl.Callback):
    """Counts the batches of a fit, or of an evaluation alone. `standing` gives what else the file is to say.

    It is also the feature cache's listener.
    """

    def __init__(self, path: Path, standing: Callable[[], dict[str, Any]] = dict) -> None:
        self.path, self.standing = path, standing
        self.done = self.total = self.epochs = self.resumed_at = 0
        self.started = self.written = 0.0
        self.notes: list[str] = []

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.writes = trainer.is_global_zero
        trainer.datamodule.listener = self  # type: ignore[attr-defined]

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)
        self._save("caching", 0, 0, 0)

    def count(self, items: Sequence[int]) -> Iterator[int]:
        started = time.monotonic()
        for done, item in enumerate(items):
            if time.monotonic() - self.written > _INTERVAL:
                self._save(
                    "caching", 0, done / len(items), (time.monotonic() - started) * (len(items) / max(1, done) - 1)
                )
            yield item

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
        if epoch_over or time.monotonic() - self.written > _INTERVAL:
            pace = (time.monotonic() - self.started) / max(1, self.done - self.resumed_at)
            epoch = min(trainer.current_epoch + epoch_over, self.epochs)
            self._save(state, epoch, self.done / max(1, self.total), pace * (self.total - self.done))

    def _save(self, state: str, epoch: int, fraction: float, seconds_left: float) -> None:
        self.written = time.monotonic()
        if self.writes:
            where = {"state": state, "epoch": epoch, "epochs": self.epochs, "fraction": fraction}
            content = where | {"seconds_left": seconds_left, "notes": self.notes} | self.standing()
            write_json(self.path, content, durable=False)  # a training step does not wait for the disk
