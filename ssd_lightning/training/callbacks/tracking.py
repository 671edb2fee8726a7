"""The loggers of a group's runs, and the stops that a user asks for through them."""

from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl

from ssd_lightning.config import build
from ssd_lightning.runs.folder import Group, Metrics, Run
from ssd_lightning.runs.loggers import Logger, RunResult
from ssd_lightning.training import SSDModule
from ssd_lightning.training.callbacks.recorder import Recorder
from ssd_lightning.training.member import Stop

STOPPED = Stop("stopped", "It was stopped from W&B. To train it again, delete its run's folder.")


class Tracker(pl.Callback):
    """Sends each run's history to its logger, and ends the runs. Only the first rank logs.

    Attributes:
        loggers: By the identity of their run.
    """

    def __init__(self, group: Group, module: SSDModule, recorder: Recorder) -> None:
        self.group, self.module, self.recorder = group, module, recorder
        self.loggers: dict[str, Logger] = {
            run.identity: build(run.config["logger"], "logger") for run in group.waiting(group.runs)
        }

    def start(self) -> None:
        """Opens the loggers. One that its service refuses raises a `UserError`."""
        for run in self.group.waiting(self.group.runs):
            self.loggers[run.identity].start(run)

    def end(self, run: Run, history: Sequence[Metrics], result: RunResult, error: str = "") -> None:
        """The status is written last, so that a run that has ended has all its files."""
        run.write_history(history)
        self.loggers[run.identity].finish(run, history, result)
        run.end(result.status, error)

    def close(self) -> None:
        """Releases the loggers of the runs that an error or an interrupt has left open."""
        for logger in self.loggers.values():
            logger.close()

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """The rows so far are now complete and in `last.ckpt`, so no logger gets one that a resume would repeat."""
        if trainer.is_global_zero:
            for runs, history in zip(self.group.trainings, self.recorder.histories, strict=True):
                for run in self.group.waiting(runs):
                    self.loggers[run.identity].update(run, history)

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        requested = [identity for identity, logger in self.loggers.items() if logger.stop_requested]
        if trainer.world_size > 1:  # agreeing waits for the devices, so it is done once an epoch
            requested = trainer.strategy.broadcast(requested) if trainer.is_last_batch else []
        if requested:
            self._stop(trainer, requested)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop(trainer, [])  # `last.ckpt` may be older than a stop

    def _stop(self, trainer: pl.Trainer, identities: Sequence[str]) -> None:
        """Ends these runs. A member trains on for as long as a run with other NMS settings needs it."""
        for member, runs, history in zip(
            self.module.members, self.group.trainings, self.recorder.histories, strict=True
        ):
            for run in runs:
                if run.identity in identities and run.status == "pending":
                    if trainer.is_global_zero:
                        self.end(run, history, RunResult(STOPPED.status, {}, [], []), STOPPED.error)
                    run.status = STOPPED.status
            if all(run.status == STOPPED.status for run in runs):
                member.stop = STOPPED
        if not self.module.active:
            trainer.should_stop = True
