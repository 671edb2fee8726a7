"""Finds the default boxes near each object, so that matching a crowd need not compare every pair."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ssd_lightning.model import DefaultBoxes

_PAIRS_IN_A_NEIGHBOURHOOD = 2**19  # fewer would leave out more pairs, but take more operations


def neighbourhoods(anchors: DefaultBoxes, boxes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the rows of objects that lie close together, with the default boxes that they may overlap, ascending.

    The groups are the leaves of a k-d tree over the objects' corners, [G, 4], whichever images they are in.
    """
    anchor_corners = anchors.boxes.T.contiguous()
    stack = [(torch.arange(len(boxes)), torch.arange(len(anchors)))]
    while stack:
        rows, anchor_idxs = stack.pop()
        lowest, highest = boxes[rows].aminmax(dim=0)
        left, top, right, bottom = anchor_corners[:, anchor_idxs]
        anchor_idxs = anchor_idxs[(left < highest[2]) & (top < highest[3]) & (right > lowest[0]) & (bottom > lowest[1])]
        if len(rows) == 1 or len(rows) * len(anchor_idxs) <= _PAIRS_IN_A_NEIGHBOURHOOD:
            yield rows, anchor_idxs
        else:
            order = boxes[rows, (highest - lowest).argmax()].argsort()
            stack += [(half, anchor_idxs) for half in rows[order].chunk(2)]
