"""The objects that a detector would be trained on, as fractions of their images."""

import numpy as np
import torch

from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError
from ssd_lightning.structures import Targets


def training_objects(records: Records) -> Targets:
    if unsized := np.flatnonzero(records.sizes[:, 0] == 0).tolist():
        raise UserError(f"{records.where(unsized[0])} states no size, and its image is missing: add either.")
    return records.targets(records.classes, torch.float32).learnable().normalized()


def crowding(objects: Targets, size: int) -> list[tuple[np.ndarray, Targets]]:
    """Batches of about `size` objects, each with its rows in `objects`.

    Images with as many objects go together, since a matcher's cost grows with the most crowded one of a batch.
    """
    counts = objects.image.bincount(minlength=len(objects))
    rows = counts[objects.image].argsort(stable=True)
    _, image, per_image = objects.image[rows].unique_consecutive(return_inverse=True, return_counts=True)
    batch_of = (per_image.cumsum(0) - per_image).div(size, rounding_mode="floor")[image]
    lengths, batches = batch_of.unique_consecutive(return_counts=True)[1].tolist(), []
    for part, images in zip(rows.split(lengths), image.split(lengths), strict=True):
        batch, places = objects.only(part), images - images[0]
        ids = batch.image.unique_consecutive()
        batch.image, batch.ids, batch.sizes, batch.most = places, ids, objects.sizes[ids], int(counts[ids].max())
        batches.append((part.numpy(), batch))
    return batches
