"""What the names in a run's metrics mean, so that every table labels its numbers in the same way."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ssd_lightning.evaluation.caps import COCO_CAP

_CLASS_AP_DEFINITIONS = {
    "voc07_ap": "VOC2007's 11-point AP at IoU 0.5",
    "ap": "COCO's AP, averaged over IoU thresholds from 0.5 to 0.95",
}


class ClassAP(NamedTuple):
    name: str
    definition: str


def class_ap(metric: str) -> ClassAP | None:
    """Parses the name of a class's AP by its data set's own rule. Returns None for any other metric."""
    match = re.fullmatch(r".*?/(voc07_ap|voc_ap|ap)/(.*)", metric, re.DOTALL)
    if not match or match[1] not in _CLASS_AP_DEFINITIONS:
        return None
    return ClassAP(match[2], _CLASS_AP_DEFINITIONS[match[1]])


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
