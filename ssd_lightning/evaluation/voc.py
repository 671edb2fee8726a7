"""Average precision by the rules of the PASCAL VOC devkit."""

import numpy as np
import torch

from ssd_lightning.boxes import iou
from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.structures import Detections, Targets

_LEAST_IOU = 0.5


class VOCMetric(DetectionMetric):
    """`voc07_map` (11-point) and `voc_map` (area under the curve), and `voc07_ap/CLASS` and `voc_ap/CLASS`."""

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        labels, scores = detections.labels.numpy(), detections.scores.numpy()
        order = np.lexsort((-scores, labels))
        taken = _best_objects(detections, targets, len(self.classes))[order]
        ignored = (targets.difficult | targets.crowd).numpy()
        counted = ~np.append(ignored, False)[taken]
        labels, taken = labels[order][counted], taken[counted]
        hit = np.zeros(len(taken), dtype=bool)
        hit[np.unique(taken, return_index=True)[1]] = True  # only the first to take an object
        hit &= taken >= 0

        objects = np.bincount(targets.labels.numpy()[~ignored], minlength=len(self.classes))
        hits = np.split(hit, np.searchsorted(labels, np.arange(1, len(self.classes))))
        aps = {self.classes[label]: _average_precisions(hits[label], objects[label]) for label in objects.nonzero()[0]}
        figures = {}
        for column, prefix in enumerate(("voc07", "voc")):
            figures[f"{prefix}_map"] = sum(ap[column] for ap in aps.values()) / max(1, len(aps))
            if self.per_class:
                figures |= {f"{prefix}_ap/{name}": ap[column] for name, ap in aps.items()}
        return figures


def _best_objects(detections: Detections, targets: Targets, classes: int) -> np.ndarray:
    """[D], the object of its image and class that each detection overlaps most, or -1 if that is too little."""
    keys, by_key = (targets.image * classes + targets.labels).sort(stable=True)
    wanted = detections.image * classes + detections.labels
    start = torch.searchsorted(keys, wanted)
    count = torch.searchsorted(keys, wanted, right=True) - start
    best, best_overlap = torch.full_like(start, -1), torch.zeros(len(start), dtype=torch.float64)
    rows, turn = count.nonzero()[:, 0], 0
    while len(rows):  # every detection meets its first object, then its second, and so on
        candidate = by_key[start[rows] + turn]
        overlap = iou(detections.boxes[rows].double(), targets.boxes[candidate].double())
        better = overlap > best_overlap[rows]
        best[rows[better]], best_overlap[rows[better]] = candidate[better], overlap[better]
        turn += 1
        rows = rows[count[rows] > turn]
    return best.where(best_overlap >= _LEAST_IOU, -1).numpy()


def _average_precisions(hit: np.ndarray, objects: int) -> tuple[float, float]:
    """11-point and area, from whether each of a class's detections is true, best first."""
    hits = hit.cumsum()
    envelope = np.maximum.accumulate((hits / np.arange(1, len(hit) + 1))[::-1])[::-1]
    # In whole numbers, so that a recall of exactly a tenth reaches that level.
    reached = np.searchsorted(10 * hits, np.arange(11) * objects)
    return float(np.append(envelope, 0)[reached].mean()), float(envelope[hit].sum() / objects)
