"""The choices of the `schedule` group. Times are fractions of the training, so they suit any length of it."""

import math
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from ssd_lightning.settings import BelowOne, Fraction, component


@runtime_checkable
class Schedule(Protocol):
    def __call__(self, step: int, steps: int) -> float:
        """Returns the factor on the learning rate at `step`, counted from 0, in a training of `steps` steps."""


@component
class Cosine:
    """Warms up linearly, and then follows half a cosine down to `floor`."""

    warmup: BelowOne = 0.05
    floor: Fraction = 0.0

    def __call__(self, step: int, steps: int) -> float:
        progress = max(0.0, step / steps - self.warmup) / (1 - self.warmup)
        decay = self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
        return _warmup_factor(step, self.warmup * steps) * decay


@component
class Steps:
    """Warms up linearly, and then multiplies the rate by `factor` at each of the `milestones`."""

    warmup: BelowOne = 0.005
    milestones: Sequence[Fraction] = (0.666667, 0.833333)
    factor: Fraction = 0.1

    def __call__(self, step: int, steps: int) -> float:
        passed = sum(step >= round(milestone * steps) for milestone in self.milestones)
        return _warmup_factor(step, self.warmup * steps) * self.factor**passed


@component
class OneCycle:
    """Rises linearly from `floor` to the full rate during `warmup`, and falls back linearly."""

    warmup: BelowOne = 0.1
    floor: Fraction = 0.05

    def __call__(self, step: int, steps: int) -> float:
        done = step / steps
        height = done / self.warmup if done < self.warmup else (1 - done) / (1 - self.warmup)
        return self.floor + (1 - self.floor) * height


def _warmup_factor(step: int, steps: float) -> float:
    return min(1.0, (step + 1) / max(1.0, steps))
