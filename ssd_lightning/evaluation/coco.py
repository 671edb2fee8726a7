"""COCO's twelve figures, computed by hotcoco."""

from collections.abc import Sequence

import hotcoco
import numpy as np
from torch import Tensor

from ssd_lightning.evaluation.caps import COCO_CAP, detection_cap
from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.evaluation.precision import Matched, MatchStatus
from ssd_lightning.structures import Detections, Targets

COCO_METRICS = (
    *("map", "map_50", "map_75", "map_small", "map_medium", "map_large"),
    *("mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"),
)


class COCOMetric(DetectionMetric):
    """The twelve `COCO_METRICS`, and `ap/CLASS`. COCO knows no difficult objects, so they count as crowd regions.

    On a split that is too crowded for COCO's cap of 100 detections, `max_detections` gives the cap that was used and
    `mar_CAP` the recall under it. `mar_1`, `mar_10` and `mar_100` always have the caps in their names.
    """

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        evaluation = _evaluation(detections, targets, self.classes)
        cap = scoring_cap(targets)
        params = evaluation.params
        params.max_dets = sorted({1, 10, COCO_CAP, cap})
        evaluation.params = params
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()  # fills in `stats` without printing
        figures = dict(zip(COCO_METRICS, map(float, evaluation.stats), strict=True))
        figures["map"] = max(figures["map"], 0.0)  # a monitor has a value even where there are no objects
        if cap != COCO_CAP:
            # hotcoco's summary has the recall under the largest cap in the place of `mar_100`.
            figures |= {f"mar_{cap}": figures["mar_100"], "max_detections": cap}
            assert evaluation.eval is not None
            recalls = evaluation.eval["recall"][:, :, 0, params.max_dets.index(COCO_CAP)]  # [IoU thresholds, C]
            if (recalls >= 0).any():
                figures["mar_100"] = float(recalls[recalls >= 0].mean())
        if self.per_class:
            results = evaluation.get_results(per_class=True)
            figures |= {f"ap/{name}": results.get(f"AP/{name}", -1) for name in self.classes}
        return {name: value for name, value in figures.items() if value >= 0}


def scoring_cap(targets: Targets) -> int:
    """Returns how many detections of one class in one image are scored. It depends on the labels alone."""
    _, counts = (targets.labels * len(targets) + targets.image).unique(return_counts=True)
    return detection_cap(max(counts.tolist(), default=0))


def match_coco(detections: Detections, targets: Targets, classes: Sequence[str], figure: str) -> Matched:
    """At the IoU thresholds, object sizes and number of detections of one of the `COCO_METRICS`."""
    evaluation, kind = _evaluation(detections, targets, classes), figure.partition("_")[2]
    params = evaluation.params
    params.area_rng = [dict(zip(params.area_rng_lbl, params.area_rng, strict=True)).get(kind, params.area_rng[0])]
    params.max_dets = [int(kind) if kind in ("1", "10", "100") else scoring_cap(targets)]
    if kind in ("50", "75"):
        params.iou_thrs = [int(kind) / 100]
    evaluation.params = params
    evaluation.evaluate()
    cells = [cell for cell in evaluation.eval_imgs if cell]  # one for each image and class; their ids count from 1
    rows = np.array([number - 1 for cell in cells for number in cell["dtIds"]], dtype=int)
    outcomes = np.full((len(params.iou_thrs), len(detections)), MatchStatus.IGNORED, dtype=np.int8)
    for level, outcome in enumerate(outcomes):
        true, ignored = ([flag for cell in cells for flag in cell[key][level]] for key in ("dtMatched", "dtIgnore"))
        outcome[rows] = np.where(ignored, MatchStatus.IGNORED, true)
    counted = np.zeros(len(targets.labels), dtype=bool)
    for cell in cells:
        counted[np.array(cell["gtIds"], dtype=int) - 1] = np.logical_not(cell["gtIgnore"])
    return Matched(outcomes, counted)


def _evaluation(detections: Detections, targets: Targets, classes: Sequence[str]) -> hotcoco.COCOeval:
    truth = hotcoco.COCO.from_arrays(
        [{"id": i, "width": w, "height": h} for i, (w, h) in enumerate(targets.sizes.tolist())],
        [{"id": label, "name": name} for label, name in enumerate(classes)],
        targets.image.numpy(),
        targets.labels.numpy(),
        _xywh(targets.boxes),
        area=targets.area.double().numpy(),
        iscrowd=(targets.crowd | targets.difficult).numpy(),
    )
    columns = detections.image, _xywh(detections.boxes), detections.scores, detections.labels
    return hotcoco.COCOeval(truth, truth.load_res(np.column_stack([np.asarray(c) for c in columns])), "bbox")


def _xywh(boxes: Tensor) -> np.ndarray:
    corners = boxes.double().numpy()
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)
