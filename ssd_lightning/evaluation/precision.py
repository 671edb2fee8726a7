"""Average precision from detections that have been matched, for a split as it is or for resamples of its images."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ssd_lightning.structures import Detections, Targets

Rule = Literal["11-point", "101-point", "area", "recall"]
ERROR_TYPES = ("duplicate", "class", "localisation", "background")
CURVE_POINTS = np.arange(51) / 50  # the recalls of the precision curves, and the thresholds of the F1 curve
# The devkit's are the exact tenths, and COCO's are as pycocotools rounds them.
_LEVELS = {"11-point": np.arange(11) / 10, "101-point": np.linspace(0, 1, 101)}


class MatchStatus(IntEnum):
    IGNORED = -1
    FALSE = 0
    TRUE = 1


class Matched(NamedTuple):
    outcomes: np.ndarray  # [IoU thresholds, D]
    counted: np.ndarray  # [G] bool: the objects that are there to be found


class Ranking:
    """Each class's detections, best first, and its objects. A class with no objects is left out."""

    def __init__(self, detections: Detections, targets: Targets, matched: Matched) -> None:
        labels, self._image = detections.labels.numpy(), detections.image.numpy()
        order = np.lexsort((-detections.scores.numpy(), labels))
        wanted, where = targets.labels.numpy()[matched.counted], targets.image.numpy()[matched.counted]
        self.labels: list[int] = np.unique(wanted).tolist()
        ends = (np.searchsorted(labels[order], self.labels, side) for side in ("left", "right"))
        self._rows = [order[start:stop] for start, stop in zip(*ends, strict=True)]
        self._objects = [where[wanted == label] for label in self.labels]
        self._outcomes, self._images = matched.outcomes, len(targets)

    def scores(self, rule: Rule, weights: np.ndarray | None = None) -> np.ndarray:
        """[classes, R], the mean over the IoU thresholds. It is NaN where a resample has no object of a class.

        Args:
            weights: [images, R], how often each resample holds each image. Unset: one resample, with each once.
        """
        weights = np.ones((self._images, 1)) if weights is None else weights
        scores = np.empty((len(self.labels), weights.shape[1]))
        for place, images in enumerate(self._objects):
            each = [_integral(*curve, rule) for curve in self._curves(place, weights)]
            scores[place] = np.where(weights[images].any(axis=0), np.mean(each, axis=0), np.nan)
        return scores

    def precisions(self, recalls: np.ndarray) -> np.ndarray:
        """[classes, recalls], each class's best precision from each recall on, at the first IoU threshold."""
        once = np.ones((self._images, 1))
        curves = (next(self._curves(place, once)) for place in range(len(self.labels)))
        return np.array(
            [np.append(precision, 0)[np.searchsorted(recall[:, 0], recalls)] for recall, precision in curves]
        )

    def _curves(self, place: int, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each IoU threshold, the recall at each true detection and the best precision from there on: [H, R]."""
        rows, objects = self._rows[place], weights[self._objects[place]].sum(axis=0)
        for outcome in self._outcomes[:, rows]:
            true = outcome == MatchStatus.TRUE
            hits, before = int(true.sum()), true.cumsum()
            false = (outcome == MatchStatus.FALSE) & (before < hits)
            between = csr_array((np.ones(false.sum()), (before[false], self._image[rows[false]])), (hits, self._images))
            found = weights[self._image[rows[true]]].cumsum(axis=0)
            precision = found / np.maximum(found + (between @ weights).cumsum(axis=0), 1)
            yield found / np.maximum(objects, 1), np.maximum.accumulate(precision[::-1])[::-1]


def _integral(recall: np.ndarray, precision: np.ndarray, rule: Rule) -> np.ndarray:
    if rule in _LEVELS:
        recall = np.searchsorted(_LEVELS[rule], recall, "right") / len(_LEVELS[rule])
    return (np.diff(recall, axis=0, prepend=0) * (1 if rule == "recall" else precision)).sum(axis=0)
