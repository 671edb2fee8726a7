"""Augmentations that make one training image from several, such as mosaic."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Protocol, runtime_checkable

import numpy as np
from pydantic import Field

from ssd_lightning.data.geometry import box_areas
from ssd_lightning.settings import Fraction, component


@dataclass(frozen=True)
class Sample:
    """An augmented training image with its objects."""

    image: np.ndarray  # [height, width, 3], uint8
    boxes: np.ndarray  # [G, 4], in pixels
    names: np.ndarray  # [G], each object's class


DrawSample = Callable[[tuple[int, int]], Sample]


@runtime_checkable
class Mixer(Protocol):
    def __call__(self, draw: DrawSample, size: tuple[int, int], rng: np.random.Generator) -> Sample:
        """Returns a sample of this (height, width).

        `draw` returns an augmented sample of the (height, width) that it is given. Its first call gives the image
        whose turn it is in the epoch, and each later call a random training image.
        """


@component
class Mosaic:
    """Puts four images around a random point, with probability `p` (Bochkovskiy et al., 2020).

    Each is shrunk until it just covers its quarter, without a change of shape, and what sticks out is cut off.

    Attributes:
        shift: How far the point may lie from the centre, as a share of each side.
        visible: An object is dropped if less than this share of its area stays in view.
    """

    shift: Annotated[float, Field(ge=0, le=0.4)] = 0.2
    visible: Fraction = 0.3
    p: Fraction = 0.5

    def __call__(self, draw: DrawSample, size: tuple[int, int], rng: np.random.Generator) -> Sample:
        if rng.random() >= self.p:
            return draw(size)
        height, width = size
        x, y = np.rint((0.5 + rng.uniform(-self.shift, self.shift, 2)) * (width, height)).astype(int)
        quarters = list(product([(0, y), (y, height)], [(0, x), (x, width)]))
        image = np.empty((height, width, 3), np.uint8)
        boxes = []
        names = []
        for index in rng.permutation(4):
            (top, bottom), (left, right) = quarters[index]
            scale = max((bottom - top) / height, (right - left) / width)
            sample = draw((round(scale * height), round(scale * width)))
            part = self._random_crop(sample, (bottom - top, right - left), rng)
            image[top:bottom, left:right] = part.image
            boxes.append(part.boxes + np.array([left, top, left, top]))
            names.append(part.names)
        return Sample(image, np.concatenate(boxes), np.concatenate(names))

    def _random_crop(self, sample: Sample, size: tuple[int, int], rng: np.random.Generator) -> Sample:
        height, width = size
        top, left = rng.integers(np.subtract(sample.image.shape[:2], size), endpoint=True)
        boxes = (sample.boxes - (left, top, left, top)).clip(0, (width, height, width, height))
        keep = (box_areas(boxes) > 0) & (box_areas(boxes) >= self.visible * box_areas(sample.boxes))
        return Sample(sample.image[top : top + height, left : left + width], boxes[keep], sample.names[keep])
