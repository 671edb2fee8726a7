"""Whether a difference between variants is larger than the noise of seeds and of a finite set of images."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

SIGNIFICANCE_LEVEL = 0.05  # for one interval, and for all the comparisons of a sweep together
# With one seed and a score p, the standard deviation over seeds is assumed to be this times sqrt(p * (1 - p)).
# The value is measured on real trainings in experiments/studies/seeds.
SEED_ALLOWANCE = 0.03
NMS_ALLOWANCE = 0.015  # the part of that which does not cancel between two NMS configs of one training


@dataclass
class Replicates:
    """The scores of one variant's runs.

    Attributes:
        scores: The score of each seed.
        resampled: [R], the mean over the seeds on each bootstrap resample of the images.
        training: A key that is equal for variants that share their trained weights, and differ only in evaluation.
        trained: Whether the scores depend on a training seed. Those of a given checkpoint do not.
    """

    scores: dict[int, float]
    resampled: np.ndarray
    training: Hashable
    trained: bool = True

    @property
    def mean(self) -> float:
        return float(np.mean(list(self.scores.values())))


class Noise:
    """Gives confidence intervals and significance tests for variants scored on the same resamples of some images.

    A margin adds the variance over resamples to the variance over seeds, and uses Student's t with Satterthwaite's
    degrees of freedom. A few seeds estimate a variant's variance poorly, so it is taken to be at least the variance
    pooled over all variants. An unstable variant, which would dominate the others, is left out of that pool. With
    one seed, the variance is also taken to be at least the one that `SEED_ALLOWANCE` gives.
    """

    def __init__(self, variants: Sequence[Replicates], images: int) -> None:
        self._num_pairs = max(1, math.comb(len(variants), 2))
        self._image_dof = min(images, len(variants[0].resampled)) - 1
        by_training = {variant.training: list(variant.scores.values()) for variant in variants}
        variances = [_variance(scores) for scores in by_training.values() if len(scores) > 1]
        self._median_variance = float(np.median(variances)) if variances else 0.0
        stable = [scores for scores in by_training.values() if not self._is_unstable(scores)]
        self._seed_dof = sum(len(scores) - 1 for scores in stable)
        sum_of_squares = sum(_variance(scores) * (len(scores) - 1) for scores in stable)
        self._pooled_variance = sum_of_squares / max(1, self._seed_dof)

    @property
    def seed_deviation(self) -> float | None:
        """The standard deviation of one run's score over seeds, or None if no variant has two seeds."""
        return math.sqrt(self._pooled_variance) if self._seed_dof else None

    def margin(self, variant: Replicates) -> float:
        """Returns half the width of the confidence interval around a variant's mean."""
        variance = self._variance_of_mean(variant)
        return self._margin(
            variant.resampled, variance, self._dof(variant), self._allowance(variant), SIGNIFICANCE_LEVEL
        )

    def least_difference(self, a: Replicates, b: Replicates) -> float:
        """Returns the least significant difference between two variants' means.

        The best variant is chosen after the fact, so the level has a Bonferroni correction for all pairs.
        """
        if a.training == b.training and a.scores.keys() == b.scores.keys():
            # The same weights give paired scores, in whose differences most of a seed's effect cancels.
            differences = [a.scores[seed] - b.scores[seed] for seed in a.scores]
            variance = _variance(differences) / len(differences)
            dof = len(differences) - 1
            allowance = _assumed_variance(a, NMS_ALLOWANCE) + _assumed_variance(b, NMS_ALLOWANCE)
        else:
            variance = self._variance_of_mean(a) + self._variance_of_mean(b)
            dof = min(self._dof(a), self._dof(b))
            allowance = self._allowance(a) + self._allowance(b)
        return self._margin(a.resampled - b.resampled, variance, dof, allowance, SIGNIFICANCE_LEVEL / self._num_pairs)

    def _is_unstable(self, scores: Sequence[float]) -> bool:
        """Returns whether these seeds' scores vary far more than the other variants' do, beyond what chance allows."""
        max_ratio = max(10, 25 ** (2 / max(1, len(scores) - 1)))  # fewer seeds need a larger ratio
        return 0 < self._median_variance * max_ratio < _variance(scores)

    def _dof(self, variant: Replicates) -> int:
        """Returns the degrees of freedom of a variant's variance over seeds."""
        return len(variant.scores) - 1 if self._is_unstable(list(variant.scores.values())) else self._seed_dof

    def _variance_of_mean(self, variant: Replicates) -> float:
        return max(self._pooled_variance, _variance(list(variant.scores.values()))) / len(variant.scores)

    def _allowance(self, variant: Replicates) -> float:
        """Returns the variance that a training with one seed gets on top of the pooled one."""
        return max(0.0, _assumed_variance(variant, SEED_ALLOWANCE) - self._pooled_variance)

    def _margin(
        self, resampled: np.ndarray, seed_variance: float, seed_dof: int, allowance: float, level: float
    ) -> float:
        """Returns the half-width of an interval. The `allowance` is a constant, so it costs no degrees of freedom."""
        if not self._image_dof:
            return math.inf
        image_variance = float(resampled.var(ddof=1))
        total = image_variance + seed_variance + allowance
        denominator = image_variance**2 / self._image_dof + seed_variance**2 / max(1, seed_dof)
        dof = total**2 / denominator if denominator else math.inf
        return float(stdtrit(dof, 1 - level / 2)) * math.sqrt(total)


def _assumed_variance(variant: Replicates, allowance: float) -> float:
    """Returns the variance over seeds that a training with one seed is taken to have, and 0 for any other variant."""
    if len(variant.scores) > 1 or not variant.trained:
        return 0.0
    return allowance**2 * variant.mean * max(0.0, 1 - variant.mean)


def _variance(values: Sequence[float]) -> float:
    return float(np.var(values, ddof=1)) if len(values) > 1 else 0.0
