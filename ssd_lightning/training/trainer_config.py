"""Chooses the Trainer's `auto` arguments, and checks those that Lightning would fail on or misread later."""

import math
import re
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from ssd_lightning.config import Config, ranks
from ssd_lightning.errors import UserError
from ssd_lightning.settings import checked

_FEWEST_EPOCHS = 8
_MOST_EPOCHS = 130
_VALIDATIONS = 12  # about how many a long training has

# Strict, because Lightning gets the values as they were typed.
_Count = Annotated[int, Field(strict=True, gt=0)]
_Whole = Annotated[int, Field(strict=True, ge=0)]
_Limit = Annotated[int, Field(strict=True, ge=-1)]  # -1 stands for no limit
_Positive = Annotated[float, Field(strict=True, gt=0)]
_NonNegative = Annotated[float, Field(strict=True, ge=0)]


@checked
def _schema(
    max_epochs: _Limit | None = None,
    max_steps: _Limit = -1,
    min_epochs: _Whole | None = None,
    min_steps: _Whole | None = None,
    max_time: Annotated[str, Field(strict=True)] | dict[str, _NonNegative] | None = None,
    limit_train_batches: _Positive | None = None,
    limit_val_batches: _Positive | None = None,
    overfit_batches: _NonNegative = 0,
    val_check_interval: _Positive | Annotated[str, Field(strict=True)] | dict[str, _NonNegative] | None = None,
    check_val_every_n_epoch: _Count | None = 1,
    num_sanity_val_steps: _Limit | None = None,
    log_every_n_steps: _Whole | None = None,
    accumulate_grad_batches: _Count = 1,
    gradient_clip_val: _NonNegative | None = None,
    deterministic: Annotated[bool, Field(strict=True)] | Literal["warn"] | None = None,
    profiler: Annotated[str, Field(strict=True)] | dict[str, Any] | None = None,
    **others: Any,
) -> None:
    """Does nothing: its signature says what each argument may be."""


def resolve_length(trainer: Config, images: int) -> Config:
    """Returns the `trainer` config with numbers in place of `auto`.

    Ten times the images get about three times the steps. A short epoch costs less than scoring it, so not every one
    of many is scored.
    """
    epochs = trainer.get("max_epochs")
    every = trainer.get("check_val_every_n_epoch", 1)
    if epochs == "auto":
        by_steps = trainer.get("max_steps", -1) != -1
        epochs = -1 if by_steps else min(max(round(900 / math.sqrt(images)), _FEWEST_EPOCHS), _MOST_EPOCHS)
    if every == "auto":
        within_epochs = trainer.get("val_check_interval")
        every = max(1, epochs // _VALIDATIONS) if isinstance(epochs, int) and not within_epochs else 1
    return trainer | {"max_epochs": epochs, "check_val_every_n_epoch": every}


def check_trainer(trainer: Config) -> None:
    """Raises a `UserError` that names the first argument of the wrong type or range."""
    try:
        _schema(**trainer)
    except UserError as error:
        raise error.within("trainer") from None
    max_time = trainer.get("max_time")
    if max_time is not None and re.fullmatch("[0:]+", str(max_time)):
        raise UserError(f"trainer.max_time={max_time} leaves no time to train: raise it, or remove it.")
    if re.search("spawn|fork|notebook", str(strategy := trainer.get("strategy"))):
        raise UserError(f"trainer.strategy={strategy} starts processes, which this command does itself: use ddp.")


def check_length(trainer: Config) -> None:
    """Raises a `UserError` unless the training has a number of epochs or of steps."""
    trainer = resolve_length(trainer, 1)
    lengths = [trainer.get("max_epochs"), trainer.get("max_steps")]
    if 0 in lengths or not any(type(length) is int and length > 0 for length in lengths):
        raise UserError("trainer.max_epochs or trainer.max_steps should be above 0: the schedule needs an end.")


def check_ranks(config: Config, batch_size: int) -> None:
    """Raises a `UserError` if the training cannot be divided among its devices."""
    trainer = config["trainer"]
    devices = ranks(config)
    if trainer.get("sync_batchnorm") and trainer["accelerator"] != "cuda" and devices > 1:
        raise UserError("trainer.sync_batchnorm needs GPUs: set it to false.")
    if batch_size % devices:
        raise UserError(f"data.batch_size={batch_size} is the total over {devices} devices: use a multiple.")


def fitted_to_splits(config: Config, batch_size: int, val_images: int, train_images: int | None = None) -> Config:
    """Returns the `trainer` config with one batch in place of a fraction of a split that would round down to none."""
    trainer = dict(config["trainer"])
    batches = partial(_batches, config, batch_size)

    def at_least_one(key: str, images: int) -> None:
        if trainer.get(key) and _limited(batches(images), trainer[key]) == 0:
            trainer[key] = 1

    at_least_one("limit_val_batches", val_images)
    if train_images is None:
        at_least_one("overfit_batches", val_images)
        return trainer
    at_least_one("limit_train_batches", train_images)
    if trainer.get("overfit_batches"):
        # Lightning applies it to the validation split too, where a count cannot round down.
        trainer["overfit_batches"] = max(1, _limited(batches(train_images), trainer["overfit_batches"]))
    limit = trainer.get("overfit_batches") or trainer.get("limit_train_batches")
    _check_interval(trainer, _limited(batches(train_images), limit))
    return trainer


def scored_images(config: Config, batch_size: int, val_images: int) -> int:
    """Returns how many images a validation scores: the first of the split, if the Trainer limits its batches."""
    trainer = config["trainer"]
    limit = trainer.get("overfit_batches") or trainer.get("fast_dev_run") or trainer.get("limit_val_batches")
    return min(val_images, batch_size * _limited(_batches(config, batch_size, val_images), limit))


def _batches(config: Config, batch_size: int, images: int) -> int:
    devices = ranks(config)
    return math.ceil(math.ceil(images / devices) / max(1, batch_size // devices))


def _limited(batches: int, limit: float | None) -> int:
    """Returns how many of `batches` Lightning runs under a limit: a fraction up to 1.0, or else a count."""
    if limit is None:
        return batches
    return int(batches * limit) if isinstance(limit, float) and limit <= 1 else min(batches, int(limit))


def _check_interval(trainer: Config, batches: int) -> None:
    interval = trainer.get("val_check_interval")
    within_epochs = trainer.get("check_val_every_n_epoch", 1) is not None
    if within_epochs and isinstance(interval, int | float) and interval > batches:
        raise UserError(
            f"trainer.val_check_interval={interval} is more than the {batches} batches of an epoch: lower it, "
            "or count batches across epochs with trainer.check_val_every_n_epoch=null."
        )
