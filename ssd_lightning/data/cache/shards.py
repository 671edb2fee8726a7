"""The files of the feature cache. A shard holds the same feature map of many images, followed by an index of them."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from ssd_lightning.files import atomically

_SUFFIX = ".maps"
_INDEX_ENTRY = np.dtype([("image_hash", "<u8"), ("checksum", "<u8")])


class ShardFolder:
    """Reads and writes the shards of one feature map. An image is identified by the hash of its file.

    Args:
        shape: The feature map's rows, columns and channels.
    """

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.path = path
        self.shape = shape
        self.dtype = dtype
        self.bytes_per_image = math.prod(shape) * dtype.itemsize
        self._locations: dict[int, tuple[Path, int]] = {}  # each image's shard, and its row there
        self._scanned: set[Path] = set()

    def __contains__(self, image_hash: int) -> bool:
        return image_hash in self._locations

    @property
    def files(self) -> set[Path]:
        """The shards that hold the images found or written so far."""
        return {path for path, _ in self._locations.values()}

    def scan(self, image_hashes: set[int]) -> None:
        """Looks for these images in the shards that are new since the last call. A damaged shard is removed."""
        paths = sorted(set(self.path.glob(f"*{_SUFFIX}")) - self._scanned)
        self._scanned.update(paths)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            rows_by_shard = threads.map(lambda path: self._verified_rows(path, image_hashes), paths)
            for path, rows in zip(paths, rows_by_shard, strict=True):
                for image_hash, row in rows.items():
                    self._locations.setdefault(image_hash, (path, row))

    def read(self, image_hashes: Sequence[int], pinned: bool = False) -> Tensor:
        """Returns the feature maps [B, rows, columns, channels]. Raises `OSError` if a shard has been removed."""
        features = torch.empty(len(image_hashes), *self.shape, dtype=self.dtype, pin_memory=pinned)
        for image_hash, buffer in zip(image_hashes, _as_bytes(features), strict=True):
            path, row = self._locations[image_hash]
            with path.open("rb", buffering=0) as file:
                file.seek(row * self.bytes_per_image)
                if file.readinto(buffer) != self.bytes_per_image:
                    raise OSError(f"{path} has been cut short.")
        return features

    @contextmanager
    def new_shard(self) -> Iterator[Callable[[Sequence[int], Tensor], None]]:
        """Yields a function that appends some images' feature maps. The shard appears only once it is complete."""
        path = self.path / f"{os.urandom(8).hex()}{_SUFFIX}"
        index: list[tuple[int, int]] = []
        # The write does not wait for the disk: a shard that a power cut damages fails its checksums.
        with atomically(path, durable=False) as partial, partial.open("wb") as file:

            def append(image_hashes: Sequence[int], features: Tensor) -> None:
                for image_hash, content in zip(image_hashes, _as_bytes(features), strict=True):
                    file.write(content.data)
                    index.append((image_hash, xxhash.xxh3_64_intdigest(content.data, image_hash)))

            yield append
            file.write(np.array(index, _INDEX_ENTRY).tobytes())
        self._scanned.add(path)
        for row, (image_hash, _) in enumerate(index):
            self._locations.setdefault(image_hash, (path, row))

    def _verified_rows(self, path: Path, image_hashes: set[int]) -> dict[int, int]:
        """Returns the row of each of these images that a shard holds. If any is damaged, it removes the shard."""
        with suppress(FileNotFoundError), path.open("rb") as file:  # another process may be removing shards
            count, extra_bytes = divmod(file.seek(0, os.SEEK_END), self.bytes_per_image + _INDEX_ENTRY.itemsize)
            intact = count > 0 and extra_bytes == 0
            file.seek(count * self.bytes_per_image)
            index = np.frombuffer(file.read(), _INDEX_ENTRY, count).tolist()
            buffer = bytearray(self.bytes_per_image)
            rows = {}
            for row, (image_hash, checksum) in enumerate(index):
                if intact and image_hash in image_hashes:
                    file.seek(row * self.bytes_per_image)
                    file.readinto(buffer)
                    intact = xxhash.xxh3_64_intdigest(buffer, image_hash) == checksum
                    rows[image_hash] = row
            if intact:
                return rows
            path.unlink()
        return {}


def _as_bytes(features: Tensor) -> np.ndarray:
    return features.flatten(1).view(torch.uint8).numpy()
