"""How well cheap sweeps rank the same settings as a costly one does."""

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

_FEWEST = 5
_FROM_LABELS = ("mean_best_iou", "class_best_iou", "recall")


@dataclass
class Agreement:
    """Between one sweep's figure and the reference's score.

    Attributes:
        pairs: For each setting, its figure and its score in the reference. Where seeds are compared, one list for
            each two of them.
        trainings: How many of the settings were trained apart. Those that differ only in `nms` count once.
        settings: Each one's values of the swept keys.
    """

    sweep: str
    figure: str
    pairs: list[list[tuple[float, float]]]
    trainings: int
    settings: Sequence[Mapping[str, Any]] = ()

    @property
    def correlation(self) -> float:
        """Spearman's. A figure that is the same for all ranks nothing, and gets 0."""
        ranks = (rankdata(pairs, axis=0) for pairs in self.pairs)
        return fmean(np.corrcoef(each.T)[0, 1] if each.std(axis=0).all() else 0 for each in ranks)

    @property
    def interval(self) -> tuple[float, float]:
        """Over the choice of settings, by Fisher's transformation with Bonett and Wright's (2000) variance."""
        count, found = self.trainings, self.correlation
        largest = 1 - 6 / (count**3 - count)  # half a swap from a perfect ranking, whose interval would be empty
        centre = math.atanh(min(max(found, -largest), largest))
        margin = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2) * math.sqrt((1 + found**2 / 2) / (count - 3))
        return min(found, math.tanh(centre - margin)), max(found, math.tanh(centre + margin))

    @property
    def regret(self) -> float:
        """How far the figure's first choice is behind the reference's own, in the reference. Ties share it."""
        each = np.array(self.pairs)
        return fmean(scores.max() - scores[figures == figures.max()].mean() for figures, scores in each.swapaxes(1, 2))

    @property
    def by_key(self) -> dict[str, float]:
        """Of the settings that differ in one key alone, the share of pairs that both put in the same order.

        A key with a large effect makes the correlation high, whatever becomes of the others. A tie counts half.
        """
        each, same = np.array(self.pairs), defaultdict(list)
        for (a, one), (b, other) in combinations(enumerate(self.settings), 2):
            if len(keys := [key for key in one if one[key] != other[key]]) == 1:
                same[keys[0]].append(np.sign(each[:, a] - each[:, b]).prod(axis=1).mean() / 2 + 0.5)
        return {key: fmean(same[key]) for key in sorted(same)}

    def row(self) -> dict[str, Any]:
        low, high = self.interval
        named = {"sweep": self.sweep, "figure": self.figure, "settings": self.trainings}
        return named | {"correlation": self.correlation, "low": low, "high": high, "regret": self.regret} | self.by_key


def agreements(reference: Study, others: Sequence[Study]) -> Iterator[Agreement]:
    """First that between single runs of the reference, if it has several seeds."""
    scores, count = [variant.scores(reference.monitor) for variant in reference.scored], _trainings(reference.scored)
    if count >= _FEWEST and len(seeds := sorted(set(scores[0]).intersection(*scores))) > 1:
        pairs = [[(each[a], each[b]) for each in scores] for a, b in permutations(seeds, 2)]
        settings = [variant.cells for variant in reference.scored]
        yield Agreement(f"{reference.name}, one seed against another", reference.monitor, pairs, count, settings)
    names = [other.name for other in others]
    for number, other in enumerate(others, start=1):
        keys = [key for key in reference.keys if key in other.keys]
        costly, cheap = _by_setting(reference, keys), _by_setting(other, keys)
        shared = [setting for setting in costly if setting in cheap]
        if (count := _trainings(costly[setting] for setting in shared)) < _FEWEST:
            found = f"{other.name} and {reference.name} have {count} finished settings in common"
            raise UserError(f"{found}: sweep the same values of the same keys in both, at least {_FEWEST} settings.")
        name = other.name if names.count(other.name) == 1 else f"{other.name} ({number})"
        from_labels = [name for name in _FROM_LABELS if all(name in cheap[each].metrics for each in shared)]
        for figure in from_labels if other.monitor in _FROM_LABELS else [other.monitor]:
            pairs = [[(cheap[each].metrics[figure], costly[each].metrics[reference.monitor]) for each in shared]]
            yield Agreement(name, figure, pairs, count, [dict(zip(keys, each, strict=True)) for each in shared])


def _trainings(variants: Iterable[Variant]) -> int:
    return len({variant.training for variant in variants})


def _by_setting(study: Study, keys: Sequence[str]) -> dict[tuple[Any, ...], Variant]:
    found = {tuple(variant.cells[key] for key in keys): variant for variant in study.scored}
    if len(found) < len(study.scored):
        key = next(key for key in study.keys if key not in keys and len(study.levels(key)) > 1)
        raise UserError(f"{study.name} sweeps {key}, and the other does not: choose one value, with {key}=VALUE.")
    return found
