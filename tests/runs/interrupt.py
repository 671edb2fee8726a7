from pathlib import Path

import pytorch_lightning as pl


class Interrupt(pl.Callback):
    """Presses Ctrl-C in the second epoch, while the file `fault` exists."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and Path("fault").exists():
            raise KeyboardInterrupt


INTERRUPT = f"trainer.callbacks=[{{_target_:{__name__}.Interrupt}}]"
