"""What flows between data, model and metrics.

Shapes, here and everywhere: `B` images, `A` default boxes, `C` classes, `G` objects and `D` detections.
The objects of a batch are packed, image after image, and not padded: one crowded image would make every
other image pay for its padding. Where a GPU needs fixed shapes, rows with the label `PADDING` are added at the end.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ssd_lightning.errors import UserError, suggest

PADDING = -1  # the label of a row that is no object, or no detection
_PER_OBJECT_FIELDS = ("boxes", "labels", "image", "difficult", "crowd", "area")


@dataclass
class Targets:
    """The labelled objects of a batch of images."""

    boxes: Tensor  # [G, 4], in the units of `sizes`
    labels: Tensor  # [G], from 0 to C - 1
    image: Tensor  # [G], the object's image in this batch, ascending
    difficult: Tensor  # [G] bool
    crowd: Tensor  # [G] bool
    area: Tensor  # [G], in square pixels of the original image, for COCO's size ranges
    ids: Tensor  # [B], each image's number in its split
    sizes: Tensor  # [B, 2], width and height
    most: int  # no image has more objects; a plain number, so that reading it never waits for the device

    def __len__(self) -> int:
        return len(self.ids)

    def pin_memory(self) -> "Targets":
        """Returns the targets in pinned memory. A DataLoader calls it, so that the copy to a GPU does not block."""
        tensors: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: tensor.pin_memory() for name, tensor in tensors.items()})

    def normalized(self) -> "Targets":
        """Returns the targets with boxes as float32 fractions of their image, as the model sees them."""
        boxes = self.boxes / self.sizes.repeat(1, 2)[self.image]
        return replace(self, boxes=boxes.float(), sizes=torch.ones_like(self.sizes))

    def learnable(self) -> "Targets":
        """Returns the targets without difficult objects and crowd regions."""
        return self.only(~(self.difficult | self.crowd))

    def only(self, rows: Tensor) -> "Targets":
        """Returns the same images with some of their objects."""
        return replace(self, **{name: getattr(self, name)[rows] for name in _PER_OBJECT_FIELDS})

    def padded(self) -> "Targets":
        """Returns the targets with padding rows at the end, so that batches have few different shapes.

        `most` becomes a power of two, and there are rows for every second image to have that many objects.
        """
        crowded_images = -(-len(self) // 2)
        most = 1 << (max(8, self.most, -(-len(self.labels) // crowded_images)) - 1).bit_length()
        fills = {"labels": PADDING, "image": len(self) - 1}
        columns: dict[str, Any] = {}
        for name in _PER_OBJECT_FIELDS:
            column = getattr(self, name)
            padding = [0, 0] * (column.ndim - 1) + [0, most * crowded_images - len(column)]
            columns[name] = torch.constant_pad_nd(column, padding, fills.get(name, 0))
        return replace(self, **columns, most=most)

    def with_ignored_as_padding(self) -> "Targets":
        """Returns the targets with difficult objects and crowd regions as padding rows: `learnable` in fixed shapes."""
        return replace(self, labels=self.labels.masked_fill(self.difficult | self.crowd, PADDING))


@dataclass
class Detections:
    """What a detector found in a batch of images."""

    boxes: Tensor  # [D, 4]
    scores: Tensor  # [D]
    labels: Tensor  # [D]
    image: Tensor  # [D], the detection's image in this batch, ascending
    _: KW_ONLY
    anchor: Tensor | None = None  # [D], the default box that made it, where that is known
    classes: Sequence[str] = ()  # the names of the labels, where they are known

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Tensor | np.ndarray | slice) -> "Detections":
        return self.with_columns(lambda column: column[rows])

    def with_columns(self, change: Callable[[Tensor], Tensor]) -> "Detections":
        """Returns the detections with `change` applied to each of their tensors."""
        columns: dict[str, Any] = {name: change(each) for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **columns)

    @property
    def names(self) -> list[str]:
        """The name of each detection's class."""
        return [self.classes[label] if self.classes else str(label) for label in self.labels.tolist()]

    def filter(self, score: float = 0.0, classes: str | Collection[str] | None = None) -> "Detections":
        """Returns the detections that score at least `score`, and are of one of the `classes`."""
        wanted = [classes] if isinstance(classes, str) else classes
        for name in wanted or ():
            if name not in self.classes:
                raise UserError(f"{name!r} is not a class of this detector: {suggest(name, self.classes)}")
        named = torch.tensor([wanted is None or name in wanted for name in self.names], dtype=torch.bool)
        return self[(self.scores >= score) & named.to(self.scores.device)]

    def without_padding(self) -> "Detections":
        return self[(self.labels != PADDING).nonzero()[:, 0]]

    def scaled(self, sizes: Tensor) -> "Detections":
        """Returns the detections in pixels and not in fractions, given each image's width and height, [B, 2]."""
        return replace(self, boxes=self.boxes * sizes.repeat(1, 2)[self.image])


Packed = TypeVar("Packed", Targets, Detections)
# Some of a backbone's feature maps, by their index among all of them. Each is [B, channels, rows, columns].
FeatureMaps = dict[int, Tensor]


class Batch(NamedTuple):
    """A batch, which has either images or the backbone's feature maps of them from the cache."""

    images: Tensor | None  # [B, 3, height, width], RGB, uint8
    targets: Targets
    maps: FeatureMaps | None = None
    views: Tensor | None = None  # [B, 2, 3], how to warp the feature maps so that they fit the targets


def joined(batches: Sequence[Packed], image_counts: Sequence[int]) -> Packed:
    """Returns the targets or detections of several batches as those of one. `image_counts` has each batch's B."""
    starts = accumulate(image_counts, initial=0)
    batches = [replace(batch, image=batch.image + start) for batch, start in zip(batches, starts, strict=False)]
    names = [name for name, value in vars(batches[0]).items() if isinstance(value, Tensor)]
    columns: dict[str, Any] = {name: torch.cat([getattr(batch, name) for batch in batches]) for name in names}
    if counts := [batch.most for batch in batches if isinstance(batch, Targets)]:
        columns["most"] = max(counts)
    return replace(batches[0], **columns)
