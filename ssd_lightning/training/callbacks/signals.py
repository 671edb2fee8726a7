"""Leaves SIGTERM to the command, or to the cluster's job."""

import signal

import pytorch_lightning as pl


class KeepSignalHandler(pl.Callback):
    """Puts back the SIGTERM handler that Lightning replaces when a loop starts.

    Lightning's own would broadcast to the other ranks in the middle of a step, and exit where a pre-empted job has to
    wait for its requeue.
    """

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if signal.getsignal(signal.SIGTERM) != self._handler:  # Lightning replaces it only in the main thread
            signal.signal(signal.SIGTERM, self._handler or signal.SIG_DFL)

    on_validation_start = on_train_start
