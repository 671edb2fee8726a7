"""The choices of the `coder` group, which say what box a head's offsets stand for."""

import math
from typing import ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor

from ssd_lightning.boxes import centres, corners, sizes
from ssd_lightning.model.anchors import DefaultBoxes
from ssd_lightning.settings import Positive, component

_LARGEST_LOG_RATIO = math.log(1000 / 16)  # keeps exp() finite early in training


@runtime_checkable
class Coder(Protocol):
    """Converts between a head's offsets, [..., A, width], and boxes, [..., A, 4].

    A coder states in `width` how many offsets it takes for each default box. One without that attribute takes four.
    """

    def decode(self, offsets: Tensor, anchors: DefaultBoxes) -> Tensor:
        """Returns the boxes that the offsets stand for, as corners in fractions of the image."""

    def error(self, offsets: Tensor, boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
        """Returns how far the offsets are from standing for `boxes`: the four numbers that the L1 losses penalise."""


def coder_width(coder: Coder) -> int:
    """Returns how many offsets the head must predict for each default box."""
    return getattr(coder, "width", 4)


@component
class SSDCoder:
    """The paper's coder: the centre's shift relative to the default box and log size ratios, each over a variance."""

    centre_variance: Positive = 0.1
    size_variance: Positive = 0.2
    width: ClassVar[int] = 4

    def encode(self, boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
        size = sizes(anchors.boxes)
        shift = (centres(boxes) - centres(anchors.boxes)) / (size * self.centre_variance)
        return torch.cat([shift, (sizes(boxes) / size).log() / self.size_variance], dim=-1)

    def decode(self, offsets: Tensor, anchors: DefaultBoxes) -> Tensor:
        size = sizes(anchors.boxes)
        centre = centres(anchors.boxes) + offsets[..., :2] * (size * self.centre_variance)
        return corners(centre, size * (offsets[..., 2:] * self.size_variance).clamp(max=_LARGEST_LOG_RATIO).exp())

    def error(self, offsets: Tensor, boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
        return offsets - self.encode(boxes, anchors)


@component
class TanhCoder:
    """The tutorial's coder: a box moves by at most half a cell, and grows or shrinks by at most half.

    Most boxes are out of its reach and have no encoding, so its error is measured on the decoded corners.
    """

    width: ClassVar[int] = 4

    def decode(self, offsets: Tensor, anchors: DefaultBoxes) -> Tensor:
        half = offsets.tanh() / 2
        centre = centres(anchors.boxes) + half[..., :2] * anchors.cell
        return corners(centre, sizes(anchors.boxes) * (1 + half[..., 2:]))

    def error(self, offsets: Tensor, boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
        return self.decode(offsets, anchors) - boxes
