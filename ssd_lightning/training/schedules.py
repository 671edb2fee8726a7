"""The choices of the `schedule` group. Times are fractions of the training, so they suit any length of it."""

import math
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from ssd_lightning.settings import BelowOne, Fraction, component


@runtime_checkable
class Schedule(Protocol):
    def __call__(self, step: int, steps: int) -> float:
        """The factor on the learning rate at this step of so many, counted from 0."""


@component
class Cosine:
    """A linear warm-up, then half a cosine down to `floor`."""

    warmup: BelowOne = 0.05
    floor: Fraction = 0.0

    def __call__(self, step: int, steps: int) -> float:
        fallen = max(0.0, step / steps - self.warmup) / (1 - self.warmup)
        return _warm(step, self.warmup * steps) * (self.floor + (1 - self.floor) * (1 + math.cos(math.pi * fallen)) / 2)


@component
class Steps:
    """A linear warm-up, then `factor` once more at each of the `milestones`."""

    warmup: BelowOne = 0.005
    milestones: Sequence[Fraction] = (0.666667, 0.833333)
    factor: Fraction = 0.1

    def __call__(self, step: int, steps: int) -> float:
        passed = sum(step >= round(milestone * steps) for milestone in self.milestones)
        return _warm(step, self.warmup * steps) * self.factor**passed


@component
class OneCycle:
    """A straight climb from `floor` to the full rate during `warmup`, and a straight fall back."""

    warmup: BelowOne = 0.1
    floor: Fraction = 0.05

    def __call__(self, step: int, steps: int) -> float:
        done = step / steps
        height = done / self.warmup if done < self.warmup else (1 - done) / (1 - self.warmup)
        return self.floor + (1 - self.floor) * height


def _warm(step: int, steps: float) -> float:
    return min(1.0, (step + 1) / max(1.0, steps))
