"""Feeds the loggers of a group's runs, and carries out the stops that a user asks for through them."""

from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl

from ssd_lightning.config import build
from ssd_lightning.runs.folder import Group, Run
from ssd_lightning.runs.loggers import Logger, RunResult
from ssd_lightning.training.callbacks.recorder import Training
from ssd_lightning.training.member import StopReason

CANCELLED = StopReason("stopped", "It was stopped from W&B. To train it again, delete its run's folder.")


class Tracker(pl.Callback):
    """Sends each run's history to its logger, and ends the runs. Only the first rank logs.

    Attributes:
        loggers: The logger of each run, by the run's identity.
    """

    def __init__(self, group: Group, trainings: Sequence[Training]) -> None:
        self.group = group
        self.trainings = trainings
        self.loggers: dict[str, Logger] = {
            run.identity: build(run.config["logger"], "logger") for run in group.waiting(group.runs)
        }

    def start(self) -> None:
        """Opens the loggers. One that its service refuses raises a `UserError`."""
        for run in self.group.waiting(self.group.runs):
            self.loggers[run.identity].start(run)

    def end(self, training: Training, run: Run, result: RunResult, error: str = "") -> None:
        """Ends a run. Its status is written last, so that a run that has ended has all its files."""
        run.write_history(training.history)
        self.loggers[run.identity].finish(run, training.history, result)
        run.end(result.status, error)

    def end_without_result(self, training: Training, run: Run, reason: StopReason) -> None:
        """Ends a run that has diverged, failed or been cancelled."""
        if reason.status == "failed":
            run.group = ""  # the others trained on without it, so another try starts afresh
        self.end(training, run, RunResult(reason.status, {}, [], []), reason.error)

    def close(self) -> None:
        """Releases the loggers of the runs that an error or an interrupt has left open."""
        for logger in self.loggers.values():
            logger.close()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._cancel(trainer, [])  # `last.ckpt` may be older than a stop

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Logs the rows so far. They are complete and in `last.ckpt`, so a resume repeats none of them."""
        if trainer.is_global_zero:
            for training in self.trainings:
                for run in self.group.waiting(training.runs):
                    self.loggers[run.identity].update(run, training.history)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        requested = [identity for identity, logger in self.loggers.items() if logger.stop_requested]
        if trainer.world_size > 1:  # agreeing waits for the devices, so it is done once an epoch
            requested = trainer.strategy.broadcast(requested) if trainer.is_last_batch else []
        if requested:
            self._cancel(trainer, requested)

    def _cancel(self, trainer: pl.Trainer, identities: Sequence[str]) -> None:
        """Ends these runs. A member trains on for as long as a run with another NMS config needs it."""
        for training in self.trainings:
            for run in training.runs:
                if run.identity in identities and run.status == "pending":
                    if trainer.is_global_zero:
                        self.end_without_result(training, run, CANCELLED)
                    run.status = CANCELLED.status
            if all(run.status == CANCELLED.status for run in training.runs):
                training.member.stop(CANCELLED)
