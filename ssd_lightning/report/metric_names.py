"""What the names in a run's metrics mean, so that every table labels its numbers in the same way."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ssd_lightning.errors import UserError, suggest
from ssd_lightning.evaluation.caps import COCO_CAP
from ssd_lightning.evaluation.metric_spec import MetricSpec

_CLASS_AP_DEFINITIONS = {
    "voc07_ap": "VOC2007's 11-point AP at IoU 0.5",
    "ap": "COCO's AP, averaged over IoU thresholds from 0.5 to 0.95",
}
_LABELS = {
    "anchors.grids": "Grids",
    "anchors.strides": "Strides",
    "anchors.k": "Boxes per cell",
    "anchors.zoom": "Box size in cells",
    "matcher.threshold": "Matching IoU",
    "nms.iou": "NMS IoU",
    "nms.score": "NMS score floor",
    "data.size": "Input size",
    "backbone.name": "Backbone",
    "optimizer.lr": "Learning rate",
    "trainer.max_epochs": "Epochs",
    "loss.box": "Box loss",
    "nms": "NMS",
    "ema": "EMA",
    "from": "Variant",
}
ANCHOR_SCORES = ("mean_best_iou", "class_best_iou", "recall")
_CHOICES = (
    "map, map_50, map_75, mar_100 (recall), voc07_map, a size range such as map_small or map_small_third, "
    "or one class, as in ap_50/CLASS"
)


class ClassAP(NamedTuple):
    name: str
    definition: str


def class_ap(metric: str) -> ClassAP | None:
    """Parses the name of a class's AP by its data set's own rule. Returns None for any other metric."""
    match = re.fullmatch(r".*?/(voc07_ap|voc_ap|ap)/(.*)", metric, re.DOTALL)
    if not match or match[1] not in _CLASS_AP_DEFINITIONS:
        return None
    return ClassAP(match[2], _CLASS_AP_DEFINITIONS[match[1]])


def full_monitor(typed: str, own: str, recorded: Iterable[str]) -> str:
    """Returns the typed metric with the split of the study's `own` monitor in front. It must be one that can rank.

    Args:
        recorded: The names of the metrics that the study's runs have.
    """
    if own.endswith(ANCHOR_SCORES):
        names = dict.fromkeys(name for name in recorded if name.endswith(ANCHOR_SCORES))
        if typed not in names:
            raise UserError(f"monitor={typed} cannot rank these default boxes: {suggest(typed, names)}")
        return typed
    split = own.rpartition("/")[0]
    name = typed.removeprefix(f"{split}/")
    if MetricSpec.parse(name):
        return f"{split}/{name}"
    if name.startswith("test/"):
        raise UserError(f"monitor={typed} would choose by test scores: use {split}/{name.removeprefix('test/')}.")
    raise UserError(f"monitor={typed} is not a metric that can rank variants: choose {_CHOICES}.")


def metric_label(metric: str) -> str:
    """Returns a metric's name as a paper would write it, such as AP75 for `val/map_75`."""
    parts = metric.split("/")
    specs = (MetricSpec.parse("/".join(parts[start:])) for start in range(1, len(parts)))
    return next((spec.label for spec in specs if spec), key_label(parts[-1]).replace("iou", "IoU"))


def key_label(key: str) -> str:
    """Returns a config key as a heading."""
    return _LABELS.get(key) or re.sub("[._]+", " ", key).strip().capitalize()


def is_cap(metric: str) -> bool:
    """Returns whether this is the name of the metric that records the cap on detections."""
    return metric.partition("/")[2] == "max_detections"


def detection_cap(metrics: Mapping[str, float]) -> int:
    """Returns the cap on detections under which COCO's metrics were computed."""
    return next((round(value) for name, value in metrics.items() if is_cap(name)), COCO_CAP)


def cap_notes(*all_metrics: Mapping[str, float]) -> list[str]:
    """Returns a sentence for each cap that these runs were scored under, unless it is COCO's own."""
    return [
        f"The images are crowded, so COCO's metrics count up to {cap:,} detections of a class in an image, "
        f"where COCO itself counts {COCO_CAP}."
        for cap in sorted({detection_cap(metrics) for metrics in all_metrics} - {COCO_CAP})
    ]
