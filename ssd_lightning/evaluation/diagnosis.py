"""Error analysis: what a detector gets wrong, at IoU 0.5 and at the score threshold with the best F1."""

from collections import Counter
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from ssd_lightning.evaluation.coco import match_coco
from ssd_lightning.evaluation.metric_spec import MetricSpec
from ssd_lightning.evaluation.precision import (
    CURVE_POINTS,
    ERROR_TYPES,
    DetectionMatches,
    MatchStatus,
    RankedDetections,
)
from ssd_lightning.evaluation.voc import IOU_THRESHOLD, best_objects, match_voc
from ssd_lightning.structures import Detections, Targets

_BACKGROUND_IOU = 0.1  # below this IoU a detection has nothing to do with an object


class Diagnosis(TypedDict):
    """The error analysis of a split. Curves have a value for each of the `CURVE_POINTS`."""

    threshold: float  # the score threshold that gives the best F1 over all classes
    f1: float
    f1_curve: list[float]  # against the score threshold
    precision: dict[str, list[float]]  # against recall, for each class
    counts: dict[str, int]  # of "true" detections, each of the `ERROR_TYPES`, and "missed" objects
    errors_by_image: NotRequired[list[int]]  # each image's false detections and missed objects
    # Rows of an object's class, a detection's class and their count. "" stands for no object, or no detection.
    confusion: NotRequired[list[tuple[str, str, int]]]


def diagnose(
    detections: Detections, targets: Targets, classes: Sequence[str], scoring: str
) -> tuple[Diagnosis, Detections, np.ndarray]:
    """Returns the diagnosis, the detections kept at its threshold, and the kind of each: "true" or an error type."""
    matches = _match(detections, targets, scoring)
    [status] = matches.status
    num_objects = int(matches.counted.sum())
    scores = detections.scores.numpy()
    not_ignored = status != MatchStatus.IGNORED
    all_scores = np.sort(scores[not_ignored])
    true_scores = np.sort(scores[status == MatchStatus.TRUE])

    def f1(thresholds: np.ndarray) -> np.ndarray:
        num_kept = len(all_scores) - np.searchsorted(all_scores, thresholds)
        num_true = len(true_scores) - np.searchsorted(true_scores, thresholds)
        return 2 * num_true / np.maximum(num_kept + num_objects, 1)

    threshold = float(true_scores[f1(true_scores).argmax()]) if len(true_scores) else 0.5
    keep = not_ignored & (scores >= threshold)
    kept = detections[keep]
    kinds = _classify(kept, targets, is_true=status[keep] == MatchStatus.TRUE)
    counts = {kind: int((kinds == kind).sum()) for kind in ("true", *ERROR_TYPES)}
    counts["missed"] = num_objects - counts["true"]

    ranked = RankedDetections(detections, targets, matches)
    curves = ranked.precision_curves(CURVE_POINTS).round(3).tolist()
    diagnosis = Diagnosis(
        threshold=threshold,
        f1=f1(np.array(threshold)).item(),
        f1_curve=f1(CURVE_POINTS).round(3).tolist(),
        precision={classes[label]: curve for label, curve in zip(ranked.labels, curves, strict=True)},
        counts=counts,
        errors_by_image=_errors_by_image(kept, kinds, targets, matches.counted),
        confusion=_confusion(kept, kinds, targets, matches.counted, classes),
    )
    return diagnosis, kept, kinds


def classify_above(
    threshold: float, detections: Detections, targets: Targets, scoring: str
) -> tuple[Detections, np.ndarray]:
    """Returns the detections that reach a score and are not ignored, and the kind of each, as `diagnose` does."""
    detections = detections[detections.scores >= threshold]
    [status] = _match(detections, targets, scoring).status
    counted = status != MatchStatus.IGNORED
    return detections[counted], _classify(detections[counted], targets, status[counted] == MatchStatus.TRUE)


def _match(detections: Detections, targets: Targets, scoring: str) -> DetectionMatches:
    if scoring == "voc":
        return match_voc(detections, targets)
    return match_coco(detections, targets, MetricSpec("101-point", iou=IOU_THRESHOLD))


def _errors_by_image(kept: Detections, kinds: np.ndarray, targets: Targets, counted: np.ndarray) -> list[int]:
    objects = np.bincount(targets.image.numpy()[counted], minlength=len(targets))
    true, false = (
        np.bincount(kept.image.numpy()[rows], minlength=len(targets)) for rows in (kinds == "true", kinds != "true")
    )
    return (objects - true + false).tolist()


def _confusion(
    kept: Detections, kinds: np.ndarray, targets: Targets, counted: np.ndarray, classes: Sequence[str]
) -> list[tuple[str, str, int]]:
    """Returns the cells of the confusion matrix that are not 0.

    A detection counts under the class of the object that it found or mistook, and any other under no object.
    An object counts under no detection if it has no true one, even if it was mistaken for another class too.
    """
    names = [*classes, ""]
    predicted = kept.labels.numpy()
    actual = np.where(kinds == "true", predicted, len(classes))
    mistaken, _ = best_objects(kept[kinds == "class"], targets, any_class=True)
    actual[kinds == "class"] = targets.labels[mistaken].numpy()
    cells = Counter(zip(actual.tolist(), predicted.tolist(), strict=True))
    for label, objects in enumerate(np.bincount(targets.labels.numpy()[counted]).tolist()):
        cells[label, len(classes)] = objects - cells[label, label]
    return [(names[row], names[column], count) for (row, column), count in sorted(cells.items()) if count]


def _classify(detections: Detections, targets: Targets, is_true: np.ndarray) -> np.ndarray:
    """Returns each detection's kind: the first of the conditions below that it meets."""
    same_class_iou = best_objects(detections, targets)[1].numpy()
    any_class_iou = best_objects(detections, targets, any_class=True)[1].numpy()
    conditions = {
        "true": is_true,
        "duplicate": same_class_iou >= IOU_THRESHOLD,
        "class": any_class_iou >= IOU_THRESHOLD,
        "localisation": same_class_iou >= _BACKGROUND_IOU,
        "background": same_class_iou < _BACKGROUND_IOU,
    }
    return np.select(list(conditions.values()), list(conditions), "")
