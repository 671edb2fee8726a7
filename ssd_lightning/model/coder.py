"""Coders say what box a head's four outputs stand for. Outputs are [..., A, 4], as (x, y, width, height)."""

import math
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from ssd_lightning.boxes import centres, corners, sizes
from ssd_lightning.model.anchors import DefaultBoxes
from ssd_lightning.settings import Positive, component

_LARGEST_LOG_RATIO = math.log(1000 / 16)  # keeps exp() finite early in training


@runtime_checkable
class Coder(Protocol):
    def decode(self, offsets: Tensor, anchors: DefaultBoxes) -> Tensor:
        """The boxes that the outputs stand for."""

    def error(self, offsets: Tensor, boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
        """How far the outputs are from standing for `boxes`: the four numbers that the L1 losses penalise."""


@component
class SSDCoder:
    """The paper's: centre offsets over the default box's size and log size ratios, each over its variance."""

    centre_variance: Positive = 0.1
    size_variance: Positive = 0.2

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
    """The tutorial's: a box moves by at most half a cell, and grows or shrinks by at most half.

    Most boxes are out of its reach and have no encoding, so its error is measured on the decoded corners.
    """

    def decode(self, offsets: Tensor, anchors: DefaultBoxes) -> Tensor:
        half = offsets.tanh() / 2
        centre = centres(anchors.boxes) + half[..., :2] * anchors.cell
        return corners(centre, sizes(anchors.boxes) * (1 + half[..., 2:]))

    def error(self, offsets: Tensor, boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
        return self.decode(offsets, anchors) - boxes
