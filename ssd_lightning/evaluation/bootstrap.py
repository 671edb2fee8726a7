"""The bootstrap over images: how a metric would vary with another sample of images."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ssd_lightning.evaluation.coco import match_coco
from ssd_lightning.evaluation.metric_spec import MetricSpec
from ssd_lightning.evaluation.precision import RankedDetections
from ssd_lightning.evaluation.voc import match_voc
from ssd_lightning.structures import Detections, Targets

NUM_RESAMPLES = 500
_VALUES_PER_CHUNK = 2**23  # objects times resamples, which bounds the memory that crowded images take


@lru_cache(maxsize=2)
def resample_weights(num_images: int) -> np.ndarray:
    """Returns how often each resample draws each image, [images, R]. All runs get the same, so their scores pair up."""
    # RandomState's stream, unlike a Generator's, is the same in every version of NumPy.
    draws = np.random.RandomState(0).randint(num_images, size=(NUM_RESAMPLES, num_images))
    return np.stack([np.bincount(row, minlength=num_images) for row in draws], axis=1).astype(float)


def bootstrap_scores(
    metric: str, detections: Detections, targets: Targets, classes: Sequence[str], weights: np.ndarray
) -> np.ndarray:
    """Returns a metric on each resample, [R]. Detections are matched once, for all resamples.

    A resample that has none of the metric's objects gives NaN.

    Args:
        metric: A name that `MetricSpec` parses.
    """
    spec = MetricSpec.parse(metric)
    assert spec
    if spec.class_name is not None:
        label = classes.index(spec.class_name)
        detections = detections[detections.labels == label]
    matches = match_voc(detections, targets) if spec.by_voc_rules else match_coco(detections, targets, spec)
    if spec.class_name is not None:
        matches = matches._replace(counted=matches.counted & (targets.labels.numpy() == label))
    ranked = RankedDetections(detections, targets, matches)
    largest_class = int(targets.labels.bincount(minlength=1).max())
    num_chunks = max(1, math.ceil(largest_class * weights.shape[1] / _VALUES_PER_CHUNK))
    chunks = np.array_split(weights, num_chunks, axis=1)
    per_class = np.hstack([ranked.class_scores(spec.rule, chunk) for chunk in chunks])
    num_classes = np.isfinite(per_class).sum(axis=0)
    return np.nansum(per_class, axis=0) / np.where(num_classes, num_classes, np.nan)


def score_with_resamples(
    metric: str, detections: Detections, targets: Targets, classes: Sequence[str]
) -> tuple[float, list[float]]:
    """Returns a metric on the split itself, which is NaN if it has no such objects, and on each resample.

    A resample with no such objects gets the split's score, since it says nothing about the detector.
    """
    weights = np.column_stack([np.ones(len(targets)), resample_weights(len(targets))])
    scores = bootstrap_scores(metric, detections, targets, classes, weights)
    return float(scores[0]), np.nan_to_num(scores[1:], nan=scores[0]).round(6).tolist()
