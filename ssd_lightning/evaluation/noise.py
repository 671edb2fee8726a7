"""Whether a difference between variants is larger than the noise of seeds and of a finite set of images."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np
from scipy.special import ndtr, stdtrit

SIGNIFICANCE_LEVEL = 0.05  # for one interval, and for all the comparisons of a sweep together
# With one seed and a score p, the standard deviation over seeds is assumed to be this times sqrt(p * (1 - p)).
# The value is measured on real trainings in experiments/studies/seeds.
SEED_ALLOWANCE = 0.03
NMS_ALLOWANCE = 0.015  # the part of that which does not cancel between two NMS configs of one training
JOINT_ALLOWANCE = 0.03  # likewise, for how far a joint training's score is from that of training alone


@dataclass
class Replicates:
    """The scores of one variant's runs.

    Attributes:
        scores: The score of each seed.
        resampled: [R], the mean over the seeds on each bootstrap resample of the images.
        training: A key that is equal for variants that share their trained weights, and differ only in evaluation.
        trained: Whether the scores depend on a training seed. Those of a given checkpoint do not.
        approximate: Whether the scores stand in for those of training alone, as a race's screening does.
        joint_backbone: A key that is equal for variants that were trained jointly, and None for any other.
    """

    scores: dict[int, float]
    resampled: np.ndarray
    training: Hashable
    trained: bool = True
    approximate: bool = False
    joint_backbone: Hashable = None

    @property
    def mean(self) -> float:
        return fmean(self.scores.values())


Term = tuple[float, Replicates]  # a weight and a variant, in a weighted sum of means


@dataclass
class Uncertainty:
    """The variances of a score or of a difference, which add up.

    Attributes:
        images, seeds: Those that were measured, each with its degrees of freedom.
        allowance: What is assumed on top of them. It is a constant, so it costs no degrees of freedom.
    """

    images: float
    image_dof: int
    seeds: float
    seed_dof: float
    allowance: float

    @property
    def seed_deviation(self) -> float:
        """The standard deviation that further seeds can reduce."""
        return math.sqrt(self.seeds + self.allowance)

    def margin(self, level: float = SIGNIFICANCE_LEVEL) -> float:
        """Returns the half-width of a two-sided interval, by Student's t with Satterthwaite's degrees of freedom."""
        if not self.image_dof:
            return math.inf
        total = self.images + self.seeds + self.allowance
        denominator = self.images**2 / self.image_dof + self.seeds**2 / max(1, self.seed_dof)
        dof = total**2 / denominator if denominator else math.inf
        return float(stdtrit(dof, 1 - level / 2)) * math.sqrt(total)


@dataclass
class Comparison:
    """How a variant compares with the one that scored highest.

    Attributes:
        gap: How far its mean is behind.
        least_difference: The largest gap that noise could explain.
    """

    gap: float
    least_difference: float
    uncertainty: Uncertainty

    @property
    def is_significant(self) -> bool:
        return self.gap > self.least_difference

    @property
    def largest_gap(self) -> float:
        """The upper end of the gap's 95% interval."""
        return self.gap + self.uncertainty.margin()

    def growth_to_settle(self, tolerance: float) -> tuple[float, float]:
        """Returns the factors on the images and the seeds that would show this gap, or one within `tolerance`.

        It asks for seeds alone if the images take no more than half of the variance that can be allowed.
        """
        parts = self.uncertainty
        total = parts.images + parts.seed_deviation**2
        shrinkage = max(self.gap / self.least_difference, (tolerance - self.gap) / parts.margin())
        allowed = total * shrinkage**2
        if 2 * parts.images <= allowed:
            return 1.0, parts.seed_deviation**2 / (allowed - parts.images)
        return total / allowed, total / allowed


