"""How long a training is, where its config leaves that to the number of images."""

import math

from ssd_lightning.runs.config import Config

_FEWEST, _MOST, _VALIDATIONS = 8, 130, 12


def settle_length(trainer: Config, images: int) -> Config:
    """The `trainer` settings with numbers in place of `auto`.

    Ten times the images get about three times the steps. A short epoch costs less than scoring it, so not every one
    of many is scored.
    """
    epochs, every = trainer.get("max_epochs"), trainer.get("check_val_every_n_epoch", 1)
    if epochs == "auto":
        by_steps = trainer.get("max_steps", -1) != -1
        epochs = -1 if by_steps else min(max(round(900 / math.sqrt(images)), _FEWEST), _MOST)
    if every == "auto":
        within_epochs = trainer.get("val_check_interval")
        every = max(1, epochs // _VALIDATIONS) if isinstance(epochs, int) and not within_epochs else 1
    return trainer | {"max_epochs": epochs, "check_val_every_n_epoch": every}
