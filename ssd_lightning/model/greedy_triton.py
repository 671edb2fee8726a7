"""The greedy step of NMS for a whole batch, in one CUDA kernel.

torchvision's kernel takes one image, compares every pair of its boxes, and waits for the device to size its result.
This one gives each image a thread block, stops at the last detection that is wanted, and fits in a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024  # candidates that a thread block holds at once


def with_triton(boxes: Tensor, scores: Tensor, iou: float, top: int) -> Tensor:
    """Returns what `greedy` does, on a CUDA device."""
    kept = boxes.new_full((len(boxes), top), -1, dtype=torch.long)
    with torch.cuda.device_of(boxes):
        _suppress[(len(boxes),)](boxes.contiguous(), scores.contiguous(), kept, scores.shape[1], top, iou, _TILE)
    return kept


@triton.jit(do_not_specialize=["candidates", "top"])
def _suppress(
    boxes: tl.tensor,
    scores: tl.tensor,
    kept: tl.tensor,
    candidates: tl.tensor,
    top: tl.tensor,
    iou: tl.tensor,
    tile: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    boxes += image * candidates * 4
    scores += image * candidates
    kept += image * top
    count = 0
    start = 0
    while (start < candidates) & (count < top):
        place = start + tl.arange(0, tile)
        exists = place < candidates
        alive = tl.load(scores + place, exists, 0.0) > 0
        x1 = tl.load(boxes + 4 * place, exists, 0.0)
        y1 = tl.load(boxes + 4 * place + 1, exists, 0.0)
        x2 = tl.load(boxes + 4 * place + 2, exists, 0.0)
        y2 = tl.load(boxes + 4 * place + 3, exists, 0.0)
        for earlier in range(count * tl.max(alive.to(tl.int32))):  # the survivors of the earlier tiles
            alive = alive & ~_overlaps(boxes + 4 * tl.load(kept + earlier), x1, y1, x2, y2, iou)
        best = tl.min(tl.where(alive, place, candidates))
        while (best < candidates) & (count < top):
            tl.store(kept + count, best)
            count += 1
            alive = alive & (place > best) & ~_overlaps(boxes + 4 * best, x1, y1, x2, y2, iou)
            best = tl.min(tl.where(alive, place, candidates))
        tl.debug_barrier()  # the next tile reads what this one stored
        start += tile


@triton.jit
def _overlaps(box: tl.tensor, x1: tl.tensor, y1: tl.tensor, x2: tl.tensor, y2: tl.tensor, iou: tl.tensor) -> tl.tensor:
    """Returns whether each of the boxes overlaps the one that `box` points at by more than `iou`."""
    left, upper, right, lower = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
    width = tl.maximum(tl.minimum(x2, right) - tl.maximum(x1, left), 0.0)
    height = tl.maximum(tl.minimum(y2, lower) - tl.maximum(y1, upper), 0.0)
    shared = width * height
    return shared > iou * ((x2 - x1) * (y2 - y1) + (right - left) * (lower - upper) - shared)
