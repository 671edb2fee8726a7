"""Merges the detections of an image's tiles into detections of the whole image."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ssd_lightning.boxes import iou
from ssd_lightning.data.tiling import Tiles, Tiling
from ssd_lightning.model import NMS
from ssd_lightning.structures import Detections, joined

_EDGE_MARGIN = 0.02  # a box that comes within this share of a tile's side of its edge counts as cut by it
_SAME_OBJECT_IOU = 0.5  # between two tiles' boxes, within the area that both tiles show


def merge_split(detections: Detections, tile_idxs: Tensor, tiles: Tiles, nms: NMS) -> tuple[Detections, np.ndarray]:
    """Returns the detections of whole images in their pixels, and those images' indices in the split.

    Args:
        detections: In the pixels of their tiles.
        tile_idxs: The index in `tiles` of each tile that `detections.image` counts, ascending.
    """
    image_idxs = tiles.images_within(tile_idxs.numpy())
    tile_of_row = tile_idxs[detections.image]
    merged = []
    for own in map(tiles.of_image, image_idxs):
        rows = slice(*tile_of_row.numpy().searchsorted([own.start, own.stop]))
        found = replace(detections[rows], image=tile_of_row[rows] - own.start)
        merged.append(merge_tiles(found, tiles.windows[own], tiles.tiling, nms))
    return joined(merged, [1] * len(merged)), image_idxs


def merge_tiles(detections: Detections, windows: np.ndarray, tiling: Tiling, nms: NMS) -> Detections:
    """Returns one image's detections in its pixels, best first.

    A box that a tile's edge cuts is dropped if the next tile shows all of it, and is otherwise extended as far as
    another tile saw the object go. NMS then removes the duplicates.

    Args:
        detections: In the pixels of their tiles. `image` is each one's row in `windows`.
        windows: What `tiling.windows` gives for the image.
    """
    if len(windows) == 1:
        return detections
    corners = torch.from_numpy(windows).float()
    whole, window = corners[-1], corners[detections.image]
    boxes = detections.boxes + window[:, :2].repeat(1, 2)
    tile_sides = torch.from_numpy(tiling.sides).float().repeat(2)
    margin = _EDGE_MARGIN * tile_sides
    is_cut = ((boxes - window).abs() < margin) & (window != whole)  # [D, 4], for each side of each box

    within_overlap = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2) < tiling.overlap * tile_sides - 3 * margin
    keep = ~(is_cut & within_overlap).any(dim=1)
    keep &= (detections.image < len(windows) - 1) | torch.from_numpy(tiling.is_large(boxes.numpy()))
    found = replace(detections, boxes=boxes, image=torch.zeros_like(detections.image))[keep]
    if not len(found):
        return found
    completed = [_completed_side(found, window[keep], is_cut[keep, side], side, margin[side]) for side in range(4)]
    return _suppressed(replace(found, boxes=torch.stack(completed, dim=1)), whole[2:], nms)


def _completed_side(found: Detections, window: Tensor, is_cut: Tensor, side: int, margin: Tensor) -> Tensor:
    """Returns one coordinate of each box [D], moved outwards where it is cut and another tile's box continues it."""
    outwards = -1 if side < 2 else 1
    reach, window_reach = outwards * found.boxes[:, side], outwards * window[:, side]
    # From the outermost edge inwards, so that a box which continues another has been completed itself.
    for edge in window_reach[is_cut].unique().flip(0):
        cut_rows = (is_cut & (window_reach == edge)).nonzero()[:, 0]
        other_rows = ((window_reach > edge) & (reach > edge - 2 * margin)).nonzero()[:, 0]
        other_rows = other_rows[outwards * found.boxes[other_rows, side - 2] <= edge + margin]
        if len(other_rows):
            best_score, best = _continuation_scores(found, window, cut_rows, other_rows).max(dim=1)
            continued = reach[other_rows[best]].maximum(reach[cut_rows])
            reach[cut_rows] = continued.where(best_score > 0, reach[cut_rows])
    return outwards * reach


def _continuation_scores(found: Detections, window: Tensor, cut_rows: Tensor, other_rows: Tensor) -> Tensor:
    """Returns, for each cut box and each other box, the other's score if both show one object, and otherwise 0."""
    left, top, right, bottom = found.boxes[cut_rows].T[..., None]
    other_left, other_top, other_right, other_bottom = found.boxes[other_rows].T.contiguous()
    touching = (left < other_right) & (other_left < right) & (top < other_bottom) & (other_top < bottom)
    cut, other = (touching & (found.labels[cut_rows, None] == found.labels[other_rows])).nonzero(as_tuple=True)

    def seen_from(rows: Tensor, viewers: Tensor) -> Tensor:
        return found.boxes[rows].clamp(window[viewers, :2].repeat(1, 2), window[viewers, 2:].repeat(1, 2))

    first, second = cut_rows[cut], other_rows[other]
    same_object = iou(seen_from(first, second), seen_from(second, first)) > _SAME_OBJECT_IOU
    return torch.zeros(touching.shape).index_put_((cut, other), found.scores[second] * same_object)


def _suppressed(found: Detections, image_size: Tensor, nms: NMS) -> Detections:
    """Returns what NMS keeps of one image's detections. Each keeps the default box that made it."""
    scores = torch.zeros(len(found), int(found.labels.max()) + 1)
    scores.scatter_(1, found.labels[:, None], found.scores[:, None])
    kept = nms((found.boxes / image_size.repeat(2))[None], scores[None]).scaled(image_size[None])
    rows = torch.zeros_like(kept.labels) if kept.anchor is None else kept.anchor  # a user's own NMS need not say
    return replace(kept, anchor=found[rows].anchor)
