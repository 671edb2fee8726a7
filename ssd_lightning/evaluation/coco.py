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
# These bound the memory that hotcoco takes. A group is the objects of one class in one image.
_CLASSES_AT_ONCE = 100
_GROUPS_AT_ONCE = 4000
_MOST_IN_TIDE = 200_000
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
    cap = scoring_cap(targets)
    names = [*COCO_METRICS, *([f"mar_{cap}"] if cap != COCO_CAP else [])]
    parts = []
    for first in range(0, len(classes), _CLASSES_AT_ONCE):
        labels = range(first, min(first + _CLASSES_AT_ONCE, len(classes)))
        own_detections = detections[(detections.labels >= labels.start) & (detections.labels < labels.stop)]
        own_targets = targets.only((targets.labels >= labels.start) & (targets.labels < labels.stop))
        parts.append(_scores_by_class(_build_cocoeval(own_detections, own_targets, labels), names, cap))
    by_class = dict(zip(names, np.hstack(parts), strict=True))

    metrics = {"map": 0.0}  # a monitored metric needs a value even where there are no objects
    metrics |= {name: float(each[each >= 0].mean()) for name, each in by_class.items() if (each >= 0).any()}
    if cap != COCO_CAP:
        metrics["max_detections"] = cap
    if per_class:
        metrics |= {f"ap/{name}": ap for name, ap in zip(classes, by_class["map"].tolist(), strict=True) if ap >= 0}
    return metrics


def _scores_by_class(evaluation: hotcoco.COCOeval, metrics: Sequence[str], cap: int) -> np.ndarray:
    """Returns the scores [metrics, classes]. A class that has no such objects gets -1."""
    params = evaluation.params
    params.max_dets = caps = sorted({1, 10, COCO_CAP, cap})
    evaluation.params = params
    evaluation.evaluate()
    evaluation.accumulate()
    results = evaluation.eval
    assert results is not None
    # Both are [IoU thresholds, classes, size ranges, caps].
    recalls, precisions = results["recall"], results["precision"].mean(axis=1)
    scores = []
    for spec in filter(None, map(MetricSpec.parse, metrics)):
        values = recalls if spec.rule == "recall" else precisions
        values = values[np.isclose(params.iou_thrs, spec.iou)] if spec.iou else values
        scores.append(values[:, :, params.area_rng_lbl.index(spec.size or "all"), caps.index(spec.cap or cap)].mean(0))
    return np.array(scores)


def scoring_cap(targets: Targets) -> int:
    """Returns how many detections of one class in one image are scored. It depends on the labels alone."""
    _, counts = np.unique(_image_and_class(targets, targets), return_counts=True)
    return detection_cap(max(counts.tolist(), default=0))


def match_coco(detections: Detections, targets: Targets, spec: MetricSpec) -> DetectionMatches:
    """Matches detections to objects at a metric's IoU thresholds, object sizes and cap.

    Only the few detections that `could_match` go to hotcoco, so time and memory follow the number of objects.
    """
    keys = _image_and_class(detections, targets)
    under_cap = _under_cap(keys, detections.scores.numpy(), spec.cap or scoring_cap(targets))
    false_unless_matched = under_cap & in_size_range(detections, targets, spec.size)
    unmatched = np.where(false_unless_matched, MatchStatus.FALSE, MatchStatus.IGNORED).astype(np.int8)
    status = np.tile(unmatched, (1 if spec.iou else _NUM_THRESHOLDS, 1))
    object_in_range = in_size_range(targets, targets, spec.size)

    candidates = np.flatnonzero(under_cap & could_match(detections, targets))
    parts = np.unique(keys[candidates], return_inverse=True)[1] // _GROUPS_AT_ONCE
    for part in np.unique(parts):
        rows = candidates[parts == part]
        matched, ignored = _match_in_hotcoco(detections[rows], targets, object_in_range, spec.iou)
        status[:, rows] = np.where(matched, np.where(ignored, MatchStatus.IGNORED, MatchStatus.TRUE), status[:, rows])
    return DetectionMatches(status, object_in_range & ~(targets.crowd | targets.difficult).numpy())


def _match_in_hotcoco(
    detections: Detections, targets: Targets, object_in_range: np.ndarray, iou: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns which detections match an object, and whether that object is ignored, each [IoU thresholds, D].

    Each class of each image goes in as one image of one class, so hotcoco has no empty pairs of them to go through.
    """
    keys, object_keys = _image_and_class(detections, targets), _image_and_class(targets, targets)
    objects = np.flatnonzero(np.isin(object_keys, keys))
    truth = hotcoco.COCO.from_arrays(
        [{"id": key, "width": 0, "height": 0} for key in np.unique(keys).tolist()],
        [{"id": 0, "name": "any"}],
        object_keys[objects],
        np.zeros(len(objects), dtype=int),
        _xywh(targets.boxes[objects]),
        area=np.where(object_in_range[objects], 0.0, 2.0),  # which puts it inside or outside the range below
        iscrowd=(targets.crowd | targets.difficult).numpy()[objects],
    )
    columns = keys, _xywh(detections.boxes), detections.scores.numpy(), np.zeros(len(keys))
    evaluation = hotcoco.COCOeval(truth, truth.load_res(np.column_stack(columns)), "bbox")
    params = evaluation.params
    params.area_rng, params.max_dets = [[0, 1]], [len(keys)]
    if iou:
        params.iou_thrs = [iou]
    evaluation.params = params
    evaluation.evaluate()

    results = [result for result in evaluation.eval_imgs if result]
    order = np.argsort([id_ for result in results for id_ in result["dtIds"]])
    matched, ignored = (
        np.hstack([np.array(result[name], dtype=np.bool_) for result in results])[:, order]
        for name in ("dtMatched", "dtIgnore")
    )
    return matched, ignored


def could_match(detections: Detections, targets: Targets) -> np.ndarray:
    """Returns which detections overlap an object of their class enough to match it, by COCO's rules or VOC's."""
    _, overlaps = best_objects(detections, targets, crowds_cover=True)
    return overlaps.numpy() >= IOU_THRESHOLD - 1e-6  # the margin allows for another library's rounding


def error_costs(detections: Detections, targets: Targets, classes: Sequence[str]) -> dict[str, float]:
    """Returns what AP50 would gain if each kind of error were fixed, by TIDE (Bolya et al., 2020).

    As there, only each image's 100 best detections count, or more on a crowded split. Of those, a large split keeps
    the `_MOST_IN_TIDE` best.
    """
    cap = detection_cap(targets.most)
    detections = detections[_under_cap(detections.image.numpy(), detections.scores.numpy(), cap)]
    if len(detections) > _MOST_IN_TIDE:
        detections = detections[detections.scores.topk(_MOST_IN_TIDE).indices]
    evaluation = _build_cocoeval(detections, targets, range(len(classes)))
    params = evaluation.params
    params.iou_thrs, params.area_rng, params.max_dets = [IOU_THRESHOLD], params.area_rng[:1], [cap]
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


def _build_cocoeval(detections: Detections, targets: Targets, labels: range) -> hotcoco.COCOeval:
    truth = hotcoco.COCO.from_arrays(
        [{"id": i, "width": w, "height": h} for i, (w, h) in enumerate(targets.sizes.tolist())],
        [{"id": label, "name": str(label)} for label in labels],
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
