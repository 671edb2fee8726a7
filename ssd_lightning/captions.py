"""Finds places for the captions of boxes, where they hide neither an object nor each other."""

import numpy as np

_MOST_HIDDEN = 0.1  # the share of any box that all captions together may cover
_MOST_TRIED = 100  # further boxes get no caption, which keeps a crowded video quick


def place_captions(boxes: np.ndarray, sizes: np.ndarray, image_size: tuple[int, int]) -> dict[int, tuple[int, int]]:
    """Returns the top left corner of each caption that has room, by its box's index. Earlier boxes choose first.

    A caption touches its box, above it if possible, or else below, beside or inside it.

    Args:
        boxes: [N, 4], in pixels.
        sizes: [N, 2], each caption's width and height.
    """
    may_hide = _MOST_HIDDEN * (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    placed: dict[int, np.ndarray] = {}
    for index, ((x1, y1, x2, y2), size) in enumerate(zip(boxes[:_MOST_TRIED], sizes, strict=False)):
        width, height = size
        corners = [(x1, y1 - height), (x1, y2), (x2 - width, y1 - height), (x2 - width, y2)]
        corners += [(x2, y1), (x1 - width, y1), (x1, y1)]
        starts = np.minimum(corners, np.subtract(image_size, size)).clip(0)
        candidates = np.hstack([starts, starts + size])
        hidden = _intersections(candidates, boxes)
        is_free = (hidden <= may_hide).all(axis=1)
        if placed:
            is_free &= ~_intersections(candidates, np.stack(list(placed.values()))).any(axis=1)
        if is_free.any():
            placed[index] = candidates[is_free.argmax()]
            may_hide = may_hide - hidden[is_free.argmax()]
    return {index: (round(caption[0]), round(caption[1])) for index, caption in placed.items()}


def _intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the area that each box of `a` shares with each box of `b`."""
    return (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0).prod(axis=2)
