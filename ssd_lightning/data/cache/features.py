"""A frozen backbone's maps of a data set's images, computed once and then read from the cache."""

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
from ssd_lightning.data.cache.shards import Shards
from ssd_lightning.data.cache.storage import DESCRIPTION_FILE, LOCK_SUFFIX, feature_folder, format_size, make_room
from ssd_lightning.data.dataset import EvaluationSet
from ssd_lightning.data.resize import resize
from ssd_lightning.files import digest
from ssd_lightning.structures import FeatureMaps

_FORMAT = 2  # of the files, and of how an image is decoded
_BATCH = 16
_SHARD_BYTES, _SHARD_IMAGES = 256 * 10**6, 1024  # a shard holds at most so much, which an interrupted filling loses


@dataclass
class Extractor:
    """A frozen backbone as the cache sees it.

    Attributes:
        extract: From uint8 images to the maps that are needed.
        weights: Their checksum.
    """

    extract: Callable[[Tensor], FeatureMaps]
    name: str
    weights: str


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def count(self, items: Sequence[int]) -> Iterable[int]:
        """Gives the items, and shows how many are left."""


class Terminal:
    def note(self, text: str) -> None:
        print(text, flush=True)

    def count(self, items: Sequence[int]) -> Iterable[int]:
        return tqdm(items, "Caching", unit=" images", leave=False)


class FeatureCache:
    """Fills the cache for one backbone and one split.

    Args:
        cap: In bytes. It covers what other backbones have left there too.
        threads: How many decode images. With 0 the calling thread does.

    Attributes:
        in_use: The sizes of the files that this split and the Trainer's others read, by path. None is pushed out.
    """

    def __init__(
        self, extractor: Extractor, size: tuple[int, int], cap: float, listener: Listener, threads: int
    ) -> None:
        self.extractor, self.cap, self.listener, self.threads = extractor, cap, listener, threads
        self.in_use: dict[str, int] = {}
        # Its maps of one made-up image stand for all that weights do not say: layers, options, code and resizing.
        probe = resize(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8), size)
        maps = extractor.extract(torch.from_numpy(probe)[None].permute(0, 3, 1, 2))
        self._on_cpu = all(map_.is_cpu for map_ in maps.values())
        self._shards: dict[int, Shards] = {}
        for place, map_ in _as_stored(maps).items():
            shape, values = tuple(map_.shape[1:]), map_.flatten().double().numpy()
            sums = [f"{np.random.default_rng(seed).normal(size=len(values)) @ values:.2e}" for seed in range(3)]
            folder = feature_folder() / digest(_FORMAT, extractor.weights, size, shape, map_.dtype, sums)
            self._shards[place] = Shards(folder, shape, map_.dtype)
        self._name = f"{extractor.name} at {_by(size)}"
        self._bytes_per_image = sum(shards.bytes_per_image for shards in self._shards.values())

    def maps_of(self, split: str, dataset: EvaluationSet) -> CachedFeatures | None:
        """Computes the missing ones. Returns None, with a note that says why, if they cannot be kept."""
        size = len(dataset) * self._bytes_per_image
        these = f"The maps of the {len(dataset):,} {split} images ({format_size(size)})"
        try:
            if size <= self.cap and self._fill(split, dataset):
                return CachedFeatures(self._shards, dataset.records.contents.tolist())
            if size + sum(self.in_use.values()) > self.cap:
                reason = f"exceed data.cache_gb={self.cap / 1e9:g}"
            else:
                reason = f"do not fit on the disk of {feature_folder()}"
        except OSError as error:
            reason = f"cannot be written to {feature_folder()} ({error.strerror})"
        self.listener.note(f"{these} {reason}, so they are computed from the images each time.")
        return None

    def _fill(self, split: str, dataset: EvaluationSet) -> bool:
        index_of = {image: index for index, image in enumerate(dataset.records.contents.tolist())}
        for shards in self._shards.values():
            shards.folder.mkdir(parents=True, exist_ok=True)
            kind = str(shards.dtype).removeprefix("torch.")
            (shards.folder / DESCRIPTION_FILE).write_text(f"{self._name}: {_by(shards.shape)} {kind}", encoding="utf-8")
            shards.find(set(index_of))
        if missing := sum(not self._has(image) for image in index_of):
            size = missing * self._bytes_per_image
            if not make_room(self.cap, self._used_files(), size):
                return False
            self.listener.note(
                f"Caching the maps of {missing:,} {split} images: {format_size(size)} in {feature_folder()}."
            )
            self._compute(dataset, index_of, iter(self.listener.count(range(missing))))
            make_room(self.cap, self._used_files())  # others may have been filling too
        self.in_use = self._used_files()
        return True

    def _has(self, image: int) -> bool:
        return all(image in shards for shards in self._shards.values())

    def _used_files(self) -> dict[str, int]:
        """Returns `in_use` with this split's shards, which it marks as just used."""
        sizes = dict(self.in_use)
        for path in (path for shards in self._shards.values() for path in shards.files):
            with suppress(FileNotFoundError):
                os.utime(path)
                sizes[str(path)] = path.stat().st_size
        return sizes

    def _compute(self, dataset: EvaluationSet, index_of: dict[int, int], progress: Iterator[int]) -> None:
        """Processes that need the same maps cut the split into the same parts, and each takes those that are free."""
        images, wanted = sorted(index_of), set(index_of)
        length = min(_SHARD_IMAGES, max(1, _SHARD_BYTES // (self._bytes_per_image * _BATCH)) * _BATCH)
        parts = [images[start : start + length] for start in range(0, len(images), length)]
        folder = min(shards.folder for shards in self._shards.values())
        for blocking in (False, True):
            for part in parts:
                if not (expected := sum(not self._has(image) for image in part)):
                    continue
                with suppress(Timeout), FileLock(folder / f"{digest(part)}{LOCK_SUFFIX}", blocking=blocking):
                    for shards in self._shards.values():
                        shards.find(wanted)
                    missing = [index_of[image] for image in part if not self._has(image)]
                    _advance(progress, expected - len(missing))
                    if missing:
                        self._write_shards(dataset, missing, progress)
        _advance(progress, len(images))

    def _write_shards(self, dataset: EvaluationSet, indices: list[int], progress: Iterator[int]) -> None:
        contents = dataset.records.contents
        batches = [indices[start : start + _BATCH] for start in range(0, len(indices), _BATCH)]
        with ExitStack() as stack:
            appenders = {
                place: stack.enter_context(shards.new_shard())
                for place, shards in self._shards.items()
                if any(image not in shards for image in contents[indices].tolist())
            }
            mapped: Callable[..., Iterator[Tensor]] = map
            if self.threads:
                mapped = stack.enter_context(ThreadPoolExecutor(self.threads)).map
            for batch, pixels in zip(batches, mapped(dataset.resized_images, batches), strict=True):
                if not self._on_cpu:  # a GPU's kernels, and so their rounding, depend on the size of the batch
                    pixels = pixels[torch.arange(_BATCH) % len(batch)]
                maps = _as_stored(self.extractor.extract(pixels))
                for place, append in appenders.items():
                    append(contents[batch].tolist(), maps[place][: len(batch)])
                _advance(progress, len(batch))


def _as_stored(maps: FeatureMaps) -> FeatureMaps:
    """On the host, with their channels last."""
    return {place: map_.permute(0, 2, 3, 1).contiguous().cpu() for place, map_ in maps.items()}


def _advance(progress: Iterator[int], images: int) -> None:
    for _ in islice(progress, images):
        pass


def _by(sides: Sequence[int]) -> str:
    return "x".join(map(str, sides))
