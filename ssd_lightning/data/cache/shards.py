"""The files of the feature cache. Each is a shard: the same feature map of many images, and then an index of them."""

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
_INDEX_ENTRY = np.dtype([("image", "<u8"), ("checksum", "<u8")])


class Shards:
    """A folder of shards. An image is known by the hash of its file.

    Args:
        shape: The feature map's rows, columns and channels.
    """

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.folder, self.shape, self.dtype = folder, shape, dtype
        self.bytes_per_image = math.prod(shape) * dtype.itemsize
        self._places: dict[int, tuple[Path, int]] = {}  # each image's shard, and its row there
        self._seen: set[Path] = set()

    def __contains__(self, image: int) -> bool:
        return image in self._places

    @property
    def files(self) -> set[Path]:
        """The shards in which `find` has found something."""
        return {path for path, _ in self._places.values()}

    def find(self, images: set[int]) -> None:
        """Looks for these images in the shards that are new since the last call. A damaged shard is removed."""
        paths = sorted(set(self.folder.glob(f"*{_SUFFIX}")) - self._seen)
        self._seen.update(paths)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for path, rows in zip(
                paths, threads.map(lambda path: self._checked_rows(path, images), paths), strict=True
            ):
                for image, row in rows.items():
                    self._places.setdefault(image, (path, row))

    def read(self, images: Sequence[int], pinned: bool = False) -> Tensor:
        """Returns [images, rows, columns, channels]. Raises OSError if a shard has been removed."""
        maps = torch.empty(len(images), *self.shape, dtype=self.dtype, pin_memory=pinned)
        for image, buffer in zip(images, _as_bytes(maps), strict=True):
            path, row = self._places[image]
            with path.open("rb", buffering=0) as file:
                file.seek(row * self.bytes_per_image)
                if file.readinto(buffer) != self.bytes_per_image:
                    raise OSError(f"{path} has been cut short.")
        return maps

    @contextmanager
    def new_shard(self) -> Iterator[Callable[[Sequence[int], Tensor], None]]:
        """Gives a function that appends some images' maps. The shard appears whole at the end."""
        index, path = list[tuple[int, int]](), self.folder / f"{os.urandom(8).hex()}{_SUFFIX}"
        # No wait for the disk: what a power cut damages fails its checksum.
        with atomically(path, durable=False) as partial, partial.open("wb") as file:

            def append(images: Sequence[int], maps: Tensor) -> None:
                for image, content in zip(images, _as_bytes(maps), strict=True):
                    file.write(content.data)
                    index.append((image, xxhash.xxh3_64_intdigest(content.data, image)))

            yield append
            file.write(np.array(index, _INDEX_ENTRY).tobytes())
        self._seen.add(path)
        for row, (image, _) in enumerate(index):
            self._places.setdefault(image, (path, row))

    def _checked_rows(self, path: Path, images: set[int]) -> dict[int, int]:
        """Returns the rows that a shard has of these images, if all of those are intact."""
        with suppress(FileNotFoundError), path.open("rb") as file:  # another process may be removing shards
            count, rest = divmod(file.seek(0, os.SEEK_END), self.bytes_per_image + _INDEX_ENTRY.itemsize)
            file.seek(count * self.bytes_per_image)
            rows, intact, buffer = {}, count > 0 and rest == 0, bytearray(self.bytes_per_image)
            for row, (image, checksum) in enumerate(np.frombuffer(file.read(), _INDEX_ENTRY, count).tolist()):
                if intact and image in images:
                    file.seek(row * self.bytes_per_image)
                    file.readinto(buffer)
                    rows[image], intact = row, xxhash.xxh3_64_intdigest(buffer, image) == checksum
            if intact:
                return rows
            path.unlink()
        return {}


def _as_bytes(maps: Tensor) -> np.ndarray:
    return maps.flatten(1).view(torch.uint8).numpy()
