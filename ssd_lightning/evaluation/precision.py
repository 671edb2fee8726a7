"""Average precision from matched detections, for a split or for R bootstrap resamples of its images."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ssd_lightning.evaluation.metric_spec import APRule
from ssd_lightning.structures import Detections, Targets

ERROR_TYPES = ("duplicate", "class", "localisation", "background")
CURVE_POINTS = np.arange(51) / 50  # the recalls of the precision curves, and the thresholds of the F1 curve
# The devkit's levels are the exact tenths, and COCO's are as pycocotools rounds them.
_RECALL_LEVELS = {"11-point": np.arange(11) / 10, "101-point": np.linspace(0, 1, 101)}


class MatchStatus(IntEnum):
    """Whether a detection is a true positive, a false positive, or neither."""

    IGNORED = -1
    FALSE = 0
    TRUE = 1


class DetectionMatches(NamedTuple):
    """The result of matching a split's detections to its objects."""

    status: np.ndarray  # [IoU thresholds, D], each a `MatchStatus`
    counted: np.ndarray  # [G] bool, the objects that count towards recall


class RankedDetections:
    """Sorts each class's detections by score, and computes precision and recall from them.

    Attributes:
        labels: The classes that have objects. Results have a row for each of these, and for no other class.
    """

    def __init__(self, detections: Detections, targets: Targets, matches: DetectionMatches) -> None:
        object_labels = targets.labels.numpy()[matches.counted]
        object_images = targets.image.numpy()[matches.counted]
        self.labels: list[int] = np.unique(object_labels).tolist()
        self._object_images = [object_images[object_labels == label] for label in self.labels]

        labels = detections.labels.numpy()
        order = np.lexsort((-detections.scores.numpy(), labels))
        starts = np.searchsorted(labels[order], self.labels, "left")
        stops = np.searchsorted(labels[order], self.labels, "right")
        self._ranked_rows = [order[start:stop] for start, stop in zip(starts, stops, strict=True)]
        self._detection_images = detections.image.numpy()
        self._status = matches.status
        self._num_images = len(targets)

    def class_scores(self, rule: APRule, weights: np.ndarray | None = None) -> np.ndarray:
        """Returns each class's AP or recall [classes, R], averaged over the IoU thresholds.

        The value is NaN where a resample has no object of a class.

        Args:
            weights: [images, R], how often each resample holds each image. Unset: the split itself, with R = 1.
        """
        if weights is None:
            weights = np.ones((self._num_images, 1))
        scores = np.empty((len(self.labels), weights.shape[1]))
        for index, images in enumerate(self._object_images):
            by_threshold = [_integrate(recall, precision, rule) for recall, precision in self._curves(index, weights)]
            scores[index] = np.where(weights[images].any(axis=0), np.mean(by_threshold, axis=0), np.nan)
        return scores

    def precision_curves(self, recalls: np.ndarray) -> np.ndarray:
        """Returns each class's interpolated precision at these recalls, at the first IoU threshold."""
        weights = np.ones((self._num_images, 1))
        curves = []
        for index in range(len(self.labels)):
            recall, precision = next(self._curves(index, weights))
            curves.append(np.append(precision, 0)[np.searchsorted(recall[:, 0], recalls)])
        return np.array(curves)

    def _curves(self, index: int, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, for each IoU threshold, one class's recall and interpolated precision, each [true positives, R]."""
        rows = self._ranked_rows[index]
        images, statuses = self._detection_images[rows], self._status[:, rows]
        num_objects = weights[self._object_images[index]].sum(axis=0)

        # Most detections are false at every threshold, so they are counted once. The others are the candidates.
        always_false = (statuses == MatchStatus.FALSE).all(axis=0)
        is_candidate = ~always_false & (statuses != MatchStatus.IGNORED).any(axis=0)
        num_candidates = int(is_candidate.sum())
        candidates_so_far = is_candidate.cumsum()
        always_false &= candidates_so_far < num_candidates  # later ones do not affect the curve
        # Row i counts, for each image, those that rank between candidates i - 1 and i.
        false_counts = csr_array(
            (np.ones(always_false.sum()), (candidates_so_far[always_false], images[always_false])),
            (num_candidates, self._num_images),
        )
        always_false_before = (false_counts @ weights).cumsum(axis=0)
        candidate_weights = weights[images[is_candidate]]

        for status in statuses[:, is_candidate]:
            is_true, is_false = status == MatchStatus.TRUE, status == MatchStatus.FALSE
            true_positives = candidate_weights[is_true].cumsum(axis=0)
            false_so_far = np.vstack([np.zeros_like(num_objects), candidate_weights[is_false].cumsum(axis=0)])
            false_positives = always_false_before[is_true] + false_so_far[is_false.cumsum()[is_true]]
            recall = true_positives / np.maximum(num_objects, 1)
            precision = true_positives / np.maximum(true_positives + false_positives, 1)
            yield recall, np.maximum.accumulate(precision[::-1])[::-1]


def _integrate(recall: np.ndarray, precision: np.ndarray, rule: APRule) -> np.ndarray:
    """Returns the area [R] under each resample's curve or, for the rule "recall", its highest recall."""
    if rule in _RECALL_LEVELS:  # count the share of the fixed recall levels that each point reaches
        levels = _RECALL_LEVELS[rule]
        nearest = (recall * (len(levels) - 1) + 0.5).astype(np.intp)
        recall = (nearest + (recall >= levels[nearest])) / len(levels)
    widths = np.diff(recall, axis=0, prepend=0)
    return widths.sum(axis=0) if rule == "recall" else (widths * precision).sum(axis=0)
