"""The bootstrap over images: how a metric would vary with another sample of images."""

import math
from collections.abc import Sequence

import numpy as np

from ssd_lightning.evaluation.coco import match_coco
from ssd_lightning.evaluation.precision import RankedDetections
from ssd_lightning.evaluation.voc import VOC_AP_RULES, match_voc
from ssd_lightning.structures import Detections, Targets

NUM_RESAMPLES = 500
_VALUES_PER_CHUNK = 2**23  # objects times resamples, which bounds the memory that crowded images take


def resample_weights(num_images: int) -> np.ndarray:
    """Returns how often each resample draws each image, [images, R]. All runs get the same, so their scores pair up."""
    # RandomState's stream, unlike a Generator's, is the same in every version of NumPy.
    draws = np.random.RandomState(0).randint(num_images, size=(NUM_RESAMPLES, num_images))
    return np.stack([np.bincount(row, minlength=num_images) for row in draws], axis=1).astype(float)


def bootstrap_scores(
    metric: str, detections: Detections, targets: Targets, classes: Sequence[str], weights: np.ndarray
) -> np.ndarray:
    """Returns one of the `summary_metrics` on each resample, [R]. Detections are matched once, for all resamples."""
    if rule := VOC_AP_RULES.get(metric.removesuffix("_map")):
        matches = match_voc(detections, targets)
    else:
        rule = "recall" if metric.startswith("mar") else "101-point"
        matches = match_coco(detections, targets, classes, metric)
    ranked = RankedDetections(detections, targets, matches)
    largest_class = int(targets.labels.bincount(minlength=1).max())
    num_chunks = max(1, math.ceil(largest_class * weights.shape[1] / _VALUES_PER_CHUNK))
    per_class = np.hstack([ranked.class_scores(rule, chunk) for chunk in np.array_split(weights, num_chunks, axis=1)])
    return np.nansum(per_class, axis=0) / np.isfinite(per_class).sum(axis=0).clip(1)
