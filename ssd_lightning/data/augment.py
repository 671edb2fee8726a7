"""The albumentations pipeline: one warp straight to the input size, then any transforms on the small image."""

import random
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import albumentations as A
import numpy as np

from ssd_lightning.data.geometry import MinIoUCrop, Step, View, Zoom, ZoomOut, sample_view
from ssd_lightning.data.resize import resize, warp_image
from ssd_lightning.errors import UserError
from ssd_lightning.settings import checked


class Augment:
    """What happens to a training image. All three arguments apply in order; their names are for overrides.

    Args:
        geometry: Steps that are sampled on the boxes and composed into the warp.
        transforms: Any albumentations transforms, to follow it. Images stay uint8: the backbone normalises them.
        maps: Steps like those of `geometry`, which warp the backbone's maps and not the image.
    """

    @checked
    def __init__(
        self,
        geometry: Mapping[str, Step] | None = None,
        transforms: Mapping[str, A.BasicTransform | A.BaseCompose] | None = None,
        maps: Mapping[str, Step] | None = None,
    ) -> None:
        self.geometry, self.transforms = list((geometry or {}).values()), list((transforms or {}).values())
        self.maps = list((maps or {}).values())
        for key, steps in (("geometry", self.geometry), ("maps", self.maps)):
            for earlier, later in combinations(steps, 2):
                if isinstance(earlier, MinIoUCrop | Zoom) and isinstance(later, ZoomOut | Zoom):
                    raise UserError("zooms out after a crop, which would show unlabelled objects: zoom out first.", key)

    @property
    def needs_pixels(self) -> bool:
        """Whether the backbone sees another image in each epoch, so that its maps cannot be cached."""
        return bool(self.geometry or self.transforms)


class Pipeline:
    """An `Augment` for one input size, (height, width)."""

    def __init__(self, augment: Augment, size: tuple[int, int]) -> None:
        self.size = size
        boxes = A.BboxParams("albumentations", check_each_transform=False)
        self.compose = A.Compose([Warp(size, augment.geometry), *augment.transforms], boxes, is_check_shapes=False)

    def __call__(self, image: np.ndarray, boxes: np.ndarray, seed: Sequence[int]) -> tuple[np.ndarray, ...]:
        """The image, the boxes that remain, and the row that each of them had. Boxes are in pixels."""
        rng = np.random.default_rng(seed)
        # albumentations has generators of its own, which no global seed reaches.
        self.compose.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        rows = np.column_stack([boxes / (image.shape[1::-1] * 2), np.arange(len(boxes))])
        result = self.compose(image=image, bboxes=rows.astype(np.float32))
        image, rows = result["image"], result["bboxes"].reshape(-1, 5)
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8:
            raise UserError("augment.transforms must leave uint8 arrays: remove Normalize, ToFloat and ToTensor.")
        if image.shape[:2] != self.size:
            image = resize(image, self.size)
        return image, rows[:, :4] * (self.size[::-1] * 2), rows[:, 4].astype(int)


class Warp(A.DualTransform):
    """Samples geometric steps on the boxes, and then moves the pixels once."""

    def __init__(self, size: tuple[int, int], steps: Sequence[Step]) -> None:
        super().__init__(p=1.0)
        self.size, self.steps = size, steps

    def get_params_dependent_on_data(self, params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        size = np.array(params["shape"][1::-1], dtype=float)
        boxes = data["bboxes"].reshape(-1, 5) * (*size, *size, 1)
        return {"view": sample_view(self.steps, size, boxes, self.random_generator)}

    def apply(self, img: np.ndarray, view: View, **params: Any) -> np.ndarray:
        return warp_image(img, np.diag([*self.size[::-1], 1]) @ view.matrix, self.size)

    def apply_to_bboxes(self, bboxes: np.ndarray, view: View, **params: Any) -> np.ndarray:
        return view.boxes.astype(np.float32)
