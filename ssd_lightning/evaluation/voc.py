"""Matches detections to objects by the rules of the PASCAL VOC devkit."""

import numpy as np
import torch
from torch import Tensor

from ssd_lightning.boxes import intersection_over_area, iou
from ssd_lightning.evaluation.precision import DetectionMatches, MatchStatus
from ssd_lightning.structures import Detections, Targets

IOU_THRESHOLD = 0.5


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


def best_objects(
    detections: Detections, targets: Targets, any_class: bool = False, crowds_cover: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns the object [D] of its image and class that each detection overlaps most, or -1, and their IoU [D].

    Args:
        crowds_cover: As in COCO, a crowd region or difficult object overlaps a detection by the share that it covers.
    """
    object_keys = targets.image
    detection_keys = detections.image
    if not any_class:
        object_keys = object_keys + targets.labels * len(targets)
        detection_keys = detection_keys + detections.labels * len(targets)
    sorted_keys, sorted_objects = object_keys.sort(stable=True)
    rows = torch.from_numpy(np.flatnonzero(np.isin(detection_keys.numpy(), object_keys.numpy())))  # few have an object
    first_candidate, num_candidates = torch.zeros_like(detection_keys), torch.zeros_like(detection_keys)
    first_candidate[rows] = torch.searchsorted(sorted_keys, detection_keys[rows])
    num_candidates[rows] = torch.searchsorted(sorted_keys, detection_keys[rows], right=True) - first_candidate[rows]
    is_crowd = targets.crowd | targets.difficult

    best_object = torch.full_like(first_candidate, -1)
    best_iou = torch.zeros(len(detections), dtype=torch.float64)
    offset = 0
    while len(rows):  # all detections are compared with their first candidate, then with their second, and so on
        candidate = sorted_objects[first_candidate[rows] + offset]
        boxes = detections.boxes[rows].double(), targets.boxes[candidate].double()
        overlap = iou(*boxes)
        if crowds_cover and (crowds := is_crowd[candidate]).any():
            overlap[crowds] = intersection_over_area(boxes[0][crowds], boxes[1][crowds])
        better = overlap > best_iou[rows]
        best_object[rows[better]] = candidate[better]
        best_iou[rows[better]] = overlap[better]
        offset += 1
        rows = rows[num_candidates[rows] > offset]
    return best_object, best_iou
