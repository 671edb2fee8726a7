"""Makes Lightning's `EarlyStopping` stop each member of a group on its own."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.callbacks.early_stopping import EarlyStoppingReason


def early_stopping_by_member(trainer: pl.Trainer, members: int) -> list[pl.Callback]:
    """Returns what `configure_callbacks` should: Lightning replaces all its `EarlyStopping` callbacks with these.

    One that monitors `val/...` in a group becomes one for each member. Any other still stops the whole Trainer.
    """
    callbacks = [callback for callback in trainer.early_stopping_callbacks if type(callback) is EarlyStopping]
    to_split = [callback for callback in callbacks if callback.monitor.startswith("val/")]
    if members == 1 or not to_split:
        return []
    kept = [callback for callback in callbacks if callback not in to_split]
    return [*kept, *(MemberEarlyStopping(callback, index) for callback in to_split for index in range(members))]


class MemberEarlyStopping(EarlyStopping):
    """Watches one member's metric, and stops that member at the step at which it would have stopped alone."""

    def __init__(self, original: EarlyStopping, index: int) -> None:
        vars(self).update(vars(original))
        self.monitor = f"{index}/{original.monitor}"
        self.index = index

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, *args: Any) -> None:
        self._stop_if_due(trainer, pl_module, trainer.current_epoch)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self._check(super().on_validation_end, trainer, pl_module)
        self._stop_if_due(trainer, pl_module, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self._check(super().on_train_epoch_end, trainer, pl_module)
        self._stop_if_due(trainer, pl_module, trainer.current_epoch + 1)

    def _check(self, hook: Callable[..., None], trainer: pl.Trainer, module: Any) -> None:
        """Lets Lightning's hook decide, which sets `stopping_reason`, but keeps it from stopping the Trainer."""
        if module.members[self.index].is_active:
            should_stop = trainer.should_stop
            hook(trainer, module)
            trainer.should_stop = should_stop

    def _stop_if_due(self, trainer: pl.Trainer, module: Any, epochs_done: int) -> None:
        if self.stopping_reason is EarlyStoppingReason.NOT_STOPPED:
            return
        if epochs_done >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0):
            module.members[self.index].stop()
            if not module.active:
                trainer.should_stop = True
