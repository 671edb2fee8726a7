"""Measures how well cheap sweeps agree with a costly reference sweep on the ranking of the same variants."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
from scipy.stats import rankdata

from ssd_lightning.errors import UserError
from ssd_lightning.evaluation.noise import SIGNIFICANCE_LEVEL
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import Variant

_FEWEST_TRAININGS = 5
_ANCHOR_METRICS = ("mean_best_iou", "class_best_iou", "recall")


@dataclass
class Agreement:
    """The agreement between one sweep's metric and the reference sweep's score.

    Attributes:
        pairs: A list of (metric, reference score) with one pair for each variant. Where single seeds are compared,
            there is one such list for each two seeds.
        trainings: How many of the variants were trained separately. Those that differ only in `nms` count once.
        swept: Each variant's values of the swept keys.
    """

    sweep: str
    metric: str
    pairs: list[list[tuple[float, float]]]
    trainings: int
    swept: Sequence[Mapping[str, Any]] = ()

    @property
    def correlation(self) -> float:
        """Spearman's rank correlation. A metric that is the same for all variants ranks nothing, and gets 0."""
        all_ranks = (rankdata(pairs, axis=0) for pairs in self.pairs)
        return fmean(np.corrcoef(ranks.T)[0, 1] if ranks.std(axis=0).all() else 0 for ranks in all_ranks)

    @property
    def interval(self) -> tuple[float, float]:
        """The correlation's 95% interval over the choice of variants.

        It uses Fisher's transformation, with the variance of Bonett and Wright (2000).
        """
        count = self.trainings
        correlation = self.correlation
        largest = 1 - 6 / (count**3 - count)  # half a swap from a perfect ranking, whose interval would be empty
        centre = math.atanh(min(max(correlation, -largest), largest))
        margin = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2) * math.sqrt((1 + correlation**2 / 2) / (count - 3))
        return min(correlation, math.tanh(centre - margin)), max(correlation, math.tanh(centre + margin))

    @property
    def regret(self) -> float:
        """How much reference score is lost by choosing the variant with the highest metric. Ties are averaged."""
        columns = np.array(self.pairs).swapaxes(1, 2)
        return fmean(scores.max() - scores[metrics == metrics.max()].mean() for metrics, scores in columns)

    @property
    def by_key(self) -> dict[str, float]:
        """For each key, the share of the pairs of variants that differ in it alone which both sweeps order alike.

        One key with a large effect makes the correlation high, however the others are ranked. A tie counts as half.
        """
        pairs = np.array(self.pairs)
        shares = defaultdict(list)
        for (a, values_a), (b, values_b) in combinations(enumerate(self.swept), 2):
            differing = [key for key in values_a if values_a[key] != values_b[key]]
            if len(differing) == 1:
                concordance = np.sign(pairs[:, a] - pairs[:, b]).prod(axis=1)  # 1 for the same order, -1 for reversed
                shares[differing[0]].append(concordance.mean() / 2 + 0.5)
        return {key: fmean(shares[key]) for key in sorted(shares)}

    def row(self) -> dict[str, Any]:
        """Returns its row of `comparison.csv`."""
        low, high = self.interval
        return {
            "sweep": self.sweep,
            "figure": self.metric,
            "settings": self.trainings,
            "correlation": self.correlation,
            "low": low,
            "high": high,
            "regret": self.regret,
            **self.by_key,
        }


def agreements(reference: Study, others: Sequence[Study]) -> Iterator[Agreement]:
    """Yields the agreement between the reference's own seeds, if it has several, and then that of each other sweep."""
    yield from _between_seeds(reference)
    names = [other.name for other in others]
    for number, other in enumerate(others, start=1):
        name = other.name if names.count(other.name) == 1 else f"{other.name} ({number})"
        yield from _between_sweeps(reference, other, name)


def _between_seeds(study: Study) -> Iterator[Agreement]:
    trainings = _count_trainings(study.scored)
    if trainings < _FEWEST_TRAININGS:
        return
    all_scores = [variant.scores(study.monitor) for variant in study.scored]
    common_seeds = sorted(set(all_scores[0]).intersection(*all_scores))
    if len(common_seeds) > 1:
        pairs = [[(scores[a], scores[b]) for scores in all_scores] for a, b in permutations(common_seeds, 2)]
        swept = [variant.swept for variant in study.scored]
        yield Agreement(f"{study.name}, one seed against another", study.monitor, pairs, trainings, swept)


def _between_sweeps(reference: Study, other: Study, name: str) -> Iterator[Agreement]:
    """Yields an agreement for the other sweep's monitored metric, or for each anchor metric if it scored anchors."""
    keys = [key for key in reference.keys if key in other.keys]
    costly = _variants_by_values(reference, keys)
    cheap = _variants_by_values(other, keys)
    common = [values for values in costly if values in cheap]
    trainings = _count_trainings(costly[values] for values in common)
    if trainings < _FEWEST_TRAININGS:
        raise UserError(
            f"{other.name} and {reference.name} have {trainings} finished variants in common, and at least "
            f"{_FEWEST_TRAININGS} are needed: sweep the same values of the same keys in both."
        )

    metrics = [other.monitor]
    if other.monitor in _ANCHOR_METRICS:
        metrics = [metric for metric in _ANCHOR_METRICS if all(metric in cheap[values].metrics for values in common)]
    swept = [dict(zip(keys, values, strict=True)) for values in common]
    for metric in metrics:
        pairs = [(cheap[values].metrics[metric], costly[values].metrics[reference.monitor]) for values in common]
        yield Agreement(name, metric, [pairs], trainings, swept)


def _count_trainings(variants: Iterable[Variant]) -> int:
    return len({variant.training for variant in variants})


def _variants_by_values(study: Study, keys: Sequence[str]) -> dict[tuple[Any, ...], Variant]:
    variants = {tuple(variant.swept[key] for key in keys): variant for variant in study.scored}
    if len(variants) < len(study.scored):
        key = next(key for key in study.keys if key not in keys and len(study.values_of(key)) > 1)
        raise UserError(f"{study.name} sweeps {key}, and the other does not: choose one value, with {key}=VALUE.")
    return variants
