"""Average precision by the rules of the PASCAL VOC devkit."""

import numpy as np
import torch
from torch import Tensor

from ssd_lightning.boxes import iou
from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.evaluation.precision import Matched, MatchStatus, Ranking, Rule
from ssd_lightning.structures import Detections, Targets

LEAST_IOU = 0.5
RULES: dict[str, Rule] = {"voc07": "11-point", "voc": "area"}


class VOCMetric(DetectionMetric):
    """`voc07_map` (11-point) and `voc_map` (area under the curve), and `voc07_ap/CLASS` and `voc_ap/CLASS`."""

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        ranking, figures = Ranking(detections, targets, match_voc(detections, targets)), {}
        for prefix, rule in RULES.items():
            aps = dict(zip(ranking.labels, ranking.scores(rule)[:, 0].tolist(), strict=True))
            figures[f"{prefix}_map"] = sum(aps.values()) / max(1, len(aps))
            if self.per_class:
                figures |= {f"{prefix}_ap/{self.classes[label]}": ap for label, ap in aps.items()}
        return figures


def match_voc(detections: Detections, targets: Targets) -> Matched:
    """In order of score, a detection takes the object of its class that it overlaps most, with no second choice."""
    best, overlap = best_objects(detections, targets)
    taken = best.where(overlap >= LEAST_IOU, -1).numpy()
    counted = ~(targets.difficult | targets.crowd).numpy()
    order = np.flatnonzero(taken >= 0)
    order = order[np.argsort(-detections.scores.numpy()[order], kind="stable")]
    outcomes = np.full(len(taken), MatchStatus.FALSE, dtype=np.int8)
    outcomes[order[np.unique(taken[order], return_index=True)[1]]] = MatchStatus.TRUE
    outcomes[order[~counted[taken[order]]]] = MatchStatus.IGNORED
    return Matched(outcomes[None], counted)


def best_objects(detections: Detections, targets: Targets, any_class: bool = False) -> tuple[Tensor, Tensor]:
    """[D] each: the object of its image and class that a detection overlaps most, or -1, and their IoU."""
    own, wanted = (each.image + (0 if any_class else each.labels * len(targets)) for each in (targets, detections))
    keys, by_key = own.sort(stable=True)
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
    return best, best_overlap
