"""Example images with their labels and a run's detections, for the report and for experiment trackers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssd_lightning.evaluation.caps import detection_cap
from ssd_lightning.evaluation.diagnosis import classify_above
from ssd_lightning.evaluation.stored import ScoredSplit
from ssd_lightning.structures import Detections, Targets

NUM_EXAMPLES = 6
_EXTRA_DETECTIONS = 5  # a `Picture` has this many more detections than objects


@dataclass
class Picture:
    """A validation image, with its objects (at a score of 1) and its best detections, in its pixels."""

    image: Image.Image
    objects: Detections
    detections: Detections


class Example(TypedDict):
    """An image's boxes, each as [x1, y1, x2, y2, caption, kind] in the pixels of its small copy."""

    size: tuple[int, int]
    objects: list[list[Any]]
    detections: list[list[Any]]


def spread_images(targets: Targets, count: int) -> list[int]:
    """Returns the indices of up to `count` images that have objects, evenly spaced over the split."""
    with_objects = targets.learnable().image.unique().tolist()
    return with_objects[:: max(1, len(with_objects) // max(1, count))][:count]


def most_errors(errors_by_image: Sequence[int] | np.ndarray) -> list[int]:
    """Returns the indices of the images that have errors, starting with those that have most."""
    errors = np.asarray(errors_by_image)
    return np.argsort(-errors, kind="stable")[: np.count_nonzero(errors)].tolist()


def examples(split: ScoredSplit, detections: Detections, threshold: float, indices: Sequence[int]) -> list[Example]:
    """Returns the boxes of some images that have a small copy, with the detections that reach a score."""
    in_images = torch.isin(detections.image, torch.tensor(indices, dtype=torch.long))
    kept, kinds = classify_above(threshold, detections[in_images], split.targets, split.scoring)
    found = []
    for index in indices:
        image, scale = _open(split, index)
        objects = split.targets.only(split.targets.image == index)
        names = [split.classes[label] for label in objects.labels]
        object_kinds = np.where(objects.difficult | objects.crowd, "ignored", "object")
        rows = _best_rows(kept, index, detection_cap(2 * len(objects.labels)))
        captions = [f"{split.classes[kept.labels[row]]} {kept.scores[row]:.2f}" for row in rows]
        found.append(
            Example(
                size=image.size,
                objects=_box_rows(objects.boxes * scale, names, object_kinds),
                detections=_box_rows(kept.boxes[rows] * scale, captions, kinds[rows]),
            )
        )
    return found


def pictures(split: ScoredSplit, detections: Detections, count: int) -> list[Picture]:
    """Returns up to `count` images with their objects and best detections."""
    found = []
    for index in split.with_thumbnails(spread_images(split.targets, count)):
        image, scale = _open(split, index)
        objects = split.targets.only(split.targets.image == index)
        truth = Detections(objects.boxes * scale, torch.ones(len(objects.labels)), objects.labels, objects.image)
        best = detections[_best_rows(detections, index, len(truth) + _EXTRA_DETECTIONS)]
        best.boxes = best.boxes * scale
        found.append(Picture(image, truth, best))
    return found


def _open(split: ScoredSplit, index: int) -> tuple[Image.Image, float]:
    """Returns an image's small copy, and its size over the original's."""
    with Image.open(split.thumbnail(index)) as image:
        return image.copy(), image.width / int(split.targets.sizes[index, 0])


def _best_rows(detections: Detections, index: int, count: int) -> np.ndarray:
    rows = np.flatnonzero(detections.image == index)
    return rows[np.argsort(-detections.scores.numpy()[rows], kind="stable")][:count]


def _box_rows(boxes: Tensor, captions: list[str], kinds: Iterable[str]) -> list[list[Any]]:
    corners = boxes.round().int().tolist()
    return [[*box, caption, str(kind)] for box, caption, kind in zip(corners, captions, kinds, strict=True)]
