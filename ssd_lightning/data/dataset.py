"""The torch data sets, which turn records into whole batches, and the sampler for training."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, DistributedSampler

from ssd_lightning.data.augment import Augment, AugmentPipeline
from ssd_lightning.data.cache.cached_features import CachedFeatures
from ssd_lightning.data.geometry import sample_view
from ssd_lightning.data.images import read_image
from ssd_lightning.data.mosaic import Sample
from ssd_lightning.data.records import Record, Records, pack
from ssd_lightning.data.resize import resize
from ssd_lightning.data.tiling import Tiles, Tiling, crop
from ssd_lightning.errors import UserError
from ssd_lightning.structures import Batch, Targets


class EvaluationSet(Dataset[Batch]):
    """Gives batches of images resized to the input size, with all their objects in the original images' pixels.

    With a `tiling`, each tile takes the place of an image: it has an index of its own, and objects in its own pixels.

    Attributes:
        records: The split's whole images.
        tiles: Their tiles, if they are tiled.
        samples: The records that the indices count: those of the tiles, or else `records`.
        cached: The backbone's cached feature maps. If it is set, batches hold those in place of images.
    """

    def __init__(
        self, records: Records, classes: Sequence[str], size: tuple[int, int], tiling: Tiling | None = None
    ) -> None:
        self.records = records
        self.tiling = tiling
        self.tiles = Tiles(records, tiling) if tiling else None
        self.samples = self.tiles.records if self.tiles else records
        self.size = size
        self.labels = {name: label for label, name in enumerate(classes)}
        self.cached: CachedFeatures | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitems__(self, indices: Sequence[Any]) -> Batch:
        targets = pack([self.samples[index] for index in indices], indices, self.labels, torch.float32)
        if self.cached and (feature_maps := self.cached.read(indices)) is not None:
            return Batch(None, targets, feature_maps)
        return Batch(self.resized_images(indices), targets)

    def resized_images(self, indices: Sequence[int]) -> Tensor:
        """Returns the images [B, 3, height, width] at the input size, without augmentation."""
        return _stack_images([resize(image, self.size) for image in self._images(indices)])

    def image(self, index: int) -> np.ndarray:
        """Returns an image or a tile [height, width, 3] at its original size."""
        return next(self._images([index]))

    def records_of_first(self, count: int) -> Records:
        """Returns the whole images that an evaluation of the first `count` samples scores."""
        return self.records[: len(self.tiles.images_within(np.arange(count))) if self.tiles else count]

    def content_hashes(self) -> list[int]:
        """Returns a hash of each sample's pixels, by which its cached feature maps are found."""
        return self.tiles.content_hashes() if self.tiles else self.records.content_hashes.tolist()

    def _images(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the samples at their original sizes. A file is decoded once for its consecutive tiles."""
        for file, consecutive in groupby(indices, key=lambda index: self.samples.image_files[index]):
            image = read_image(Path(os.fsdecode(file)))
            for index in consecutive:
                yield crop(image, self.tiles.windows[index]) if self.tiles else image


class TiledImages(EvaluationSet):
    """Gives batches that hold all the tiles of their images. It is indexed by image."""

    tiles: Tiles

    def __len__(self) -> int:
        return len(self.records)

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return super().__getitems__([tile for index in indices for tile in self.tiles.of_image(index)])


class TrainingSet(EvaluationSet):
    """Gives batches of augmented images, without difficult objects and crowd regions.

    It is indexed by (epoch, index). With the seed, these alone decide a sample, whichever process loads it.
    """

    def __init__(
        self,
        records: Records,
        classes: Sequence[str],
        size: tuple[int, int],
        augment: Augment,
        seed: int,
        tiling: Tiling | None = None,
    ) -> None:
        super().__init__(records, classes, size, tiling)
        self.augment = augment
        self.pipeline = AugmentPipeline(augment)
        self.seed = seed

    def __getitems__(self, keys: Sequence[tuple[int, int] | int]) -> Batch:
        # Under `overfit_batches` Lightning samples plain indices. Each epoch then has the same augmented images.
        samples = [key if isinstance(key, tuple) else (0, key) for key in keys]
        indices = [index for _, index in samples]
        feature_maps = self.cached.read(indices) if self.cached else None
        images = []
        records = []
        warps = []
        for epoch, index in samples:
            seed = (self.seed, epoch, index)
            record = self._learnable(index)
            if self.augment.needs_pixels:
                sample = self._mixed(index, seed) if self.augment.mix else self._augmented(index, self.size, seed)
                record = replace(record.with_objects(sample.boxes, sample.names), size=self.size[::-1])
                images.append(sample.image)
            elif feature_maps is None:
                images.append(resize(self.image(index), self.size))
            if self.augment.maps:
                record, warp = self._sample_feature_warp(record, np.random.default_rng((*seed, 1)))
                warps.append(warp)
            records.append(record)
        return Batch(
            _stack_images(images) if images else None,
            pack(records, indices, self.labels, torch.float32),
            feature_maps,
            torch.from_numpy(np.stack(warps)).float() if warps else None,
        )

    def _learnable(self, index: int) -> Record:
        record = self.samples[index]
        return record.select_objects(~(record.difficult | record.crowd))

    def _augmented(self, index: int, size: tuple[int, int], seed: tuple[int, ...]) -> Sample:
        record = self._learnable(index)
        image, boxes, kept = self.pipeline(self.image(index), record.boxes, seed, size)
        return Sample(image, boxes, np.array(record.names, dtype=object)[kept])

    def _mixed(self, index: int, seed: tuple[int, ...]) -> Sample:
        """Returns what `augment.mix` makes of this image and random others."""
        assert self.augment.mix is not None
        rng = np.random.default_rng((*seed, 2))
        draws = count()

        def draw(size: tuple[int, int]) -> Sample:
            if number := next(draws):
                return self._augmented(int(rng.integers(len(self))), size, (*seed, 2, number))
            return self._augmented(index, size, seed)

        sample = self.augment.mix(draw, self.size, rng)
        if sample.image.shape != (*self.size, 3) or sample.image.dtype != np.uint8:
            raise UserError(f"augment.mix must return a uint8 RGB image of {self.size[0]} by {self.size[1]} pixels.")
        return sample

    def _sample_feature_warp(self, record: Record, rng: np.random.Generator) -> tuple[Record, np.ndarray]:
        """Returns the record after the steps of `augment.maps`, and the warp [2, 3] that the feature maps need.

        The boxes are then fractions of the view, and the warp takes those to fractions of the image.
        """
        size = np.array(record.size, dtype=float)
        indexed_boxes = np.column_stack([record.boxes, np.arange(len(record.boxes))])
        view = sample_view(self.augment.maps, size, indexed_boxes, rng)
        record = replace(record.select_objects(view.boxes[:, 4].astype(int)), boxes=view.boxes[:, :4], size=(1, 1))
        return record, np.linalg.inv(view.matrix)[:2] / size[:, None]


class EpochSampler(DistributedSampler[tuple[int, int]]):
    """Yields this process's share of the (epoch, index) pairs, shuffled by the seed and the epoch."""

    def __iter__(self) -> Iterator[Any]:
        order = np.random.default_rng((self.seed, self.epoch)).permutation(len(self.dataset))  # type: ignore[arg-type]
        indices = np.resize(order, self.total_size)[self.rank :: self.num_replicas]
        return ((self.epoch, index) for index in indices.tolist())


def _stack_images(images: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def _reduce_targets(targets: Targets) -> tuple[Any, ...]:
    arrays = {name: value.cpu().numpy() for name, value in vars(targets).items() if isinstance(value, Tensor)}
    return _rebuild_targets, (arrays, targets.most)


def _rebuild_targets(arrays: dict[str, np.ndarray], most: int) -> Targets:
    return Targets(**{name: torch.from_numpy(array) for name, array in arrays.items()}, most=most)


# Loader processes send `Targets` as NumPy arrays. torch would send each small tensor through a shared-memory file,
# which is far slower.
ForkingPickler.register(Targets, _reduce_targets)
