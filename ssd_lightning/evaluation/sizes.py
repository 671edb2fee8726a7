"""The ranges of object size that a metric can be limited to."""

import numpy as np

from ssd_lightning.evaluation.metric_spec import COCO_AREAS, THIRDS
from ssd_lightning.structures import Detections, Targets


def in_size_range(items: Detections | Targets, targets: Targets, size: str | None) -> np.ndarray:
    """Returns which of a split's detections or objects are in one of the `SIZE_RANGES`. None stands for all sizes."""
    if size is None:
        return np.ones(len(items.labels), dtype=bool)
    if size in COCO_AREAS:
        low, high = COCO_AREAS[size]
        areas = items.area.numpy() if isinstance(items, Targets) else _box_areas(items)
        return (areas >= low) & (areas <= high)
    shares = _shares_of_image(targets.learnable(), targets)
    limits = np.quantile(shares, [1 / 3, 2 / 3]) if len(shares) else np.zeros(0)
    return np.searchsorted(limits, _shares_of_image(items, targets)) == THIRDS.index(size)


def _shares_of_image(items: Detections | Targets, targets: Targets) -> np.ndarray:
    return _box_areas(items) / targets.sizes.numpy().prod(axis=1).clip(1)[items.image.numpy()]


def _box_areas(items: Detections | Targets) -> np.ndarray:
    x1, y1, x2, y2 = items.boxes.double().numpy().T
    return (x2 - x1) * (y2 - y1)
