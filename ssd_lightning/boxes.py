"""Box arithmetic. A box is (x1, y1, x2, y2) in continuous coordinates, in the last dimension; the rest broadcast."""

import torch
from torch import Tensor

_TINY = 1e-12


def centres(boxes: Tensor) -> Tensor:
    """Returns the (x, y) of each box's centre."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sizes(boxes: Tensor) -> Tensor:
    """Returns each box's width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def corners(centre: Tensor, size: Tensor) -> Tensor:
    """Returns the boxes that have these centres and sizes."""
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Returns the intersection over union of each pair. `iou(a[:, None], b)` compares every box with every other."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / union


def intersection_over_area(a: Tensor, b: Tensor) -> Tensor:
    """Returns the share of each box of `a` that its box of `b` covers."""
    intersection, _ = _intersection_and_union(a, b)
    return intersection / sizes(a).prod(dim=-1).clamp(min=_TINY)


def generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """Returns the generalized IoU (Rezatofighi et al., 2019) of each pair."""
    intersection, union = _intersection_and_union(a, b)
    hull = (torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])).unbind(-1)
    return intersection / union - 1 + union / (hull[0] * hull[1]).clamp(min=_TINY)


def _intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # One contiguous tensor per coordinate lets the broadcast operations run vectorised.
    ax1, ay1, ax2, ay2 = a.movedim(-1, 0).contiguous()
    bx1, by1, bx2, by2 = b.movedim(-1, 0).contiguous()
    width = torch.minimum(ax2, bx2).sub_(torch.maximum(ax1, bx1)).clamp_(min=0)
    height = torch.minimum(ay2, by2).sub_(torch.maximum(ay1, by1)).clamp_(min=0)
    intersection = width * height
    return intersection, ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1)).sub_(intersection).clamp_(min=_TINY)
