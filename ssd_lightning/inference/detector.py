"""Load a detector, and call it on images."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import torch

from ssd_lightning.config import build
from ssd_lightning.data.images import ImageInput, as_pixels
from ssd_lightning.data.resize import resize
from ssd_lightning.data.tiling import Tiling, crop, tiling_of
from ssd_lightning.errors import UserError
from ssd_lightning.gpus import check_gpus
from ssd_lightning.hardware import best_accelerator, best_precision
from ssd_lightning.inference.exported import Exported, open_detector
from ssd_lightning.inference.merging import merge_tiles
from ssd_lightning.inference.nms_caps import nms_config
from ssd_lightning.inference.prefetch import prefetch
from ssd_lightning.inference.runtimes import quickest_runtime
from ssd_lightning.model import NMS
from ssd_lightning.pretrained import SHIPPED, locate
from ssd_lightning.settings import pair
from ssd_lightning.structures import Detections, joined

Item = TypeVar("Item", bound=tuple[Any, ...])


class Detector:
    """Finds objects in images.

    Args:
        checkpoint: A run's folder, a `.ckpt` or `.onnx` file, torchvision's weights, or a pretrained detector's name.
        device: The device to run on. By default it is a GPU if there is one.
        trust: Whether the checkpoint may build classes from outside this package.
        bfloat16: Whether to compute in bfloat16 where the hardware can. Boxes and NMS are float32 either way.
        nms: A choice of the `nms` group, such as "soft", or a YAML file, in place of the checkpoint's NMS.
        nms_options: Options of that NMS, such as `iou` and `top`. The default `score` is the one that suits viewing.

    Attributes:
        categories: The user's id for each class name, in the order of the labels.
        tiling: How it cuts each image into tiles, if it was trained on tiles.
    """

    def __init__(
        self,
        checkpoint: str | Path = SHIPPED,
        device: str | None = None,
        trust: bool = False,
        bfloat16: bool = True,
        nms: str | Path | None = None,
        **nms_options: Any,
    ) -> None:
        opened = open_detector(locate(checkpoint), trust)
        self.categories = opened.categories
        self.size = pair(opened.config["data"]["size"])
        self.tiling = tiling_of(opened.config["data"])
        self.nms: NMS = build(nms_config(opened, nms) | {"score": opened.score} | nms_options, "nms")
        self.device = _device(device or ("cpu" if isinstance(opened, Exported) else best_accelerator()))
        if isinstance(opened, Exported) and self.device.type != "cpu":
            raise UserError(f"An ONNX file runs on the CPU here: for device={device}, name its checkpoint.")
        use_bfloat16 = bfloat16 and best_precision(self.device.type) == "bf16-mixed"
        self.runtime = quickest_runtime(opened, self.nms, self.device, use_bfloat16)
        self.batch_size = 8 if self.device.type == "cpu" else 16

    @overload
    def __call__(self, images: ImageInput) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Detections]: ...
    def __call__(self, images: Any) -> Detections | list[Detections]:
        """Returns one image's detections in its pixels, best first, or a list of them for a list or a batch.

        An image is a path, a PIL image, an RGB array [height, width, 3] or a tensor [3, height, width].
        """
        if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
            return list(self.stream(images))
        return self._detect_batch([as_pixels(images)])[0]

    def stream(self, images: Iterable[ImageInput]) -> Iterator[Detections]:
        """Yields the detections of any number of images, in constant memory."""
        pixels = map(as_pixels, images)
        while batch := list(islice(pixels, self.batch_size)):
            yield from self._detect_batch(batch)

    def video(self, source: str | Path | int, live: bool = False) -> Iterator[tuple[np.ndarray, Detections]]:
        """Yields each frame of a video file, or of the camera with this number, together with its detections.

        A frame is an RGB array [height, width, 3]. A camera is always `live`.

        Args:
            live: Play the file at its own speed, and drop the frames that are late when the next is asked for.
        """
        from ssd_lightning.inference.frames import VideoDetections

        with VideoDetections(self, source, live) as frames:
            for frame, found in frames:
                yield frame.pixels, found
        if frames.source.problem:
            raise UserError(f"{frames.source.problem}.")

    def pipelined(self, items: Iterator[Item]) -> Generator[tuple[Item, Detections], None, None]:
        """Yields each tuple, whose first element is an image, with its detections. Threads read and detect ahead."""
        with closing(prefetch(items)) as read:
            kept, shown = tee(read)
            with closing(prefetch(zip(kept, self.stream(item[0] for item in shown), strict=True))) as detected:
                yield from detected

    def _detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        if self.tiling:
            per_image = [self._detect_in_tiles(image, self.tiling) for image in images]
        else:
            found = self._run(images)
            per_image = [found[found.image == index] for index in range(len(images))]
        return [replace(each, image=torch.zeros_like(each.image), classes=tuple(self.categories)) for each in per_image]

    def _detect_in_tiles(self, image: np.ndarray, tiling: Tiling) -> Detections:
        windows = tiling.windows(*image.shape[1::-1])
        tiles = [crop(image, window) for window in windows]
        batches = [tiles[start : start + self.batch_size] for start in range(0, len(tiles), self.batch_size)]
        found = joined([self._run(batch) for batch in batches], [len(batch) for batch in batches])
        return merge_tiles(found, windows, tiling, self.nms)

    def _run(self, images: Sequence[np.ndarray]) -> Detections:
        """Returns the detections of one batch, in the pixels of its images."""
        found = self.runtime(np.stack([resize(image, self.size) for image in images]))
        return found.scaled(torch.tensor([image.shape[1::-1] for image in images]))


def _device(name: str) -> torch.device:
    if name.startswith("cuda") and (gpus := check_gpus()).problem and not gpus.usable:
        raise UserError(f"{gpus.problem} To use the CPU, set device=cpu.")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise UserError(f"device={name} is not available here: use cpu, or leave it unset.") from None
