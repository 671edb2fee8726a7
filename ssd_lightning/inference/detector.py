"""Load a detector, and call it on images."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from ssd_lightning.config import build
from ssd_lightning.data.images import ImageInput, as_pixels
from ssd_lightning.data.resize import resize
from ssd_lightning.errors import UserError
from ssd_lightning.gpus import check_gpus
from ssd_lightning.hardware import best_accelerator, best_precision
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.inference.exported import Exported, is_standard, open_detector
from ssd_lightning.model import NMS
from ssd_lightning.pretrained import SHIPPED, locate
from ssd_lightning.settings import pair
from ssd_lightning.structures import Detections

Runtime = Callable[[np.ndarray], Detections]


class Detector:
    """Finds objects in images.

    Args:
        checkpoint: A run's folder, a `.ckpt` or `.onnx` file, torchvision's weights, or a pretrained detector's name.
        device: Unset: a GPU if there is one.
        trust: Let the checkpoint build classes that are not ours.
        bfloat16: Compute in it where the hardware can, as training does. Boxes and NMS are float32 either way.
        nms: `iou`, `score`, `candidates` and `top`, in place of the checkpoint's. Its `score` suits viewing.

    Attributes:
        categories: The user's id for each class name, in the order of the labels.
    """

    def __init__(
        self,
        checkpoint: str | Path = SHIPPED,
        device: str | None = None,
        trust: bool = False,
        bfloat16: bool = True,
        **nms: Any,
    ) -> None:
        card = open_detector(locate(checkpoint), trust)
        self.categories, self.size = card.categories, pair(card.config["data"]["size"])
        self.nms: NMS = build(card.config["nms"] | {"score": card.score} | nms, "nms")
        where = _device(device or ("cpu" if isinstance(card, Exported) else best_accelerator()))
        if isinstance(card, Exported) and where.type != "cpu":
            raise UserError(f"An ONNX file runs on the CPU here: for device={device}, name its checkpoint.")
        self.runtime = _quickest(card, self.nms, where, bfloat16 and best_precision(where.type) == "bf16-mixed")
        self.batch_size = 1 if where.type == "cpu" else 16

    @overload
    def __call__(self, images: ImageInput) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Detections]: ...
    def __call__(self, images: Any) -> Detections | list[Detections]:
        """One image's detections in its pixels, best first; or a list of them, for a list or a batch.

        An image is a path, a PIL image, an RGB array [height, width, 3] or a tensor [3, height, width].
        """
        if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
            return list(self.stream(images))
        return self._batch([as_pixels(images)])[0]

    def stream(self, images: Iterable[ImageInput]) -> Iterator[Detections]:
        """For any number of images, in constant memory."""
        pixels = map(as_pixels, images)
        while batch := list(islice(pixels, self.batch_size)):
            yield from self._batch(batch)

    def _batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        found = self.runtime(np.stack([resize(image, self.size) for image in images]))
        sizes = torch.tensor([image.shape[1::-1] for image in images])
        found = replace(found.scaled(sizes), classes=tuple(self.categories))
        each = [found[found.image == place] for place in range(len(images))]
        return [replace(one, image=torch.zeros_like(one.image)) for one in each]


def _device(name: str) -> torch.device:
    if name.startswith("cuda") and (gpus := check_gpus()).problem and not gpus.usable:
        raise UserError(f"{gpus.problem} To use the CPU, set device=cpu.")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise UserError(f"device={name} is not available here: use cpu, or leave it unset.") from None


def _quickest(card: Checkpoint | Exported, nms: NMS, device: torch.device, half: bool) -> Runtime:
    """Returns the quickest runtime, which on a CPU is OpenVINO.

    A user's own NMS runs only in torch, and a transformer in bfloat16 gains too little to repay its export.
    """
    size = pair(card.config["data"]["size"])
    if isinstance(card, Exported):
        from ssd_lightning.inference.compiled import Compiled

        return Compiled(card.runtime.model, nms, size, half)
    from ssd_lightning.inference.network import InTorch, Network

    network = Network(card)
    gains_little = half and getattr(network.backbone.body, "transformer", False)
    if device.type == "cpu" and is_standard(nms) and not gains_little:
        from ssd_lightning.inference.compiled import Compiled
        from ssd_lightning.inference.export import checked_graph

        try:
            return Compiled(checked_graph(network, nms).SerializeToString(), nms, size, half)
        except (UserError, RuntimeError) as error:
            warnings.warn(f"It runs in torch, which is slower. {error}", stacklevel=3)
    return InTorch(network, nms, device, half)
