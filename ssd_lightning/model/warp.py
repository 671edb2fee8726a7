"""Geometric augmentation of a backbone's feature maps."""

import torch
import torch.nn.functional as F
from torch import Tensor


def warp(feature_map: Tensor, views: Tensor) -> Tensor:
    """Returns a feature map, [B, channels, rows, columns], resampled bilinearly with zeros beyond the image.

    Args:
        views: [B, 2, 3], affine transforms from the result's points to the image's, in fractions of their sides.
    """
    images, channels, rows, columns = feature_map.shape
    y, x = ((torch.arange(side, device=feature_map.device) + 0.5) / side for side in (rows, columns))
    source = views[..., 0, None, None] * x + views[..., 1, None, None] * y[:, None] + views[..., 2, None, None]
    column, across = _neighbours(source[:, 0], columns)
    row, down = _neighbours(source[:, 1], rows)
    first = torch.arange(images, device=feature_map.device).view(-1, 1, 1, 1, 1) * (rows * columns)
    cells = first + row[..., None] * columns + column[..., None, :]
    weights = down[..., None] * across[..., None, :]
    # Each cell is a weighted sum of four rows of a table, which keeps the dtype and the channels-last layout.
    table = feature_map.permute(0, 2, 3, 1).reshape(-1, channels)
    mixed = F.embedding_bag(
        cells.view(-1, 4), table, mode="sum", per_sample_weights=weights.view(-1, 4).to(feature_map.dtype)
    )
    return mixed.view(images, rows, columns, channels).permute(0, 3, 1, 2)


def _neighbours(position: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Returns the two cells around each position along one axis, and their weights. Edge cells reach to the edge."""
    inside = (position >= 0) & (position <= 1)
    exact = (position * side - 0.5).clamp(0, side - 1)
    low, share = exact.floor(), exact.frac()
    return torch.stack([low, exact.ceil()], -1).long(), torch.stack([1 - share, share], -1) * inside[..., None]
