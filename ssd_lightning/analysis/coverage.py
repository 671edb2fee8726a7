"""How well default boxes and a matcher serve a set of objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ssd_lightning.analysis.best_iou import best_iou
from ssd_lightning.analysis.labels import crowding
from ssd_lightning.boxes import sizes
from ssd_lightning.model import Anchors, DefaultBoxes, Predictions
from ssd_lightning.structures import Targets
from ssd_lightning.training import Matcher

_SIZES, _RATIOS = (0.05, 0.1, 0.2, 0.4, 0.7), (0.25, 0.5, 0.8, 1.25, 2, 4)
_PAIRS_AT_ONCE = 2**20
Row = dict[str, Any]


class _NeedsPredictions(Exception):
    pass


class _NoPredictions:
    def __getattr__(self, name: str) -> Any:
        raise _NeedsPredictions


@dataclass
class Judgement:
    """Of one spec on one set of objects.

    Attributes:
        each: For each figure, every object's part in it, [G].
        matches: The positives of each of the spec's shapes. None if the matcher was not run.
    """

    spec: Anchors
    objects: Targets
    each: dict[str, np.ndarray]
    matches: Tensor | None = None

    def metrics(self) -> dict[str, float]:
        figures = {"anchors": int(DefaultBoxes(self.spec).usable.sum())} | self._means(slice(None))
        labels, best = self.objects.labels.numpy(), self.each["mean_best_iou"]
        figures["class_best_iou"] = fmean(float(best[labels == label].mean()) for label in np.unique(labels))
        return figures if self.matches is None else figures | {"idle_shapes": int((self.matches == 0).sum())}

    def breakdown(self, classes: Sequence[str]) -> list[Row]:
        """By class, by size (the root of a box's share of its image), and by width over height on the input."""
        width, height = sizes(self.objects.boxes).numpy().T
        groupings: Mapping[str, tuple[np.ndarray, Sequence[str]]] = {
            "class": (self.objects.labels.numpy(), classes),
            "size": _binned(np.sqrt(width * height), _SIZES),
            "ratio": _binned(width / height, _RATIOS),
        }
        return [
            {"by": by, "group": names[group]} | self._means(groups == group)
            for by, (groups, names) in groupings.items()
            for group in np.unique(groups)
        ]

    def shapes(self) -> list[Row]:
        rows = self.spec.describe()
        if self.matches is None:
            return rows
        return [row | {"positives": count} for row, count in zip(rows, self.matches.tolist(), strict=True)]

    def _means(self, rows: Any) -> dict[str, float]:
        means = {name: float(values[rows].mean(dtype=float)) for name, values in self.each.items()}
        return means | {"objects": len(self.each["recall"][rows])}


@torch.no_grad()
def evaluate_anchors(spec: Anchors, objects: Targets, threshold: float, matcher: Matcher | None = None) -> Judgement:
    """Gives the geometric figures and, unless it reads predictions, the matcher's."""
    best, anchors = best_iou(spec, objects.boxes).numpy(), DefaultBoxes(spec)
    judgement = Judgement(spec, objects, {"mean_best_iou": best, "recall": best > threshold})
    if matcher is None:
        return judgement
    positives, forced, per_box = np.zeros(len(best)), np.zeros(len(best)), torch.zeros(len(anchors), dtype=torch.long)
    for rows, batch in crowding(objects, max(1, _PAIRS_AT_ONCE // len(anchors))):
        try:
            match = matcher(anchors, batch, cast(Predictions, _NoPredictions()))
        except _NeedsPredictions:
            return judgement
        where = match.positive.nonzero(as_tuple=True)
        owners = match.index[where]
        positives[rows] = owners.bincount(minlength=len(rows))
        if match.forced is not None:
            forced[rows] = owners[match.forced[where]].bincount(minlength=len(rows))
        per_box += where[1].bincount(minlength=len(anchors))
    judgement.each |= {
        "positives_per_object": positives,
        "forced_only": (forced == positives) & (positives > 0),
        "unmatched": positives == 0,
    }
    judgement.matches = torch.zeros(sum(spec.ks), dtype=torch.long).index_add_(0, spec.shape_of_boxes(), per_box)
    return judgement


def _binned(values: np.ndarray, edges: Sequence[float]) -> tuple[np.ndarray, list[str]]:
    names = [f"under {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"{edges[-1]} or more"]
    return np.digitize(values, edges), names
