"""Average precision by the rules of the PASCAL VOC devkit."""

import numpy as np
import torch
from torch import Tensor

from ssd_lightning.boxes import iou
from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.evaluation.precision import APRule, DetectionMatches, MatchStatus, RankedDetections
from ssd_lightning.structures import Detections, Targets

IOU_THRESHOLD = 0.5
VOC_AP_RULES: dict[str, APRule] = {"voc07": "11-point", "voc": "area"}  # by the prefix of the metrics' names


class VOCMetric(DetectionMetric):
    """Computes `voc07_map` (11-point) and `voc_map` (the curve's area), with `voc07_ap/CLASS` and `voc_ap/CLASS`."""

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        ranked = RankedDetections(detections, targets, match_voc(detections, targets))
        metrics = {}
        for prefix, rule in VOC_AP_RULES.items():
            aps = dict(zip(ranked.labels, ranked.class_scores(rule)[:, 0].tolist(), strict=True))
            metrics[f"{prefix}_map"] = sum(aps.values()) / max(1, len(aps))
            if self.per_class:
                metrics |= {f"{prefix}_ap/{self.classes[label]}": ap for label, ap in aps.items()}
        return metrics


def match_voc(detections: Detections, targets: Targets) -> DetectionMatches:
    """Matches detections to objects as the devkit does.

    In order of score, each detection claims the object of its class that it overlaps most. If that object is
    already taken, the detection is a false positive: it has no second choice.
    """
    best_object, best_iou = best_objects(detections, targets)
    claimed = best_object.where(best_iou >= IOU_THRESHOLD, -1).numpy()
    counted = ~(targets.difficult | targets.crowd).numpy()
    claimants = np.flatnonzero(claimed >= 0)
    claimants = claimants[np.argsort(-detections.scores.numpy()[claimants], kind="stable")]
    _, first_claims = np.unique(claimed[claimants], return_index=True)
    status = np.full(len(claimed), MatchStatus.FALSE, dtype=np.int8)
    status[claimants[first_claims]] = MatchStatus.TRUE
    status[claimants[~counted[claimed[claimants]]]] = MatchStatus.IGNORED
    return DetectionMatches(status[None], counted)


def best_objects(detections: Detections, targets: Targets, any_class: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the object [D] of its image and class that each detection overlaps most, or -1, and their IoU [D]."""
    object_keys = targets.image
    detection_keys = detections.image
    if not any_class:
        object_keys = object_keys + targets.labels * len(targets)
        detection_keys = detection_keys + detections.labels * len(targets)
    sorted_keys, sorted_objects = object_keys.sort(stable=True)
    first_candidate = torch.searchsorted(sorted_keys, detection_keys)
    num_candidates = torch.searchsorted(sorted_keys, detection_keys, right=True) - first_candidate

    best_object = torch.full_like(first_candidate, -1)
    best_iou = torch.zeros(len(detections), dtype=torch.float64)
    rows = num_candidates.nonzero()[:, 0]
    offset = 0
    while len(rows):  # all detections are compared with their first candidate, then with their second, and so on
        candidate = sorted_objects[first_candidate[rows] + offset]
        overlap = iou(detections.boxes[rows].double(), targets.boxes[candidate].double())
        better = overlap > best_iou[rows]
        best_object[rows[better]] = candidate[better]
        best_iou[rows[better]] = overlap[better]
        offset += 1
        rows = rows[num_candidates[rows] > offset]
    return best_object, best_iou
