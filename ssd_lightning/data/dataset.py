"""From records to batches."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from ssd_lightning.data.augment import Augment, Pipeline
from ssd_lightning.data.cache.cached_features import CachedFeatures
from ssd_lightning.data.geometry import sample_view
from ssd_lightning.data.images import read_image
from ssd_lightning.data.records import Record, Records, pack
from ssd_lightning.data.resize import resize
from ssd_lightning.structures import Batch, Targets


class EvaluationSet(Dataset[Batch]):
    """Images squashed to the input size, with all their objects in the original's pixels. It gives whole batches.

    Attributes:
        cached: The backbone's maps, to give in place of the images.
    """

    def __init__(self, records: Records, classes: Sequence[str], size: tuple[int, int]) -> None:
        self.records, self.size = records, size
        self.labels = {name: label for label, name in enumerate(classes)}
        self.cached: CachedFeatures | None = None

    def __len__(self) -> int:
        return len(self.records)

    def __getitems__(self, indices: Sequence[Any]) -> Batch:
        targets = pack([self.records[index] for index in indices], indices, self.labels, torch.float32)
        if self.cached and (maps := self.cached.batch(indices)) is not None:
            return Batch(None, targets, maps)
        return Batch(self.resized_images(indices), targets)

    def resized_images(self, indices: Sequence[int]) -> Tensor:
        return _stacked([resize(self.image(index), self.size) for index in indices])

    def image(self, index: int) -> np.ndarray:
        return read_image(Path(os.fsdecode(self.records.files[index])))


class TrainingSet(EvaluationSet):
    """Augmented images, without difficult objects and crowd regions.

    It is indexed by (epoch, index). With the seed, these alone decide a sample, whichever process loads it.
    """

    def __init__(
        self, records: Records, classes: Sequence[str], size: tuple[int, int], augment: Augment, seed: int
    ) -> None:
        super().__init__(records, classes, size)
        self.augment, self.pipeline, self.seed = augment, Pipeline(augment, size), seed

    def __getitems__(self, keys: Sequence[tuple[int, int] | int]) -> Batch:
        # Under `overfit_batches` Lightning samples plain indices. Each epoch then has the same augmented images.
        pairs = [key if isinstance(key, tuple) else (0, key) for key in keys]
        indices, images, records, views = [index for _, index in pairs], [], [], []
        maps = self.cached.batch(indices) if self.cached else None
        for epoch, index in pairs:
            record, seed = self.records[index], (self.seed, epoch, index)
            record = record.only(~(record.difficult | record.crowd))
            if self.augment.needs_pixels:
                image, boxes, rows = self.pipeline(self.image(index), record.boxes, seed)
                record = replace(record.only(rows), boxes=boxes, size=self.size[::-1])
                images.append(image)
            elif maps is None:
                images.append(resize(self.image(index), self.size))
            if self.augment.maps:
                record, view = self._on_maps(record, np.random.default_rng((*seed, 1)))
                views.append(view)
            records.append(record)
        targets = pack(records, indices, self.labels, torch.float32)
        warps = torch.from_numpy(np.stack(views)).float() if views else None
        return Batch(_stacked(images) if images else None, targets, maps, warps)

    def _on_maps(self, record: Record, rng: np.random.Generator) -> tuple[Record, np.ndarray]:
        size = np.array(record.size, dtype=float)
        view = sample_view(self.augment.maps, size, np.column_stack([record.boxes, np.arange(len(record.boxes))]), rng)
        moved = replace(record.only(view.boxes[:, 4].astype(int)), boxes=view.boxes[:, :4], size=(1, 1))
        return moved, np.linalg.inv(view.matrix)[:2] / size[:, None]


def _stacked(images: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def _as_arrays(targets: Targets) -> tuple[Any, ...]:
    """torch sends each tensor of a loader's batch through a shared-memory file, which for small ones is far slower."""
    arrays = {name: value.cpu().numpy() for name, value in vars(targets).items() if isinstance(value, Tensor)}
    return _from_arrays, (arrays, targets.most)


def _from_arrays(arrays: dict[str, np.ndarray], most: int) -> Targets:
    return Targets(**{name: torch.from_numpy(array) for name, array in arrays.items()}, most=most)


ForkingPickler.register(Targets, _as_arrays)


class EpochSampler(DistributedSampler[tuple[int, int]]):
    """This process's share of the (epoch, index) pairs, shuffled by the seed and the epoch."""

    def __iter__(self) -> Iterator[Any]:
        order = np.random.default_rng((self.seed, self.epoch)).permutation(len(self.dataset))  # type: ignore[arg-type]
        share = np.resize(order, self.total_size)[self.rank :: self.num_replicas]
        return ((self.epoch, index) for index in share.tolist())
