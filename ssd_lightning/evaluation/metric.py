"""The torchmetrics base class, which collects a split's detections and objects from any number of processes."""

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

_DETECTION_FIELDS = ("boxes", "scores", "labels", "anchor")
_TARGET_FIELDS = ("boxes", "labels", "difficult", "crowd", "area")


class DetectionMetric(Metric):
    """Collects batches, and scores them as one split. A subclass implements `score`.

    The result does not depend on the batches' size, order or device, and an image that is seen twice counts once.

    Attributes:
        scored: The detections and targets that `compute` last scored, in the order of the images' ids.
    """

    scored: tuple[Detections, Targets]

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    def __init__(self, classes: Sequence[str], per_class: bool = True) -> None:
        super().__init__()
        self.classes = list(classes)
        self.per_class = per_class
        # A row of "images" holds an image's id, its numbers of detections and of objects, its width and its height.
        self.add_state("images", default=[], dist_reduce_fx="cat")
        for name in _DETECTION_FIELDS:
            self.add_state(f"detection_{name}", default=[], dist_reduce_fx="cat")
        for name in _TARGET_FIELDS:
            self.add_state(f"target_{name}", default=[], dist_reduce_fx="cat")

    def update(self, detections: Detections, targets: Targets) -> None:
        """Adds a batch. Detections and targets are both in the pixels of the original images."""
        if detections.anchor is None:
            detections = replace(detections, anchor=torch.zeros_like(detections.labels))
        num_detections = torch.bincount(detections.image, minlength=len(targets))
        num_objects = torch.bincount(targets.image, minlength=len(targets))
        images = torch.column_stack([targets.ids, num_detections, num_objects, targets.sizes.long()])
        self._state("images").append(images)
        for name in _DETECTION_FIELDS:
            self._state(f"detection_{name}").append(getattr(detections, name))
        for name in _TARGET_FIELDS:
            self._state(f"target_{name}").append(getattr(targets, name))

    def compute(self) -> dict[str, Tensor]:
        images = dim_zero_cat(self._state("images")).cpu()
        ids, num_detections, num_objects = images[:, :3].T
        unique = first_occurrences(ids)
        detections = Detections(**self._gather("detection", _DETECTION_FIELDS, num_detections, unique))
        objects = self._gather("target", _TARGET_FIELDS, num_objects, unique)
        targets = Targets(**objects, ids=ids[unique], sizes=images[unique, 3:], most=int(num_objects.max()))
        self.scored = detections, targets
        metrics = self.score(detections, targets)
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}

    @abstractmethod
    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        """Returns the metrics of a whole split, leaving out any that is undefined because it has no objects."""

    def _gather(self, prefix: str, fields: Sequence[str], counts: Tensor, chosen: Tensor) -> dict[str, Any]:
        """Returns the collected rows of the `chosen` images, in that order, given each collected image's row count."""
        old_starts = (counts.cumsum(0) - counts)[chosen]
        new_starts = counts[chosen].cumsum(0) - counts[chosen]
        image = torch.repeat_interleave(counts[chosen])
        rows = torch.arange(len(image)) + (old_starts - new_starts)[image]
        columns = {name: dim_zero_cat(self._state(f"{prefix}_{name}")).cpu()[rows] for name in fields}
        return columns | {"image": image}

    def _state(self, name: str) -> list[Tensor]:
        return getattr(self, name)


class MeanLoss(Metric):
    """Computes a split's loss as if it were one batch, so that the batch size does not matter."""

    full_state_update = False
    ids: list[Tensor]
    terms: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("ids", default=[], dist_reduce_fx="cat")
        self.add_state("terms", default=[], dist_reduce_fx="cat")

    def update(self, ids: Tensor, loss: Tensor, weight: Tensor) -> None:
        """Adds a batch, given each image's id, its summed loss, and its share of the loss's normaliser, all [B]."""
        self.ids.append(ids)
        self.terms.append(torch.stack([loss, weight], dim=1))

    def compute(self) -> Tensor:
        unique = first_occurrences(dim_zero_cat(self.ids).cpu())
        loss, weight = dim_zero_cat(self.terms).cpu().double()[unique].sum(dim=0)
        return loss / weight.clamp(min=1)


def first_occurrences(ids: Tensor) -> Tensor:
    """Returns the index at which each id first appears, sorted by id. DDP pads a split by repeating images."""
    return torch.from_numpy(np.unique(ids.numpy(), return_index=True)[1])
