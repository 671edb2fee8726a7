"""Running a checkpoint's detector in torch."""

import numpy as np
import torch
from torch import Tensor, nn

from ssd_lightning.hardware import best_memory_format
from ssd_lightning.inference.checkpoint import Checkpoint, head_of
from ssd_lightning.model import NMS
from ssd_lightning.randomness import seeded
from ssd_lightning.structures import Detections


class Network(nn.Module):
    """Turns uint8 RGB images of its size, [B, height, width, 3], into boxes [B, A, 4] and scores [B, A, C]."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        config = checkpoint.for_evaluation()
        with seeded(0):  # loading leaves the program's random numbers alone
            self.backbone = checkpoint.built_backbone(config)
            self.head = head_of(config, self.backbone, len(checkpoint.categories))
        checkpoint.fill(self.head, checkpoint.head)
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.head(self.backbone(images.permute(0, 3, 1, 2), self.head.pyramid.taps))
        return predictions.boxes, predictions.scores


class TorchModel:
    """Runs a network and NMS in torch, on any device."""

    def __init__(self, network: Network, nms: NMS, device: torch.device, bfloat16: bool) -> None:
        self.nms = nms
        self.device = device
        self.bfloat16 = bfloat16
        layout = best_memory_format(device.type, "bf16-mixed" if bfloat16 else "32-true")
        self.network = network.to(device, memory_format=layout)  # type: ignore[call-overload]

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> Detections:
        with torch.autocast(self.device.type, torch.bfloat16, self.bfloat16):
            boxes, scores = self.network(torch.from_numpy(images).to(self.device))
        found = self.nms(boxes, scores)
        return Detections(*(column.cpu() for column in (found.boxes, found.scores, found.labels, found.image)))
