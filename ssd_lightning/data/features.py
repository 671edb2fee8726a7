"""A frozen backbone's maps of a data set's images, computed once and then read from the cache."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ssd_lightning.cache import ABOUT, feature_folder, gigabytes, make_room
from ssd_lightning.data.resize import resize
from ssd_lightning.files import atomically, digest, file_digest
from ssd_lightning.structures import Batch, Maps

_FORMAT = 1  # of the files, and of how an image is decoded
Loader = Callable[..., Iterable[Batch]]  # a DataLoader of a split's plain images, given `batch_size` and `sampler`
_BATCH = 16


@dataclass
class Extractor:
    """A frozen backbone as the cache sees it.

    Attributes:
        extract: From uint8 images to the maps that are needed.
        weights: Their checksum.
    """

    extract: Callable[[Tensor], Maps]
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


@dataclass
class _Slot:
    """Where one of the backbone's maps is kept."""

    folder: Path
    shape: tuple[int, ...]  # rows, columns, channels
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def has(self, name: str) -> bool:
        try:
            return (self.folder / name).stat().st_size == self.size
        except OSError:
            return False

    def read(self, name: str) -> Tensor:
        """Mapped into memory for as long as the tensor lives."""
        return torch.from_file(str(self.folder / name), False, math.prod(self.shape), dtype=self.dtype).view(self.shape)

    def write(self, name: str, map_: Tensor) -> None:
        with atomically(self.folder / name, os.urandom(4).hex()) as partial:
            partial.write_bytes(map_.view(torch.uint8).numpy().data)


@dataclass
class CachedMaps:
    """The maps of one split. `names` are the digests of its images' files."""

    slots: Mapping[int, _Slot]
    names: Sequence[str]

    def has(self, index: int) -> bool:
        return all(slot.has(self.names[index]) for slot in self.slots.values())

    def write(self, indices: Sequence[int], batch: Maps) -> None:
        for place, maps in batch.items():
            for index, map_ in zip(indices, maps, strict=True):
                self.slots[place].write(self.names[index], map_)

    def batch(self, indices: Sequence[int]) -> Maps | None:
        """None if one of them has been removed."""
        try:
            return {
                place: torch.stack([slot.read(self.names[index]) for index in indices]).permute(0, 3, 1, 2)
                for place, slot in self.slots.items()
            }
        except RuntimeError:  # what torch raises for a missing file
            warnings.warn("Maps were removed from the cache, and are now computed from the images.", stacklevel=1)
            return None


class FeatureCache:
    """Fills the cache for one backbone. `cap` is in bytes, and covers what other backbones have left there too.

    Attributes:
        wanted: The sizes of the files that its splits use, by path.
    """

    def __init__(self, extractor: Extractor, size: tuple[int, int], cap: float, listener: Listener) -> None:
        self.extractor, self.cap, self.listener = extractor, cap, listener
        self.wanted: dict[str, int] = {}
        self._abouts: dict[Path, str] = {}
        self.slots: dict[int, _Slot] = {}
        # Its maps of one made-up image stand for all that weights do not say: layers, options, code and resizing.
        probe = resize(np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8), size)
        for place, map_ in self._extract(torch.from_numpy(probe)[None].permute(0, 3, 1, 2)).items():
            shape, values = tuple(map_.shape[1:]), map_.flatten().double().numpy()
            sums = [f"{np.random.default_rng(seed).normal(size=len(values)) @ values:.2e}" for seed in range(3)]
            folder = feature_folder() / digest(_FORMAT, extractor.weights, size, shape, map_.dtype, sums)
            self.slots[place] = _Slot(folder, shape, map_.dtype)
            kind = str(map_.dtype).removeprefix("torch.")
            self._abouts[folder] = f"{extractor.name} at {_by(size)}: {_by(shape)} {kind}"
        self._bytes_per_image = sum(slot.size for slot in self.slots.values())

    def maps_of(self, split: str, images: Sequence[Path], loader: Loader) -> CachedMaps | None:
        """Computes the missing ones. None, with a note that says why, if they cannot be kept."""
        size = len(images) * self._bytes_per_image
        these = f"The maps of the {len(images):,} {split} images ({gigabytes(size)})"
        try:
            if size + sum(self.wanted.values()) > self.cap:
                reason = f"exceed data.cache_gb={self.cap / 1e9:g}"
            elif maps := self._fill(split, images, loader):
                return maps
            else:
                reason = f"do not fit on the disk of {feature_folder()}"
        except OSError as error:
            reason = f"cannot be written to {feature_folder()} ({error.strerror})"
        self.listener.note(f"{these} {reason}, so they are computed from the images each time.")
        return None

    def _fill(self, split: str, images: Sequence[Path], loader: Loader) -> CachedMaps | None:
        maps = CachedMaps(self.slots, [file_digest(path)[:32] for path in images])
        for folder, about in self._abouts.items():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ABOUT).write_text(about, encoding="utf-8")
        wanted = self.wanted | {str(s.folder / name): s.size for s in self.slots.values() for name in maps.names}
        missing = [index for index in range(len(images)) if not maps.has(index)]
        for path in wanted:
            with suppress(FileNotFoundError):
                os.utime(path)
        if missing:
            if not make_room(self.cap, wanted):
                return None
            size = gigabytes(len(missing) * self._bytes_per_image)
            self.listener.note(f"Caching the maps of {len(missing):,} {split} images: {size} in {feature_folder()}.")
            self._compute(maps, missing, loader)
            make_room(self.cap, wanted)  # others may have been filling too
        self.wanted = wanted
        return maps

    def _compute(self, maps: CachedMaps, missing: Sequence[int], loader: Loader) -> None:
        # Each process takes an order of its own and skips what is there by then, so that they share the work.
        todo = _Unless(maps.has, self.listener.count(np.random.default_rng().permutation(missing).tolist()))
        with ThreadPoolExecutor(1) as writer:  # waits for the disk while the next batch is computed
            written = writer.submit(maps.write, [], {})
            for batch in loader(batch_size=_BATCH, sampler=todo):
                assert batch.images is not None
                computed = self._extract(batch.images)
                written.result()
                written = writer.submit(maps.write, batch.targets.ids.tolist(), computed)
            written.result()

    def _extract(self, images: Tensor) -> Maps:
        """The maps have their channels last.

        They are made contiguous here, and not by the writer: a second thread that computes would start a second
        team of OpenMP threads, which slows the first by a fifth.
        """
        maps = self.extractor.extract(images)
        return {place: map_.permute(0, 2, 3, 1).contiguous().cpu() for place, map_ in maps.items()}


@dataclass
class _Unless:
    """A sampler that looks at each index only when its turn comes."""

    done: Callable[[int], bool]
    indices: Iterable[int]

    def __iter__(self) -> Iterator[int]:
        return (index for index in self.indices if not self.done(index))


def _by(sides: Sequence[int]) -> str:
    return "x".join(map(str, sides))
