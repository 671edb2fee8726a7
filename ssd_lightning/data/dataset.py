"""From records to batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler

from ssd_lightning.data.augment import Augment, Pipeline, resize
from ssd_lightning.data.images import read_image
from ssd_lightning.data.records import Record, pack
from ssd_lightning.structures import Batch

Sample = tuple[np.ndarray, Record, int]


class EvaluationSet(Dataset[Sample]):
    """Images squashed to the input size, with all their objects in the original's pixels."""

    def __init__(self, records: Sequence[Record], classes: Sequence[str], size: tuple[int, int]) -> None:
        self.records, self.size = records, size
        self.labels = {name: label for label, name in enumerate(classes)}

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Sample:
        return resize(self.image(index), self.size), self.records[index], index

    def image(self, index: int) -> np.ndarray:
        path = self.records[index].image
        assert path is not None
        return read_image(path)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        images, records, ids = zip(*samples, strict=True)
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
        return Batch(pixels, pack(records, ids, self.labels, torch.float32))


class TrainingSet(EvaluationSet):
    """Augmented images, without difficult objects and crowd regions.

    It is indexed by (epoch, index). With the seed, these alone decide a sample, whichever process loads it.
    """

    def __init__(
        self, records: Sequence[Record], classes: Sequence[str], size: tuple[int, int], augment: Augment, seed: int
    ) -> None:
        super().__init__(records, classes, size)
        self.pipeline, self.seed = Pipeline(augment, size), seed

    def __getitem__(self, key: tuple[int, int]) -> Sample:
        epoch, index = key
        record = self.records[index]
        record = record.only(~(record.difficult | record.crowd))
        image, boxes, rows = self.pipeline(self.image(index), record.boxes, (self.seed, epoch, index))
        return image, replace(record.only(rows), boxes=boxes, size=self.size[::-1]), index


class EpochSampler(DistributedSampler[tuple[int, int]]):
    """This process's share of the (epoch, index) pairs, shuffled by the seed and the epoch."""

    def __iter__(self) -> Iterator[Any]:
        order = np.random.default_rng((self.seed, self.epoch)).permutation(len(self.dataset))  # type: ignore[arg-type]
        share = np.resize(order, self.total_size)[self.rank :: self.num_replicas]
        return ((self.epoch, index) for index in share.tolist())
