"""Checks the sweeps of Hydra's override grammar, before a sweeper spells them out."""

import math
from collections.abc import Iterable
from typing import cast

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, ValueType

from ssd_lightning import limits
from ssd_lightning.errors import UserError, listing

FILE_PREFIX = "file-"


def check_sweep(override: Override) -> None:
    """Refuses a sweep that gives its key no value, under any sweeper."""
    text = _as_typed(override)
    if override.is_range_sweep():
        start, stop, step = _bounds(override)
        if not step or not all(map(math.isfinite, (start, stop, step))):
            raise UserError(f"{text} never ends: write range(START,STOP,STEP) with finite numbers and a nonzero step.")
        if (stop - start) / step <= 0:
            remedy = "write range(START,STOP), which leaves STOP out, with a negative step to count down"
            raise UserError(f"{text} has no values, so nothing would run: {remedy}.")
    elif isinstance(interval := override.value(), IntervalSweep):
        low, high = interval.start or 0, interval.end or 0
        if not low <= high or ("log" in interval.tags and low <= 0):
            raise UserError(f"{text} has no values: write interval(LOW,HIGH), with LOW above 0 on a log scale.")
    elif override.value_type == ValueType.GLOB_CHOICE_SWEEP and not _glob_matches(override):
        assert override.config_loader
        if choices := named_choices(override.config_loader.get_group_options(override.key_or_group)):
            raise UserError(f"{text} matches no choice, so nothing would run: choose from {listing(choices, 20)}.")
        raise UserError(f"{text} is for a config group, and {override.key_or_group} is not one: list its values.")


def without_glob(override: Override) -> str:
    """Returns the override's text, with a glob spelt out as a choice, which every sweeper takes."""
    if override.value_type != ValueType.GLOB_CHOICE_SWEEP:
        return str(override.input_line)
    return f"{override.get_key_element()}=choice({','.join(_glob_matches(override))})"


def named_choices(options: Iterable[str]) -> list[str]:
    """Leaves out the choices that stand for files given by their path."""
    return [option for option in options if not option.startswith(FILE_PREFIX)]


def check_grid(overrides: Iterable[Override]) -> None:
    """Refuses a grid that cannot be spelt out, or that is too large. The last override of a key counts."""
    sweeps = [each for each in {each.key_or_group: each for each in overrides}.values() if each.is_sweep_override()]
    for override in sweeps:
        if not override.is_discrete_sweep():
            remedy = "list them, write range(START,STOP,STEP), or search it with hydra/sweeper=optuna"
            raise UserError(f"{_as_typed(override)} has no list of values for a grid to go through: {remedy}.")
    if math.prod(map(_count, sweeps)) > limits.VARIANTS:
        raise UserError(f"This sweep is past the limit of {limits.VARIANTS:,} variants: give fewer values.")


def _glob_matches(override: Override) -> list[str]:
    return named_choices(override.sweep_string_iterator())


def _count(override: Override) -> int:
    if override.is_range_sweep():  # without spelling it out, which a shuffled one would do at once
        start, stop, step = _bounds(override)
        return math.ceil(min((stop - start) / step, limits.VARIANTS + 1))
    return len(list(override.sweep_iterator()))


def _bounds(override: Override) -> tuple[float, float, float]:
    sweep = cast(RangeSweep, override.value())
    return sweep.start or 0, sweep.stop or 0, sweep.step


def _as_typed(override: Override) -> str:
    return str(override.input_line).lstrip("+")
