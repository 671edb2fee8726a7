"""COCO's twelve metrics, computed by hotcoco."""

from collections.abc import Sequence

import hotcoco
import numpy as np
from torch import Tensor

from ssd_lightning.evaluation.caps import COCO_CAP, detection_cap
from ssd_lightning.evaluation.metric_spec import MetricSpec
from ssd_lightning.evaluation.precision import DetectionMatches, MatchStatus
from ssd_lightning.evaluation.sizes import in_size_range
from ssd_lightning.evaluation.voc import IOU_THRESHOLD, best_objects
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
_NUM_THRESHOLDS = 10  # COCO's IoU thresholds, from 0.5 to 0.95
_TIDE_ERRORS = {
    "Miss": "missed",
    "Dupe": "duplicate",
    "Cls": "class",
    "Loc": "localisation",
    "Both": "class and localisation",
    "Bkg": "background",
}


def coco_metrics(detections: Detections, targets: Targets, classes: Sequence[str], per_class: bool) -> dict[str, float]:
    """Returns the `COCO_METRICS` that are defined on a split, and with `per_class` each class's AP."""
    evaluation = _build_cocoeval(detections, targets, classes)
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
    if per_class:
        results = evaluation.get_results(per_class=True)
        metrics |= {f"ap/{name}": results.get(f"AP/{name}", -1) for name in classes}
    return {name: value for name, value in metrics.items() if value >= 0}  # -1 means undefined


def scoring_cap(targets: Targets) -> int:
    """Returns how many detections of one class in one image are scored. It depends on the labels alone."""
    _, counts = np.unique(_image_and_class(targets, targets), return_counts=True)
    return detection_cap(max(counts.tolist(), default=0))


def match_coco(detections: Detections, targets: Targets, spec: MetricSpec) -> DetectionMatches:
    """Matches detections to objects at a metric's IoU thresholds, object sizes and cap.

    Only the few detections that `could_match` go to hotcoco, and each class of each image goes as one image of one
    class. So time and memory follow the number of objects, and not that of images times classes.
    """
    is_crowd = (targets.crowd | targets.difficult).numpy()
    object_in_range = in_size_range(targets, targets, spec.size)
    detection_keys, object_keys = _image_and_class(detections, targets), _image_and_class(targets, targets)
    under_cap = _under_cap(detection_keys, detections.scores.numpy(), spec.cap or scoring_cap(targets))
    unmatched = np.where(
        under_cap & in_size_range(detections, targets, spec.size), MatchStatus.FALSE, MatchStatus.IGNORED
    )
    status = np.tile(unmatched.astype(np.int8), (1 if spec.iou else _NUM_THRESHOLDS, 1))
    matches = DetectionMatches(status, object_in_range & ~is_crowd)
    rows = np.flatnonzero(under_cap & could_match(detections, targets))
    if not len(rows):
        return matches

    keys = np.unique(detection_keys[rows])
    objects = np.flatnonzero(np.isin(object_keys, keys))
    truth = hotcoco.COCO.from_arrays(
        [{"id": key, "width": 0, "height": 0} for key in keys.tolist()],
        [{"id": 0, "name": "any"}],
        object_keys[objects],
        np.zeros(len(objects), dtype=int),
        _xywh(targets.boxes[objects]),
        area=np.where(object_in_range[objects], 0.0, 2.0),  # which puts it inside or outside the range below
        iscrowd=is_crowd[objects],
    )
    columns = detection_keys[rows], _xywh(detections.boxes[rows]), detections.scores.numpy()[rows], np.zeros(len(rows))
    evaluation = hotcoco.COCOeval(truth, truth.load_res(np.column_stack(columns)), "bbox")
    params = evaluation.params
    params.area_rng, params.max_dets = [[0, 1]], [len(rows)]
    if spec.iou:
        params.iou_thrs = [spec.iou]
    evaluation.params = params
    evaluation.evaluate()

    results = [result for result in evaluation.eval_imgs if result]
    rows = rows[[id_ - 1 for result in results for id_ in result["dtIds"]]]  # its ids count from 1
    matched, ignored = (
        np.hstack([np.array(result[name], dtype=np.bool_) for result in results]) for name in ("dtMatched", "dtIgnore")
    )
    status[:, rows] = np.where(matched, np.where(ignored, MatchStatus.IGNORED, MatchStatus.TRUE), status[:, rows])
    return matches


def could_match(detections: Detections, targets: Targets) -> np.ndarray:
    """Returns which detections overlap an object of their class enough to match it, by COCO's rules or VOC's."""
    _, overlaps = best_objects(detections, targets, crowds_cover=True)
    return overlaps.numpy() >= IOU_THRESHOLD - 1e-6  # the margin allows for another library's rounding


def error_costs(detections: Detections, targets: Targets, classes: Sequence[str]) -> dict[str, float]:
    """Returns what AP50 would gain if each kind of error were fixed, by TIDE (Bolya et al., 2020)."""
    evaluation = _build_cocoeval(detections, targets, classes)
    params = evaluation.params
    params.iou_thrs, params.area_rng, params.max_dets = [IOU_THRESHOLD], params.area_rng[:1], [scoring_cap(targets)]
    evaluation.params = params
    evaluation.evaluate()
    gains = evaluation.tide_errors()["delta_ap"]
    return {kind: round(gains[name], 5) for name, kind in _TIDE_ERRORS.items()}


def _image_and_class(items: Detections | Targets, targets: Targets) -> np.ndarray:
    """Returns a key that is equal for the detections or objects of one class in one image."""
    return items.labels.numpy() * len(targets) + items.image.numpy()


def _under_cap(keys: np.ndarray, scores: np.ndarray, cap: int) -> np.ndarray:
    """Returns which detections are among the `cap` best of those with their key."""
    under_cap = np.bincount(keys)[keys] <= cap
    crowded = np.flatnonzero(~under_cap)
    crowded = crowded[np.lexsort((-scores[crowded], keys[crowded]))]
    under_cap[crowded] = np.arange(len(crowded)) - np.searchsorted(keys[crowded], keys[crowded]) < cap
    return under_cap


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
