"""The top-k step of NMS, by the quickest kernel for each device."""

import numpy as np
import torch
from torch import Tensor


def select_candidates(scores: Tensor, floor: float, most: int) -> tuple[Tensor, Tensor]:
    """Returns each row's `most` best scores above `floor`, in descending order, and their columns.

    Both are [B, N], and a row with fewer than N is padded with scores of 0. Equal scores are common in bfloat16, and
    the earlier column goes first.
    """
    return _with_numpy(scores, floor, most) if scores.is_cpu else with_topk(scores, floor, most)


def with_topk(scores: Tensor, floor: float, most: int) -> tuple[Tensor, Tensor]:
    """Selects with shapes that do not depend on the scores, so it never waits for the device."""
    scores = scores.nan_to_num(0)
    columns = scores.topk(min(most, scores.shape[1]), dim=1, sorted=False).indices.sort(dim=1).values
    best, order = scores.gather(1, columns).sort(dim=1, descending=True, stable=True)
    return best.where(best > floor, 0), columns.gather(1, order)


def _with_numpy(scores: Tensor, floor: float, most: int) -> tuple[Tensor, Tensor]:
    """Sorts only the few scores that are above the floor."""
    best = np.zeros((len(scores), min(most, scores.shape[1])), np.float32)
    best_columns = np.zeros(best.shape, np.int64)
    longest = 0
    for image, row in enumerate(scores.detach().numpy()):
        columns = np.flatnonzero(row > floor)
        # Positive floats order as their bits do, so one sort of integers ranks by score and then by column.
        keys = columns - (row[columns].view(np.int32).astype(np.int64) << 32)
        if len(keys) > most:
            keys = np.partition(keys, most)[:most]
        columns = np.sort(keys) & 0xFFFFFFFF
        best[image, : len(columns)] = row[columns]
        best_columns[image, : len(columns)] = columns
        longest = max(longest, len(columns))
    return torch.from_numpy(best[:, :longest].copy()), torch.from_numpy(best_columns[:, :longest].copy())
