"""Cutting large images into overlapping tiles, so that small objects keep their pixels at the input size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Annotated

import numpy as np
import xxhash
from pydantic import Field

from ssd_lightning import limits
from ssd_lightning.config import Config
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError
from ssd_lightning.settings import Size, component, pair

Overlap = Annotated[float, Field(ge=0, le=0.5)]
DEFAULT_OVERLAP = 0.2
_LEAST_VISIBLE = 0.3  # a tile that shows a smaller share of an object's area does not label it
_SMALLEST_IN_WHOLE_IMAGE = 0.05  # as a share of the image's side


@component
class Tiling:
    """How images are cut into tiles.

    An image that needs several tiles also gets one more, which is the whole image, for the objects that no tile holds.

    Attributes:
        size: A tile's size in the image's own pixels: one number, or height and width.
        overlap: The least share of a tile's side that its neighbour shows too.
    """

    size: Size
    overlap: Overlap = DEFAULT_OVERLAP

    @property
    def sides(self) -> np.ndarray:
        """A tile's width and height."""
        return np.array(pair(self.size)[::-1])

    def windows(self, width: int, height: int) -> np.ndarray:
        """Returns the corners [T, 4] of an image's tiles in whole pixels, row by row, and then the whole image's."""
        across, down = (self._spans(length, side) for length, side in zip((width, height), self.sides, strict=True))
        if (count := len(across) * len(down)) > limits.TILES:
            raise UserError(
                f"data.tile cuts an image of {width}x{height} into {count:,} tiles, past the limit of "
                f"{limits.TILES:,}: raise it. It is a tile's side in pixels."
            )
        windows = [(left, top, right, bottom) for (top, bottom), (left, right) in product(down, across)]
        return np.array([*windows, (0, 0, width, height)] if count > 1 else windows)

    def is_large(self, boxes: np.ndarray) -> np.ndarray:
        """Returns whether each box [N, 4] is over half a tile wide or high, so that tiles are likely to cut it."""
        return (boxes[:, 2:] - boxes[:, :2] > self.sides / 2).any(axis=1)

    def _spans(self, length: int, side: int) -> list[tuple[int, int]]:
        """Returns the start and end of the fewest tiles that cover a length, evenly spread."""
        if length <= side:
            return [(0, length)]
        count = 1 + math.ceil((length - side) / (side * (1 - self.overlap)))
        return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]


class Tiles:
    """The T tiles of a split's images.

    Attributes:
        images: The records of the whole images.
        source: [T], the index of each tile's image, ascending.
        windows: [T, 4], each tile's corners in its image.
        records: A record for each tile, with its size and its objects in its own pixels. The rest is its image's.
    """

    def __init__(self, images: Records, tiling: Tiling) -> None:
        self.images = images
        self.tiling = tiling
        by_size = {size: tiling.windows(*size) for size in set(map(tuple, images.sizes.tolist()))}
        windows = [by_size[tuple(size)] for size in images.sizes.tolist()]
        self.source = np.repeat(np.arange(len(images)), [len(each) for each in windows])
        self.windows = np.concatenate([np.zeros((0, 4), int), *windows])
        self.records = self._cut_objects()

    def __len__(self) -> int:
        return len(self.source)

    def of_image(self, index: int) -> range:
        """Returns the indices of one image's tiles."""
        return range(*self.source.searchsorted([index, index + 1]))

    def images_within(self, tile_idxs: Sequence[int] | np.ndarray) -> np.ndarray:
        """Returns the images that have all their tiles among these or, if there is none, those that have some."""
        seen = np.bincount(self.source[tile_idxs], minlength=len(self.images))
        complete = seen == np.bincount(self.source)
        return np.flatnonzero(complete if complete.any() else seen)

    def content_hashes(self) -> list[int]:
        """Returns a hash of each tile's pixels, made from its window and the hash of its image's file."""
        tiles = zip(self.windows.astype("<i8"), self.records.content_hashes.tolist(), strict=True)
        return [xxhash.xxh3_64_intdigest(window.tobytes(), image_hash) for window, image_hash in tiles]

    def _cut_objects(self) -> Records:
        images = self.images
        pairs = [np.zeros((2, 0), int)]
        for index in range(len(images)):
            tiles, rows = self.of_image(index), images.object_rows(index)
            labelled = self._labelled(self.windows[tiles], images.boxes[rows])
            pairs.append(np.stack(labelled.nonzero()) + np.array([[tiles.start], [rows.start]]))
        tile, row = np.concatenate(pairs, axis=1)
        windows = self.windows[tile]
        boxes = _clipped(images.boxes[row], windows) - np.tile(windows[:, :2], 2)
        sizes = self.windows[:, 2:] - self.windows[:, :2]
        return replace(images.gathered(self.source, row, tile), sizes=sizes, boxes=boxes)

    def _labelled(self, windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Returns whether each of one image's tiles is labelled with each of its objects, [T, G]."""
        labelled = _areas(_clipped(boxes, windows[:, None])) >= _LEAST_VISIBLE * _areas(boxes)
        if len(windows) > 1:  # what the whole image shrinks to a few pixels is left to the other tiles
            discernible = boxes[:, 2:] - boxes[:, :2] >= _SMALLEST_IN_WHOLE_IMAGE * windows[-1, 2:]
            labelled[-1] = discernible.any(axis=1) | self.tiling.is_large(boxes)
        return labelled


def tiling_of(data: Config) -> Tiling | None:
    """Returns the tiling of a `data` config, which may have been stored without these keys."""
    return Tiling(data["tile"], data.get("tile_overlap", DEFAULT_OVERLAP)) if data.get("tile") else None


def crop(image: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Returns the part of an image [height, width, 3] that lies in a window."""
    left, top, right, bottom = window
    return image[top:bottom, left:right]


def _clipped(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(windows[..., :2], 2), np.tile(windows[..., 2:], 2))


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)
