"""Geometric augmentation steps. They work on the boxes alone, and compose into one affine warp of the pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Protocol, runtime_checkable

import numpy as np
from pydantic import Field

from ssd_lightning.settings import Count, Fraction, NonNegative, component


@dataclass(frozen=True)
class View:
    """A window on an image, with the boxes as they appear in it. Coordinates are in pixels."""

    matrix: np.ndarray  # [3, 3], from the image's coordinates to the window's
    size: np.ndarray  # width, height
    boxes: np.ndarray  # [G, 4 or more], in the window; further columns are carried along

    def moved(self, linear: np.ndarray, shift: np.ndarray, size: np.ndarray) -> "View":
        """Returns the window of `size` that shows each point p of this one at `linear @ p + shift`."""
        affine = np.eye(3)
        affine[:2, :2] = linear
        affine[:2, 2] = shift
        centre = (self.boxes[:, :2] + self.boxes[:, 2:4]) / 2 @ linear.T + shift
        half = (self.boxes[:, 2:4] - self.boxes[:, :2]) / 2 @ np.abs(linear).T
        boxes = np.concatenate([(centre - half).clip(0, size), (centre + half).clip(0, size), self.boxes[:, 4:]], 1)
        return View(affine @ self.matrix, size, boxes)


@runtime_checkable
class Step(Protocol):
    """Returns a randomly changed view, such as a flipped or cropped one."""

    def __call__(self, view: View, rng: np.random.Generator) -> View: ...


def sample_view(steps: Sequence[Step], size: np.ndarray, boxes: np.ndarray, rng: np.random.Generator) -> View:
    """Applies the steps to an image of (width, height), and returns the view scaled to 1 by 1 without empty boxes."""
    view = View(np.eye(3), size, boxes)
    for step in steps:
        view = step(view, rng)
    view = view.moved(np.diag(1 / view.size), np.zeros(2), np.ones(2))
    return replace(view, boxes=view.boxes[(view.boxes[:, 2:4] - view.boxes[:, :2] > 1e-4).all(axis=1)])


@component
class Flip:
    """Mirrors the image from left to right, with probability `p`."""

    p: Fraction = 0.5

    def __call__(self, view: View, rng: np.random.Generator) -> View:
        if rng.random() >= self.p:
            return view
        return view.moved(np.diag([-1.0, 1.0]), view.size * (1, 0), view.size)


@component
class Rotate:
    """Rotates about the centre by up to `degrees` either way. A box becomes the one around its rotated corners."""

    degrees: NonNegative = 3.0
    p: Fraction = 0.5

    def __call__(self, view: View, rng: np.random.Generator) -> View:
        if rng.random() >= self.p:
            return view
        angle = math.radians(rng.uniform(-self.degrees, self.degrees))
        rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        return view.moved(rotation, (view.size - rotation @ view.size) / 2, view.size)


@component
class ZoomOut:
    """Places the image anywhere on a canvas up to `limit` times as wide and high."""

    limit: Annotated[float, Field(ge=1)] = 4.0
    p: Fraction = 0.5

    def __call__(self, view: View, rng: np.random.Generator) -> View:
        if rng.random() >= self.p:
            return view
        size = view.size * rng.uniform(1, self.limit)
        return view.moved(np.eye(2), (size - view.size) * rng.random(2), size)


@component
class Zoom:
    """Scales the image by up to `limit` either way, and shifts it anywhere that leaves the most of it in view.

    Attributes:
        stretch: The aspect ratio changes by up to this factor.
        shift: How much further the image may move, as a share of each side.
        visible: An object is dropped if less than this share of its area stays in view.
    """

    limit: Annotated[float, Field(ge=1)] = 1.5
    stretch: Annotated[float, Field(ge=1)] = 1.2
    shift: Fraction = 0.0
    visible: Fraction = 0.3
    p: Fraction = 0.8

    def __call__(self, view: View, rng: np.random.Generator) -> View:
        if rng.random() >= self.p:
            return view
        scale = self.limit ** rng.uniform(-1, 1) * self.stretch ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
        shift = ((1 - scale) * rng.random(2) + self.shift * rng.uniform(-1, 1, 2)) * view.size
        transformed = view.moved(np.diag(scale), shift, view.size)
        keep = box_areas(transformed.boxes) >= self.visible * box_areas(view.boxes) * scale.prod()
        return replace(transformed, boxes=transformed.boxes[keep])


@component
class MinIoUCrop:
    """The SSD paper's random crop, which keeps the boxes whose centres lie inside it.

    Attributes:
        ious: The crop must overlap some object by at least one of these, drawn at random. `None` means no crop.
        smallest: The smallest share of each side that a crop keeps. Its aspect ratio stays between 1:2 and 2:1.
        trials: The image stays uncropped if this many random crops all fail.
    """

    ious: Annotated[Sequence[Fraction | None], Field(min_length=1)] = (None, 0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
    smallest: Annotated[float, Field(gt=0, le=1)] = 0.3
    trials: Count = 50

    def __call__(self, view: View, rng: np.random.Generator) -> View:
        min_iou = self.ious[int(rng.integers(len(self.ious)))]
        if min_iou is None or not len(view.boxes):
            return view
        share = rng.uniform(self.smallest, 1, (self.trials, 1, 2))
        size = share * view.size
        start = rng.random(size.shape) * (view.size - size)
        top_left, bottom_right = view.boxes[:, :2], view.boxes[:, 2:4]
        centre = (top_left + bottom_right) / 2
        inside = ((start < centre) & (centre < start + size)).all(axis=2)  # [trials, G]
        intersection = (np.minimum(bottom_right, start + size) - np.maximum(top_left, start)).clip(0).prod(axis=2)
        iou = intersection / (box_areas(view.boxes) + size.prod(axis=2) - intersection)
        ratio_allowed = share.max(axis=2) <= 2 * share.min(axis=2)
        accepted = (inside & (iou >= min_iou) & ratio_allowed).any(axis=1)
        if not accepted.any():
            return view
        first = accepted.argmax()
        return replace(view, boxes=view.boxes[inside[first]]).moved(np.eye(2), -start[first, 0], size[first, 0])


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:4] - boxes[:, :2]).prod(axis=1)
