"""COCO's twelve metrics, computed by hotcoco."""

from collections.abc import Sequence

import hotcoco
import numpy as np
from torch import Tensor

from ssd_lightning.evaluation.caps import COCO_CAP, detection_cap
from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.evaluation.precision import DetectionMatches, MatchStatus
from ssd_lightning.structures import Detections, Targets

COCO_METRICS = (
    "map",
    "map_50",
    "map_75",
    "map_small",
    "map_medium",
    "map_large",
    "mar_1",
    "mar_10",
    "mar_100",
    "mar_small",
    "mar_medium",
    "mar_large",
)


class COCOMetric(DetectionMetric):
    """Computes the twelve `COCO_METRICS` and `ap/CLASS`. Difficult objects, which COCO lacks, count as crowd regions.

    On a split that is too crowded for COCO's cap of 100 detections, `max_detections` gives the cap that was used and
    `mar_CAP` the recall under it. `mar_1`, `mar_10` and `mar_100` always have the caps in their names.
    """

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        evaluation = _build_cocoeval(detections, targets, self.classes)
        cap = scoring_cap(targets)
        params = evaluation.params
        params.max_dets = sorted({1, 10, COCO_CAP, cap})
        evaluation.params = params
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()  # fills in `stats` without printing
        metrics = dict(zip(COCO_METRICS, map(float, evaluation.stats), strict=True))
        metrics["map"] = max(metrics["map"], 0.0)  # a monitored metric needs a value even where there are no objects
        if cap != COCO_CAP:
            # hotcoco's summary has the recall under the largest cap in the place of `mar_100`.
            metrics |= {f"mar_{cap}": metrics["mar_100"], "max_detections": cap}
            assert evaluation.eval is not None
            recalls = evaluation.eval["recall"][:, :, 0, params.max_dets.index(COCO_CAP)]  # [IoU thresholds, C]
            if (recalls >= 0).any():
                metrics["mar_100"] = float(recalls[recalls >= 0].mean())
        if self.per_class:
            results = evaluation.get_results(per_class=True)
            metrics |= {f"ap/{name}": results.get(f"AP/{name}", -1) for name in self.classes}
        return {name: value for name, value in metrics.items() if value >= 0}  # -1 means undefined


def scoring_cap(targets: Targets) -> int:
    """Returns how many detections of one class in one image are scored. It depends on the labels alone."""
    _, counts = (targets.labels * len(targets) + targets.image).unique(return_counts=True)
    return detection_cap(max(counts.tolist(), default=0))


def match_coco(detections: Detections, targets: Targets, classes: Sequence[str], metric: str) -> DetectionMatches:
    """Matches detections to objects at the IoU thresholds, object sizes and cap of one of the `COCO_METRICS`."""
    evaluation = _build_cocoeval(detections, targets, classes)
    suffix = metric.partition("_")[2]
    params = evaluation.params
    area_ranges = dict(zip(params.area_rng_lbl, params.area_rng, strict=True))
    params.area_rng = [area_ranges.get(suffix, params.area_rng[0])]
    params.max_dets = [int(suffix) if suffix in ("1", "10", "100") else scoring_cap(targets)]
    if suffix in ("50", "75"):
        params.iou_thrs = [int(suffix) / 100]
    evaluation.params = params
    evaluation.evaluate()

    results = [result for result in evaluation.eval_imgs if result]  # one for each image and class; ids count from 1
    rows = np.array([id_ - 1 for result in results for id_ in result["dtIds"]], dtype=int)
    status = np.full((len(params.iou_thrs), len(detections)), MatchStatus.IGNORED, dtype=np.int8)
    for threshold in range(len(status)):
        matched = [flag for result in results for flag in result["dtMatched"][threshold]]
        ignored = [flag for result in results for flag in result["dtIgnore"][threshold]]
        status[threshold, rows] = np.where(ignored, MatchStatus.IGNORED, matched)
    counted = np.zeros(len(targets.labels), dtype=bool)
    for result in results:
        counted[np.array(result["gtIds"], dtype=int) - 1] = np.logical_not(result["gtIgnore"])
    return DetectionMatches(status, counted)


def _build_cocoeval(detections: Detections, targets: Targets, classes: Sequence[str]) -> hotcoco.COCOeval:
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
