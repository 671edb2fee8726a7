"""Whether a difference between variants is larger than the noise of seeds and of a finite set of images."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

SIGNIFICANCE_LEVEL = 0.05  # that an interval misses, and that a sweep of equal variants shows any difference at all
# A single training with the score p is taken to have a standard deviation over seeds of this times sqrt(p * (1 - p)).
# experiments/studies/seeds measures it on real trainings.
SEED_ALLOWANCE = 0.03
NMS_ALLOWANCE = 0.015  # the part of that which does not cancel between two NMS settings of one training


@dataclass
class Replicates:
    """One variant's runs.

    Attributes:
        scores: By seed.
        resampled: [R], their mean on each resample of the images.
        training: Equal for variants that are the same trainings, scored in different ways.
        trained: Whether the scores stand for a recipe, and so depend on its seed. Those of given weights do not.
    """

    scores: dict[int, float]
    resampled: np.ndarray
    training: Hashable
    trained: bool = True

    @property
    def mean(self) -> float:
        return float(np.mean(list(self.scores.values())))


class Noise:
    """Margins for variants that were scored on the same resamples of so many `images`.

    A margin adds the variance over resamples to that over seeds, and takes Student's t at Satterthwaite's degrees of
    freedom. A few seeds say little of one variant's variance, so it is taken as at least that of all variants pooled.
    An unstable variant, which would drown the others, is left out of that pool. One seed says nothing of a variant's
    variance, so it is also taken as at least the one that `SEED_ALLOWANCE` gives.
    """

    def __init__(self, variants: Sequence[Replicates], images: int) -> None:
        self._pairs = max(1, math.comb(len(variants), 2))
        self._image_freedom = min(images, len(variants[0].resampled)) - 1
        trainings = [list(variant.scores.values()) for variant in {v.training: v for v in variants}.values()]
        self._typical = float(np.median([_variance(scores) for scores in trainings if len(scores) > 1] or [0]))
        trainings = [scores for scores in trainings if not self._unstable(scores)]
        self._seed_freedom = sum(len(scores) - 1 for scores in trainings)
        self._pooled = sum(_variance(scores) * (len(scores) - 1) for scores in trainings) / max(1, self._seed_freedom)

    @property
    def seed_deviation(self) -> float | None:
        """Of one run's score. None if no variant has two seeds."""
        return math.sqrt(self._pooled) if self._seed_freedom else None

    def margin(self, variant: Replicates) -> float:
        """Half the width of the interval around its mean."""
        seeds, allowance = self._of_seeds(variant), self._allowance(variant)
        return self._margin(variant.resampled, seeds, self._freedom(variant), allowance, SIGNIFICANCE_LEVEL)

    def least_difference(self, a: Replicates, b: Replicates) -> float:
        """What their means must differ by. The best is chosen after the fact, so every pair shares the risk."""
        seeds, freedom = self._of_seeds(a) + self._of_seeds(b), min(self._freedom(a), self._freedom(b))
        allowance = self._allowance(a) + self._allowance(b)
        if a.training == b.training and a.scores.keys() == b.scores.keys():  # most of a seed's luck cancels
            gaps = [a.scores[seed] - b.scores[seed] for seed in a.scores]
            seeds, freedom = _variance(gaps) / len(gaps), len(gaps) - 1
            allowance = _assumed_variance(a, NMS_ALLOWANCE) + _assumed_variance(b, NMS_ALLOWANCE)
        return self._margin(a.resampled - b.resampled, seeds, freedom, allowance, SIGNIFICANCE_LEVEL / self._pairs)

    def _unstable(self, scores: Sequence[float]) -> bool:
        """Whether they differ far more than chance allows beside the other variants'."""
        return 0 < self._typical * max(10, 25 ** (2 / max(1, len(scores) - 1))) < _variance(scores)

    def _freedom(self, variant: Replicates) -> int:
        return len(variant.scores) - 1 if self._unstable(list(variant.scores.values())) else self._seed_freedom

    def _of_seeds(self, variant: Replicates) -> float:
        return max(self._pooled, _variance(list(variant.scores.values()))) / len(variant.scores)

    def _allowance(self, variant: Replicates) -> float:
        """Returns the variance that a training with one seed gets on top of the pooled one."""
        return max(0.0, _assumed_variance(variant, SEED_ALLOWANCE) - self._pooled)

    def _margin(self, resampled: np.ndarray, seeds: float, seed_freedom: int, allowance: float, risk: float) -> float:
        """The variances of `resampled` and `seeds` are estimates. The `allowance` is fixed, so it widens no t."""
        if not self._image_freedom:
            return math.inf
        images = float(resampled.var(ddof=1))
        total = images + seeds + allowance
        uncertainty = images**2 / self._image_freedom + seeds**2 / max(1, seed_freedom)
        freedom = total**2 / uncertainty if uncertainty else math.inf
        return float(stdtrit(freedom, 1 - risk / 2)) * math.sqrt(total)


def _assumed_variance(variant: Replicates, allowance: float) -> float:
    """Returns the variance over seeds that a training with one seed is taken to have, and 0 for any other variant."""
    if len(variant.scores) > 1 or not variant.trained:
        return 0.0
    return allowance**2 * variant.mean * max(0.0, 1 - variant.mean)


def _variance(values: Sequence[float]) -> float:
    return float(np.var(values, ddof=1)) if len(values) > 1 else 0.0
