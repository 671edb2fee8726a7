"""Chooses the input size, strides and tiles at which the default recipe's boxes can reach a data set's objects."""

import math
from dataclasses import dataclass

import numpy as np

from ssd_lightning.config import Config
from ssd_lightning.data.records import Records
from ssd_lightning.data.resize import median_aspect, size_with_aspect
from ssd_lightning.data.tiling import Tiling
from ssd_lightning.model import Anchors

# Shares of the objects that are too small for the default boxes.
LARGE_SHARE = 0.4  # a training with more is warned
_ACCEPTED_SHARE = 0.2

_THRESHOLD = 0.5  # the default matcher's
_STRIDES = (14, 28, 56)  # the default grids at the default size; 14 is the default backbone's stride
_SIDES = (280, 336, 392, 448, 504, 560)  # the default first. Beyond these, tiles cost a transformer less
_ELONGATED = 1.6  # the aspect ratio from which images are not squashed to a square
_TILE_MULTIPLE = 32
_SMALLEST_TILE = 128  # enlarging an image further shows no more of it


@dataclass(frozen=True)
class Advice:
    """The settings that suit a data set.

    Attributes:
        settings: Values by dotted key. It is empty where the defaults suit.
        too_small_by_default: The share of the objects that are too small for the default recipe's boxes.
        too_small: That share under `settings`.
    """

    settings: Config
    too_small_by_default: float
    too_small: float


def too_small_share(
    records: Records, anchors: Anchors, tiling: Tiling | None = None, threshold: float = _THRESHOLD
) -> float:
    """Returns the share of the objects that are too small for an IoU above `threshold` with any default box."""
    areas, image_sizes = _object_areas(records)
    input_areas = (image_sizes.clip(max=tiling.sides) if tiling else image_sizes).prod(axis=1)
    return float(np.mean(areas / input_areas <= threshold * _smallest_area(anchors)))


def advise(records: Records) -> Advice:
    """Returns the cheapest settings that leave few of a split's objects too small: a larger input, or else tiles."""
    by_default = too_small_share(records, Anchors())
    for side in _SIDES:
        settings, anchors = _whole_image_settings(records, side)
        if (share := too_small_share(records, anchors)) <= _ACCEPTED_SHARE:
            return Advice(settings, by_default, share)
    # Tiles cost far more, and images that are not much larger than the input have little more to show.
    if share <= LARGE_SHARE and np.median(records.sizes.max(axis=1)) <= 2 * _SIDES[-1]:
        return Advice(settings, by_default, share)

    areas, _ = _object_areas(records)
    largest_tile = math.sqrt(np.quantile(areas, _ACCEPTED_SHARE) / (_THRESHOLD * _smallest_area(Anchors())))
    tile = max(_SMALLEST_TILE, int(largest_tile) // _TILE_MULTIPLE * _TILE_MULTIPLE)
    tiled_share = too_small_share(records, Anchors(), Tiling(tile))
    if share < tiled_share:  # the images are hardly larger than the smallest tile
        return Advice(settings, by_default, share)
    return Advice({"data.size": _SIDES[0], "anchors.strides": [*_STRIDES], "data.tile": tile}, by_default, tiled_share)


def _whole_image_settings(records: Records, side: int) -> tuple[Config, Anchors]:
    """Returns the settings of an input with about the area of a square of this side, and its anchors."""
    aspect = median_aspect(records.sizes)
    elongation = max(aspect, 1 / aspect)
    keep_aspect = elongation >= _ELONGATED
    if side == _SIDES[0] and not keep_aspect:
        return {}, Anchors()
    strides = [*_STRIDES] if side == _SIDES[0] else [*_STRIDES, 2 * _STRIDES[-1]]  # large objects need large boxes
    settings: Config = {"data.size": side, "anchors.strides": strides}
    size = side, side
    if keep_aspect:
        longer_side = round(side * math.sqrt(elongation) / _STRIDES[-1]) * _STRIDES[-1]
        settings |= {"data.size": longer_side, "data.keep_aspect": True}
        size = size_with_aspect(longer_side, records.sizes, _STRIDES[0])
    return settings, Anchors(strides=strides).for_input(size)


def _object_areas(records: Records) -> tuple[np.ndarray, np.ndarray]:
    """Returns the area in pixels [G] of each object that is trained on, and its image's width and height [G, 2]."""
    objects = records.select_objects(~(records.difficult | records.crowd))
    return (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1), objects.sizes[objects.image]


def _smallest_area(anchors: Anchors) -> float:
    """Returns the area of the smallest default box, as a share of the input's."""
    return min(float(anchors.shapes(level).prod(dim=1).min()) for level in range(len(anchors.cells)))
