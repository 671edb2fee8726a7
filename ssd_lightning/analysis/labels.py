"""The objects that a detector would be trained on, as fractions of their images."""

from dataclasses import replace

import numpy as np
import torch

from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError
from ssd_lightning.structures import Targets


def training_objects(records: Records) -> Targets:
    """Returns the objects that are neither difficult nor crowd regions, with boxes as fractions of the image."""
    if unsized := np.flatnonzero(records.sizes[:, 0] == 0).tolist():
        raise UserError(f"{records.describe(unsized[0])} states no size, and its image is missing: add either.")
    return records.targets(records.classes, torch.float32).learnable().normalized()


def batches_by_object_count(objects: Targets, batch_objects: int) -> list[tuple[np.ndarray, Targets]]:
    """Returns batches of about `batch_objects` objects, each with the rows that its objects have in `objects`.

    Images with similar numbers of objects go together, since a matcher's cost grows with a batch's most crowded image.
    """
    counts = objects.image.bincount(minlength=len(objects))
    sorted_rows = counts[objects.image].argsort(stable=True)
    _, image_rank, per_image = objects.image[sorted_rows].unique_consecutive(return_inverse=True, return_counts=True)
    first_rows = per_image.cumsum(0) - per_image
    batch_index = (first_rows // batch_objects)[image_rank]
    lengths = batch_index.unique_consecutive(return_counts=True)[1].tolist()
    batches = []
    for rows, ranks in zip(sorted_rows.split(lengths), image_rank.split(lengths), strict=True):
        batch = objects.only(rows)
        ids = batch.image.unique_consecutive()
        batch = replace(batch, image=ranks - ranks[0], ids=ids, sizes=objects.sizes[ids], most=int(counts[ids].max()))
        batches.append((rows.numpy(), batch))
    return batches
