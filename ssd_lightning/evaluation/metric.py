"""What the metrics share: collecting a split's detections and objects, from any number of processes."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ssd_lightning.structures import Detections, Targets

_FOUND = ["boxes", "scores", "labels", "anchor"]
_TRUE = ["boxes", "labels", "difficult", "crowd", "area"]


class DetectionMetric(Metric):
    """Scores do not depend on batches, their order or their device, and an image seen twice counts once.

    Attributes:
        scored: All that `compute` last scored, in the order of the images' ids.
    """

    scored: tuple[Detections, Targets]

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    def __init__(self, classes: Sequence[str], per_class: bool = True) -> None:
        super().__init__()
        self.classes, self.per_class = list(classes), per_class
        for name in ("images", *(f"found_{name}" for name in _FOUND), *(f"true_{name}" for name in _TRUE)):
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(self, detections: Detections, targets: Targets) -> None:
        """Add a batch. Both are in the pixels of the original images."""
        if detections.anchor is None:
            detections = replace(detections, anchor=torch.zeros_like(detections.labels))
        counts = [torch.bincount(image, minlength=len(targets)) for image in (detections.image, targets.image)]
        self._state("images").append(torch.column_stack([targets.ids, *counts, targets.sizes.long()]))
        for prefix, source, names in (("found", detections, _FOUND), ("true", targets, _TRUE)):
            for name in names:
                self._state(f"{prefix}_{name}").append(getattr(source, name))

    def compute(self) -> dict[str, Tensor]:
        images = dim_zero_cat(self._state("images")).cpu()
        first = first_sight(images[:, 0])

        def gather(prefix: str, names: list[str], counts: Tensor) -> dict[str, Any]:
            image = torch.repeat_interleave(counts[first])
            shift = (counts.cumsum(0) - counts)[first] - (counts[first].cumsum(0) - counts[first])
            rows = torch.arange(len(image)) + shift[image]
            columns = {name: dim_zero_cat(self._state(f"{prefix}_{name}")).cpu()[rows] for name in names}
            return columns | {"image": image}

        detections = Detections(**gather("found", _FOUND, images[:, 1]))
        objects = gather("true", _TRUE, images[:, 2])
        targets = Targets(**objects, ids=images[first, 0], sizes=images[first, 3:], most=int(images[:, 2].max()))
        self.scored = detections, targets
        figures = self.score(detections, targets)
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in figures.items()}

    @abstractmethod
    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        """The figures of a whole split. One that is undefined, for want of objects, is left out."""

    def _state(self, name: str) -> list[Tensor]:
        return getattr(self, name)


class MeanLoss(Metric):
    """A split's loss as if it were one batch, so that the batch size does not matter."""

    full_state_update = False
    ids: list[Tensor]
    terms: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("ids", default=[], dist_reduce_fx="cat")
        self.add_state("terms", default=[], dist_reduce_fx="cat")

    def update(self, ids: Tensor, loss: Tensor, weight: Tensor) -> None:
        """Each is [B]: an image's number, its summed loss, and its part of the divisor."""
        self.ids.append(ids)
        self.terms.append(torch.stack([loss, weight], dim=1))

    def compute(self) -> Tensor:
        loss, weight = dim_zero_cat(self.terms).cpu().double()[first_sight(dim_zero_cat(self.ids).cpu())].sum(dim=0)
        return loss / weight.clamp(min=1)


def first_sight(ids: Tensor) -> Tensor:
    """Where each image first appears, in the order of the ids. DDP pads a split by repeating images."""
    return torch.from_numpy(np.unique(ids.numpy(), return_index=True)[1])