class Noise:
    """Gives confidence intervals and significance tests for variants scored on the same resamples of some images.

    A few seeds estimate a variant's variance poorly, so it is taken to be at least the variance pooled over all
    variants. An unstable variant, which would dominate the others, is left out of that pool. With
    one seed, the variance is also taken to be at least the one that `SEED_ALLOWANCE` gives.
    """

    def __init__(self, variants: Sequence[Replicates], images: int) -> None:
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
        seeds = self._variance_of_mean(variant)
        images = float(variant.resampled.var(ddof=1))
        return Uncertainty(images, self._image_dof, seeds, self._dof(variant), self._allowance(variant)).margin()

    def verdicts(self, variants: Sequence[Replicates], best: Replicates | None = None) -> dict[int, Comparison]:
        """Compares the other variants with the best, with a 5% risk of finding any difference where there is none.

        The best is chosen after the fact, so each step is Tukey's test of all pairs among the variants that are left.
        """
        return self.step_down(variants, _tukey_level, best)

    def step_down(
        self, variants: Sequence[Replicates], level: Callable[[int], float], best: Replicates | None = None
    ) -> dict[int, Comparison]:
        """Returns each other variant's comparison with the best, by its index. By default that has the top mean.

        Those that are significantly behind are set aside, and the rest are tested again as a smaller sweep. So the
        leaders do not pay for the hopeless variants. `level` gives a pair's significance level among so many variants.
        """
        best = best or max(variants, key=lambda variant: variant.mean)
        left = {
            index: self.of_difference(best, variant) for index, variant in enumerate(variants) if variant is not best
        }
        comparisons = {}
        while left:
            pair_level = level(len(left) + 1)
            for index, uncertainty in left.items():
                gap = best.mean - variants[index].mean
                comparisons[index] = Comparison(gap, uncertainty.margin(pair_level), uncertainty)
            if not any(comparisons[index].is_significant for index in left):
                break
            left = {index: left[index] for index in left if not comparisons[index].is_significant}
        return comparisons

    def of_difference(self, a: Replicates, b: Replicates) -> Uncertainty:
        """Returns the uncertainty of the difference between two variants' means."""
        return self.of_contrast([(1, a), (-1, b)])

    def of_contrast(self, terms: Sequence[Term]) -> Uncertainty:
        """Returns the uncertainty of a weighted sum of variants' means."""
        by_training = _grouped(terms, lambda variant: (variant.training, frozenset(variant.scores)))
        variance = allowance = 0.0
        paired_dof = 0
        unpaired_dofs: list[int] = []
        for shared in by_training:
            total = sum(weight for weight, _ in shared)
            variants = [variant for _, variant in shared]
            if abs(total) < 1e-9:
                # The same weights give paired scores, in whose differences most of a seed's effect cancels.
                variance += _variance_by_seed(shared)
                paired_dof += len(variants[0].scores) - 1
                allowance += sum(weight**2 * _assumed_variance(each, NMS_ALLOWANCE) for weight, each in shared)
            else:
                variance += total**2 * max(map(self._variance_of_mean, variants))
                unpaired_dofs += map(self._dof, variants)
                allowance += total**2 * max(map(self._allowance, variants))
                allowance += (total * JOINT_ALLOWANCE) ** 2 * max(_spread(each) * each.approximate for each in variants)

        # Heads on one backbone share its luck, so averaging them does not remove it.
        for shared in _grouped(terms, lambda variant: variant.joint_backbone):
            if shared[0][1].joint_backbone is not None:
                in_common = max(0, sum(weight for weight, _ in shared) ** 2 - sum(weight**2 for weight, _ in shared))
                variance += in_common * max(self._variance_of_mean(variant) for _, variant in shared)
                allowance += in_common * max(self._allowance(variant) for _, variant in shared)

        dof: float = min(unpaired_dofs, default=paired_dof)
        same_seeds = len({frozenset(variant.scores) for _, variant in terms}) == 1
        # Runs with the same seed may also start from the same weights. Only the few seeds measure what that adds.
        if len(by_training) > 2 and same_seeds and (excess := _variance_by_seed(terms) - variance) > 0:
            by_seed_dof = len(terms[0][1].scores) - 1
            dof = (variance + excess) ** 2 / (variance**2 / max(1, dof) + excess**2 / by_seed_dof)
            variance += excess
        resampled = sum(weight * variant.resampled for weight, variant in terms)
        return Uncertainty(float(np.var(resampled, ddof=1)), self._image_dof, variance, dof, allowance)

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


@cache
def _tukey_level(variants: int) -> float:
    """Returns the two-sided level for one pair at which Tukey's range test of so many variants rejects.

    It integrates the distribution of the range of normal values. Importing `scipy.stats` for that would add a third
    to the time of a report.
    """
    lowest, ranges = np.linspace(-8, 8, 161), np.linspace(2, 10, 1601)
    within_range = ndtr(lowest + ranges[:, None]) - ndtr(lowest)
    density = np.exp(-(lowest**2) / 2) / math.sqrt(2 * math.pi)
    probabilities = variants * np.trapezoid(density * within_range ** (variants - 1), lowest)
    critical = np.interp(1 - SIGNIFICANCE_LEVEL, probabilities, ranges) / math.sqrt(2)
    return 2 * float(ndtr(-critical))


def _assumed_variance(variant: Replicates, allowance: float) -> float:
    """Returns the variance over seeds that a training with one seed is taken to have, and 0 for any other variant."""
    if len(variant.scores) > 1 or not variant.trained:
        return 0.0
    return allowance**2 * _spread(variant)


def _grouped(terms: Sequence[Term], key: Callable[[Replicates], Hashable]) -> list[list[Term]]:
    groups = defaultdict(list)
    for weight, variant in terms:
        groups[key(variant)].append((weight, variant))
    return list(groups.values())


def _variance_by_seed(terms: Sequence[Term]) -> float:
    """Returns the variance of a weighted sum of means, from that sum's value for each of the seeds that all have."""
    sums = [sum(weight * variant.scores[seed] for weight, variant in terms) for seed in terms[0][1].scores]
    return _variance(sums) / len(sums)


def _spread(variant: Replicates) -> float:
    """Returns p (1 - p) of its score: scores near 0 and 1 vary less."""
    return variant.mean * max(0.0, 1 - variant.mean)


def _variance(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1)
