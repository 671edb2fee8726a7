"""The augmentation pipeline: one warp straight to the input size, and then any albumentations transforms."""

import random
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import albumentations as A
import numpy as np

from ssd_lightning.data.geometry import MinIoUCrop, Step, View, Zoom, ZoomOut, sample_view
from ssd_lightning.data.mosaic import Mixer
from ssd_lightning.data.resize import resize, warp_image
from ssd_lightning.errors import UserError
from ssd_lightning.settings import checked


class Augment:
    """Describes the augmentation of training images. Steps apply in order, and have names so that overrides find them.

    Args:
        geometry: Geometric steps, which are composed into one warp of the image.
        transforms: Any albumentations transforms, to follow it. Images stay uint8: the backbone normalises them.
        maps: Geometric steps that warp the backbone's feature maps instead of the image.
        mix: Makes each training image from several, such as `Mosaic`. Each has had `geometry` and `transforms`.
    """

    @checked
    def __init__(
        self,
        geometry: Mapping[str, Step] | None = None,
        transforms: Mapping[str, A.BasicTransform | A.BaseCompose] | None = None,
        maps: Mapping[str, Step] | None = None,
        mix: Mixer | None = None,
    ) -> None:
        self.mix = mix
        self.geometry = list((geometry or {}).values())
        self.transforms = list((transforms or {}).values())
        self.maps = list((maps or {}).values())
        _check_order(self.geometry, "geometry")
        _check_order(self.maps, "maps")

    @property
    def needs_pixels(self) -> bool:
        """Whether the backbone sees a different image in each epoch, so that its feature maps cannot be cached."""
        return bool(self.geometry or self.transforms or self.mix)


class AugmentPipeline:
    """Applies an `Augment`'s `geometry` and `transforms`."""

    def __init__(self, augment: Augment) -> None:
        self.warp = _GeometricWarp(augment.geometry)
        bbox_params = A.BboxParams("albumentations", check_each_transform=False)
        self.compose = A.Compose([self.warp, *augment.transforms], bbox_params, is_check_shapes=False)

    def __call__(
        self, image: np.ndarray, boxes: np.ndarray, seed: Sequence[int], size: tuple[int, int]
    ) -> tuple[np.ndarray, ...]:
        """Returns the augmented image of (height, width), the boxes that remain, and their indices in `boxes`.

        Boxes are in pixels.
        """
        self.warp.size = size
        rng = np.random.default_rng(seed)
        # albumentations has generators of its own, which no global seed reaches.
        self.compose.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        height, width = image.shape[:2]
        indexed_boxes = np.column_stack([boxes / (width, height, width, height), np.arange(len(boxes))])
        result = self.compose(image=image, bboxes=indexed_boxes.astype(np.float32))
        image = result["image"]
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
            raise UserError("augment.transforms must leave uint8 arrays: remove Normalize, ToFloat and ToTensor.")
        if image.shape[:2] != size:
            image = resize(image, size)
        kept = result["bboxes"].reshape(-1, 5)
        height, width = size
        return image, kept[:, :4] * (width, height, width, height), kept[:, 4].astype(int)


class _GeometricWarp(A.DualTransform):
    """An albumentations transform that samples the geometric steps on the boxes, and then moves the pixels once."""

    size: tuple[int, int]  # the output's height and width

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__(p=1.0)
        self.steps = steps

    def get_params_dependent_on_data(self, params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        height, width = params["shape"][:2]
        image_size = np.array([width, height], dtype=float)
        boxes = data["bboxes"].reshape(-1, 5) * (*image_size, *image_size, 1)
        return {"view": sample_view(self.steps, image_size, boxes, self.random_generator)}

    def apply(self, img: np.ndarray, view: View, **params: Any) -> np.ndarray:
        height, width = self.size
        return warp_image(img, np.diag([width, height, 1]) @ view.matrix, self.size)

    def apply_to_bboxes(self, bboxes: np.ndarray, view: View, **params: Any) -> np.ndarray:
        return view.boxes.astype(np.float32)


def _check_order(steps: Sequence[Step], key: str) -> None:
    for earlier, later in combinations(steps, 2):
        if isinstance(earlier, MinIoUCrop | Zoom) and isinstance(later, ZoomOut | Zoom):
            raise UserError("zooms out after a crop, which would show unlabelled objects: zoom out first.", key)
