"""How a figure would vary with another sample of images."""

import math
from collections.abc import Sequence

import numpy as np

from ssd_lightning.evaluation.coco import match_coco
from ssd_lightning.evaluation.precision import Ranking
from ssd_lightning.evaluation.voc import RULES, match_voc
from ssd_lightning.structures import Detections, Targets

RESAMPLES = 500
_CELLS_AT_ONCE = 2**23  # objects times resamples, which bounds the memory that crowded images take


def resamples(images: int) -> np.ndarray:
    """[images, RESAMPLES], how often each draws each image. They are the same for every run, which pairs them."""
    draws = np.random.RandomState(0).randint(images, size=(RESAMPLES, images))  # this generator's stream never changes
    return np.stack([np.bincount(row, minlength=images) for row in draws], axis=1).astype(float)


def rescored(
    figure: str, detections: Detections, targets: Targets, classes: Sequence[str], weights: np.ndarray
) -> np.ndarray:
    """[R], one of the headline figures on each resample. An image's matches are the same in all, so are made once."""
    rule = RULES.get(figure.removesuffix("_map"))
    matched = match_voc(detections, targets) if rule else match_coco(detections, targets, classes, figure)
    rule = rule or ("recall" if figure.startswith("mar") else "101-point")
    ranking = Ranking(detections, targets, matched)
    largest_class = int(targets.labels.bincount(minlength=1).max())
    parts = max(1, math.ceil(largest_class * weights.shape[1] / _CELLS_AT_ONCE))
    scores = np.hstack([ranking.scores(rule, part) for part in np.array_split(weights, parts, axis=1)])
    return np.nansum(scores, axis=0) / np.isfinite(scores).sum(axis=0).clip(1)
