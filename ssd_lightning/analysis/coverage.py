"""How well default boxes and a matcher cover a set of objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ssd_lightning.analysis.best_iou import best_iou
from ssd_lightning.analysis.labels import batches_by_object_count
from ssd_lightning.boxes import sizes
from ssd_lightning.model import Anchors, DefaultBoxes, Predictions
from ssd_lightning.structures import Targets
from ssd_lightning.training import Matcher

_SIZE_BIN_EDGES = (0.05, 0.1, 0.2, 0.4, 0.7)
_RATIO_BIN_EDGES = (0.25, 0.5, 0.8, 1.25, 2, 4)
_PAIRS_PER_BATCH = 2**20
TableRow = dict[str, Any]


class _NeedsPredictionsError(Exception):
    pass


class _NoPredictions:
    """Stands in for the predictions, to find out whether a matcher reads them."""

    def __getattr__(self, name: str) -> Any:
        raise _NeedsPredictionsError


@dataclass
class AnchorCoverage:
    """The result of `evaluate_anchors`.

    Attributes:
        per_object: For each metric, the values [G] whose mean it is.
        matches: The number of positives of each of the spec's shapes. None if the matcher was not run.
    """

    spec: Anchors
    objects: Targets
    per_object: dict[str, np.ndarray]
    matches: Tensor | None = None

    def metrics(self) -> dict[str, float]:
        """Returns the metrics over all the objects, which docs/anchors.md defines."""
        metrics = {"anchors": int(DefaultBoxes(self.spec).usable.sum())} | self._means(slice(None))
        labels = self.objects.labels.numpy()
        ious = self.per_object["mean_best_iou"]
        metrics["class_best_iou"] = fmean(float(ious[labels == label].mean()) for label in np.unique(labels))
        if self.matches is not None:
            metrics["idle_shapes"] = int((self.matches == 0).sum())
        return metrics

    def breakdown(self, classes: Sequence[str]) -> list[TableRow]:
        """Returns the metrics by class, by size (the square root of a box's relative area) and by aspect ratio."""
        width, height = sizes(self.objects.boxes).numpy().T
        groupings: Mapping[str, tuple[np.ndarray, Sequence[str]]] = {
            "class": (self.objects.labels.numpy(), classes),
            "size": _assign_bins(np.sqrt(width * height), _SIZE_BIN_EDGES),
            "ratio": _assign_bins(width / height, _RATIO_BIN_EDGES),
        }
        return [
            {"by": grouping, "group": names[group]} | self._means(groups == group)
            for grouping, (groups, names) in groupings.items()
            for group in np.unique(groups)
        ]

    def shapes(self) -> list[TableRow]:
        """Returns a row for each shape of default box, with its number of positives if the matcher was run."""
        rows = self.spec.describe()
        if self.matches is None:
            return rows
        return [row | {"positives": count} for row, count in zip(rows, self.matches.tolist(), strict=True)]

    def _means(self, rows: np.ndarray | slice) -> dict[str, float]:
        means = {name: float(values[rows].mean(dtype=float)) for name, values in self.per_object.items()}
        return means | {"objects": len(self.per_object["recall"][rows])}


@torch.no_grad()
def evaluate_anchors(
    spec: Anchors, objects: Targets, threshold: float, matcher: Matcher | None = None
) -> AnchorCoverage:
    """Returns the geometric metrics and, unless the matcher reads predictions, the metrics of its matches.

    Args:
        objects: Their boxes are fractions of the image.
        threshold: The IoU above which an object counts towards `recall`.
    """
    ious = best_iou(spec, objects.boxes).numpy()
    per_object = {"mean_best_iou": ious, "recall": ious > threshold}
    if matcher is None:
        return AnchorCoverage(spec, objects, per_object)
    try:
        positives, forced, positives_per_box = _count_matches(DefaultBoxes(spec), objects, matcher)
    except _NeedsPredictionsError:
        return AnchorCoverage(spec, objects, per_object)
    per_object |= {
        "positives_per_object": positives,
        "forced_only": (forced == positives) & (positives > 0),
        "unmatched": positives == 0,
    }
    per_shape = torch.zeros(sum(spec.ks), dtype=torch.long).index_add_(0, spec.shape_of_boxes(), positives_per_box)
    return AnchorCoverage(spec, objects, per_object, per_shape)


def _count_matches(anchors: DefaultBoxes, objects: Targets, matcher: Matcher) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """Returns each object's numbers of positives [G] and of forced positives [G], and each default box's [A]."""
    positives = np.zeros(len(objects.labels))
    forced = np.zeros(len(objects.labels))
    positives_per_box = torch.zeros(len(anchors), dtype=torch.long)
    for rows, batch in batches_by_object_count(objects, max(1, _PAIRS_PER_BATCH // len(anchors))):
        match = matcher(anchors, batch, cast(Predictions, _NoPredictions()))
        image_idxs, anchor_idxs = match.positive.nonzero(as_tuple=True)
        object_idxs = match.index[image_idxs, anchor_idxs]
        positives[rows] = object_idxs.bincount(minlength=len(rows))
        if match.forced is not None:
            forced[rows] = object_idxs[match.forced[image_idxs, anchor_idxs]].bincount(minlength=len(rows))
        positives_per_box += anchor_idxs.bincount(minlength=len(anchors))
    return positives, forced, positives_per_box


def _assign_bins(values: np.ndarray, edges: Sequence[float]) -> tuple[np.ndarray, list[str]]:
    """Returns each value's bin, and the names of the bins."""
    names = [f"under {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"{edges[-1]} or more"]
    return np.digitize(values, edges), names
