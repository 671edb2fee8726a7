"""Made-up splits, and detectors of any skill on them."""

import numpy as np
import torch

from ssd_lightning.structures import Detections
from tests.helpers import random_targets

CLASSES = ["a", "b", "c"]


def split(images, seed):
    """Objects in images of 200 pixels, and how hard each is for every detector."""
    rng = np.random.default_rng(seed)
    objects = random_targets(rng.poisson(2, images), seed=seed)
    objects.boxes, objects.area, objects.sizes = objects.boxes * 200, objects.area * 200**2, objects.sizes * 200
    objects.difficult = torch.from_numpy(rng.random(len(objects.labels)) < 0.1)
    return objects, rng.normal(size=images)[objects.image] + rng.normal(size=len(objects.labels))


def detect(objects, hardness, skill, rng):
    """Two tries at each object, and as many stray boxes."""
    count = len(hardness)
    ease = np.tile(skill - hardness, 3) + rng.normal(size=3 * count) - np.repeat([0, 2, 2], count)
    ease[2 * count :] = rng.normal(size=count) - 1
    boxes = objects.boxes.repeat(3, 1).numpy()
    boxes = (
        boxes
        + np.tile(boxes[:, 2:] - boxes[:, :2], 2) * rng.uniform(-0.4, 0.4, boxes.shape) / (1 + np.exp(ease))[:, None]
    )
    boxes[2 * count :] = rng.permutation(boxes[2 * count :])
    scores = 1 / (1 + np.exp(-ease))
    found = Detections(torch.tensor(boxes), torch.tensor(scores), objects.labels.repeat(3), objects.image.repeat(3))
    return found[found.image.argsort(stable=True)]
