"""Filling the feature cache: computing a frozen backbone's feature maps for the images that it lacks."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm.auto import tqdm

from ssd_lightning.data.cache.cached_features import CachedFeatures
from ssd_lightning.data.cache.shards import ShardFolder
from ssd_lightning.data.cache.storage import DESCRIPTION_FILE, LOCK_SUFFIX, feature_folder, format_size, make_room
from ssd_lightning.data.dataset import EvaluationSet
from ssd_lightning.data.resize import resize
from ssd_lightning.files import digest
from ssd_lightning.structures import FeatureMaps

_FORMAT_VERSION = 3  # raise it when the shards' layout or the decoding of images changes
_BATCH_SIZE = 16
# These limit the size of a shard, and so the work that an interruption loses.
_SHARD_BYTES = 256 * 10**6
_SHARD_IMAGES = 1024


@dataclass
class Extractor:
    """A frozen backbone, as far as the cache needs to know it.

    Attributes:
        extract: Computes the feature maps that the heads read, from uint8 images [B, 3, height, width].
        name: What `ssd cache` calls the backbone.
        weights: A checksum of its weights.
    """

    extract: Callable[[Tensor], FeatureMaps]
    name: str
    weights: str


class CacheListener(Protocol):
    """Shows the user what the cache is doing."""

    def note(self, text: str) -> None:
        """Shows a message."""

    def count(self, items: Sequence[int]) -> Iterable[int]:
        """Yields the items while it shows progress through them, as `tqdm` does."""


class ConsoleListener:
    """The default `CacheListener`, which prints."""

    def note(self, text: str) -> None:
        print(text, flush=True)

    def count(self, items: Sequence[int]) -> Iterable[int]:
        return tqdm(items, "Caching", unit=" images", leave=False)


class FeatureCache:
    """Fills the cache for one backbone and one split.

    Args:
        size: The input's height and width.
        max_bytes: The limit on the whole cache, including what other backbones have left there.
        threads: How many threads decode images. With 0 the calling thread does.
        files_in_use: The sizes of the files that the Trainer's other splits read, by path. They are not evicted,
            and `load` adds this split's files to the dict.
    """

    def __init__(
        self,
        extractor: Extractor,
        size: tuple[int, int],
        max_bytes: float,
        listener: CacheListener,
        threads: int,
        files_in_use: dict[str, int],
    ) -> None:
        self.extractor = extractor
        self.max_bytes = max_bytes
        self.listener = listener
        self.threads = threads
        self.files_in_use = files_in_use
        self._description = f"{extractor.name} at {_format_shape(size)}"
        # The output for one synthetic image covers all that the weights do not: layers, options, code and resizing.
        test_image = resize(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8), size)
        outputs = extractor.extract(torch.from_numpy(test_image)[None].permute(0, 3, 1, 2))
        self._on_cpu = all(output.is_cpu for output in outputs.values())
        self._shards: dict[int, ShardFolder] = {}
        for level, output in _to_stored_layout(outputs).items():
            shape = tuple(output.shape[1:])
            name = digest(_FORMAT_VERSION, extractor.weights, size, shape, output.dtype, _rounded_projections(output))
            self._shards[level] = ShardFolder(feature_folder() / name, shape, output.dtype)
        self._bytes_per_image = sum(shards.bytes_per_image for shards in self._shards.values())

    def load(self, split: str, dataset: EvaluationSet) -> CachedFeatures | None:
        """Returns the split's feature maps, computing the missing ones, or None if they cannot be stored."""
        size = len(dataset) * self._bytes_per_image
        hashes = dataset.content_hashes()
        name = f"{split} tiles" if dataset.tiles else f"{split} images"
        try:
            if size <= self.max_bytes and self._fill(name, dataset, hashes):
                return CachedFeatures(self._shards, hashes)
            if size + sum(self.files_in_use.values()) > self.max_bytes:
                reason = f"exceed data.cache_gb={self.max_bytes / 1e9:g}"
            else:
                reason = f"do not fit on the disk of {feature_folder()}"
        except OSError as error:
            reason = f"cannot be written to {feature_folder()} ({error.strerror})"
        self.listener.note(
            f"The feature maps of the {len(dataset):,} {name} ({format_size(size)}) {reason}, "
            "so they are computed from the images each time."
        )
        return None

    def _fill(self, name: str, dataset: EvaluationSet, hashes: list[int]) -> bool:
        """Computes the missing feature maps. Returns False if there is no room for them."""
        index_by_hash = {image_hash: index for index, image_hash in enumerate(hashes)}
        for shards in self._shards.values():
            shards.path.mkdir(parents=True, exist_ok=True)
            dtype = str(shards.dtype).removeprefix("torch.")
            description = f"{self._description}: {_format_shape(shards.shape)} {dtype}"
            (shards.path / DESCRIPTION_FILE).write_text(description, encoding="utf-8")
            shards.scan(set(index_by_hash))
        if num_missing := len(self._missing(index_by_hash)):
            size = num_missing * self._bytes_per_image
            if not make_room(self.max_bytes, self._touch_files(), size):
                return False
            self.listener.note(
                f"Caching the feature maps of {num_missing:,} {name}: {format_size(size)} in {feature_folder()}."
            )
            self._compute(dataset, index_by_hash, iter(self.listener.count(range(num_missing))))
            make_room(self.max_bytes, self._touch_files())  # other processes may have been filling the cache too
        self.files_in_use.update(self._touch_files())
        return True

    def _missing(self, image_hashes: Iterable[int]) -> list[int]:
        """Returns those of the images that lack at least one of their feature maps."""
        folders = self._shards.values()
        return [image_hash for image_hash in image_hashes if not all(image_hash in shards for shards in folders)]

    def _touch_files(self) -> dict[str, int]:
        """Marks this split's shards as just used, and returns their sizes together with `files_in_use`."""
        sizes = dict(self.files_in_use)
        for shards in self._shards.values():
            for path in shards.files:
                with suppress(FileNotFoundError):
                    os.utime(path)
                    sizes[str(path)] = path.stat().st_size
        return sizes

    def _compute(self, dataset: EvaluationSet, index_by_hash: dict[int, int], progress: Iterator[int]) -> None:
        """Writes the missing shards, sharing the work with other processes that need the same feature maps.

        All of them cut the split into the same chunks. Each first takes the chunks that nobody has locked, and then
        waits for the rest.
        """
        # In the order of their files' hashes, which keeps an image's tiles together so that it is seldom decoded twice.
        file_hashes = dataset.samples.content_hashes.tolist()
        hashes = sorted(index_by_hash, key=lambda image_hash: (file_hashes[index_by_hash[image_hash]], image_hash))
        wanted = set(hashes)
        batches_per_shard = max(1, _SHARD_BYTES // (self._bytes_per_image * _BATCH_SIZE))
        chunks = _chunks(hashes, min(_SHARD_IMAGES, batches_per_shard * _BATCH_SIZE))
        lock_folder = min(shards.path for shards in self._shards.values())
        for blocking in (False, True):
            for chunk in chunks:
                num_expected = len(self._missing(chunk))
                if not num_expected:
                    continue
                with suppress(Timeout), FileLock(lock_folder / f"{digest(chunk)}{LOCK_SUFFIX}", blocking=blocking):
                    for shards in self._shards.values():
                        shards.scan(wanted)
                    missing = {index_by_hash[image_hash]: image_hash for image_hash in self._missing(chunk)}
                    _advance(progress, num_expected - len(missing))
                    if missing:
                        self._write_shards(dataset, missing, progress)
        _advance(progress, len(hashes))

    def _write_shards(self, dataset: EvaluationSet, hash_by_index: dict[int, int], progress: Iterator[int]) -> None:
        batches = _chunks(list(hash_by_index), _BATCH_SIZE)
        with ExitStack() as stack:
            appenders = {
                level: stack.enter_context(shards.new_shard())
                for level, shards in self._shards.items()
                if any(image_hash not in shards for image_hash in hash_by_index.values())
            }
            if self.threads:
                decoded = stack.enter_context(ThreadPoolExecutor(self.threads)).map(dataset.resized_images, batches)
            else:
                decoded = map(dataset.resized_images, batches)
            for batch, images in zip(batches, decoded, strict=True):
                if not self._on_cpu:  # pad the batch: a GPU's kernels, and so their rounding, depend on its size
                    images = images[torch.arange(_BATCH_SIZE) % len(batch)]
                feature_maps = _to_stored_layout(self.extractor.extract(images))
                for level, append in appenders.items():
                    append([hash_by_index[index] for index in batch], feature_maps[level][: len(batch)])
                _advance(progress, len(batch))


def _to_stored_layout(feature_maps: FeatureMaps) -> FeatureMaps:
    """Returns the feature maps on the CPU, with their channels last."""
    return {level: features.permute(0, 2, 3, 1).contiguous().cpu() for level, features in feature_maps.items()}


def _rounded_projections(features: Tensor) -> list[str]:
    """Returns three random projections of a tensor to three digits: a fingerprint that tolerates rounding errors."""
    values = features.flatten().double().numpy()
    return [f"{np.random.default_rng(seed).normal(size=len(values)) @ values:.2e}" for seed in range(3)]


def _chunks(items: list[int], size: int) -> list[list[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _advance(progress: Iterator[int], num_images: int) -> None:
    for _ in islice(progress, num_images):
        pass


def _format_shape(sides: Sequence[int]) -> str:
    return "x".join(map(str, sides))
