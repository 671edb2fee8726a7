"""The training objects after augmentation."""

from collections.abc import Sequence

import numpy as np

from ssd_lightning.data import Augment, Records
from ssd_lightning.data.dataset import TrainingSet
from ssd_lightning.structures import Targets

_SIDE = 32  # boxes are fractions of the image, so the input's size does not matter


def augmented_objects(records: Records, classes: Sequence[str], augment: Augment, seed: int, images: int) -> Targets:
    """Returns the objects of so many augmented images, with boxes as fractions of the image.

    The images are drawn in a random order, epoch after epoch.
    """
    dataset = _BlankImageSet(records, classes, (_SIDE, _SIDE), augment, seed)
    order = np.random.default_rng(seed).permutation(len(records)).tolist()
    samples = [(drawn // len(order), order[drawn % len(order)]) for drawn in range(images)]
    return dataset.__getitems__(samples).targets.normalized()


class _BlankImageSet(TrainingSet):
    """Augments black images of the right sizes, so that no image file is needed."""

    def image(self, index: int) -> np.ndarray:
        width, height = self.records[index].size or (0, 0)
        return np.zeros((height, width, 3), dtype=np.uint8)
