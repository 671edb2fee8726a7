"""Times matching and loss on 32 images of 1,000 objects at SSD512's 24,564 default boxes, in CPU seconds.

OMP_NUM_THREADS=1 python experiments/crowds.py
"""

import time

import torch
from common import composed

from ssd_lightning.hardware import keep_freed_memory
from ssd_lightning.model import DefaultBoxes, Predictions
from ssd_lightning.structures import Targets
from ssd_lightning.training import builders

IMAGES, OBJECTS, CLASSES = 32, 1000, 20
SIDES = [(0.005, 0.02), (0.01, 0.06), (0.02, 0.2)]  # the objects' widths and heights, as shares of the image's


def scattered_objects(smallest, largest):
    count = IMAGES * OBJECTS
    size = torch.empty(count, 2).uniform_(smallest, largest)
    start = torch.rand(count, 2) * (1 - size)
    return Targets(
        boxes=torch.cat([start, start + size], dim=1),
        labels=torch.randint(CLASSES, (count,)),
        image=torch.arange(IMAGES).repeat_interleave(OBJECTS),
        difficult=torch.zeros(count, dtype=torch.bool),
        crowd=torch.zeros(count, dtype=torch.bool),
        area=size.prod(dim=1),
        ids=torch.arange(IMAGES),
        sizes=torch.ones(IMAGES, 2),
        most=OBJECTS,
    )


if __name__ == "__main__":
    keep_freed_memory()
    torch.manual_seed(0)
    recipe = builders.build_recipe(composed("experiment=ssd512"))
    anchors = DefaultBoxes(recipe.anchors)
    logits, offsets = (torch.randn(IMAGES, len(anchors), width, requires_grad=True) for width in (CLASSES + 1, 4))
    for sides in SIDES:
        targets = scattered_objects(*sides)
        predictions = Predictions(logits, offsets, anchors, recipe.coder, background=True)
        start = time.process_time()
        terms = recipe.loss(predictions, recipe.matcher(anchors, targets, predictions.detached()))
        (terms.classes + terms.boxes).sum().backward()
        print(f"Sides from {sides[0]:.1%} to {sides[1]:.1%}: {time.process_time() - start:.2f} s")
