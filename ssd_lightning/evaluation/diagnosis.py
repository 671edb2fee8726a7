"""What a detector gets wrong, at IoU 0.5 and at the score threshold that serves it best."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from ssd_lightning.evaluation.coco import match_coco
from ssd_lightning.evaluation.precision import CURVE_POINTS, ERROR_TYPES, MatchStatus, Ranking
from ssd_lightning.evaluation.voc import LEAST_IOU, best_objects, match_voc
from ssd_lightning.structures import Detections, Targets

_NEAR = 0.1  # the IoU below which a detection has nothing to do with an object


class Diagnosis(TypedDict):
    threshold: float  # the lowest score that is kept, for the best F1 over all classes
    f1: float
    f1_curve: list[float]
    precision: dict[str, list[float]]  # by class
    counts: dict[str, int]  # of true detections, each of the `ERROR_TYPES`, and missed objects


def diagnose(
    detections: Detections, targets: Targets, classes: Sequence[str], scoring: str
) -> tuple[Diagnosis, Detections, np.ndarray]:
    """Also gives the detections that count at its threshold, and what each is: "true" or one of the `ERROR_TYPES`."""
    voc = scoring == "voc"
    matched = match_voc(detections, targets) if voc else match_coco(detections, targets, classes, "map_50")
    [outcomes], scores, objects = matched.outcomes, detections.scores.numpy(), int(matched.counted.sum())
    counts = outcomes != MatchStatus.IGNORED
    all_scores, true_scores = np.sort(scores[counts]), np.sort(scores[outcomes == MatchStatus.TRUE])

    def f1(thresholds: np.ndarray) -> np.ndarray:
        kept, true = (len(each) - np.searchsorted(each, thresholds) for each in (all_scores, true_scores))
        return 2 * true / np.maximum(kept + objects, 1)

    threshold = float(true_scores[f1(true_scores).argmax()]) if len(true_scores) else 0.5
    rows = counts & (scores >= threshold)
    kept, true = detections[rows], outcomes[rows] == MatchStatus.TRUE
    own, nearest = (best_objects(kept, targets, any_class)[1].numpy() for any_class in (False, True))
    tests = true, own >= LEAST_IOU, nearest >= LEAST_IOU, own >= _NEAR, own < _NEAR
    kinds = np.select(tests, ("true", *ERROR_TYPES), "")
    ranking = Ranking(detections, targets, matched)
    curves = zip(ranking.labels, ranking.precisions(CURVE_POINTS).round(3).tolist(), strict=True)
    diagnosis = Diagnosis(
        threshold=threshold,
        f1=f1(np.array(threshold)).item(),
        f1_curve=f1(CURVE_POINTS).round(3).tolist(),
        precision={classes[label]: curve for label, curve in curves},
        counts={kind: int((kinds == kind).sum()) for kind in ("true", *ERROR_TYPES)}
        | {"missed": objects - int(true.sum())},
    )
    return diagnosis, kept, kinds
