"""The training objects after one epoch of augmentation."""

from collections.abc import Sequence

import numpy as np

from ssd_lightning.data import Augment, Records
from ssd_lightning.data.dataset import TrainingSet
from ssd_lightning.structures import Targets

_SIDE = 32  # boxes are fractions of the image, so the input's size does not matter


def augmented_objects(records: Records, classes: Sequence[str], augment: Augment, seed: int) -> Targets:
    """Returns the objects of the first epoch's augmented images, with boxes as fractions of the image."""
    dataset = _BlankImageSet(records, classes, (_SIDE, _SIDE), augment, seed)
    return dataset.__getitems__([(0, index) for index in range(len(records))]).targets.normalized()


class _BlankImageSet(TrainingSet):
    """Augments black images of the right sizes, so that no image file is needed."""

    def image(self, index: int) -> np.ndarray:
        width, height = self.records[index].size or (0, 0)
        return np.zeros((height, width, 3), dtype=np.uint8)
