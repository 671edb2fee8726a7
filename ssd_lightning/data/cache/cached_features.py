"""One split's cached feature maps, read from their files or held in a GPU's memory."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ssd_lightning.data.cache.shards import Shards
from ssd_lightning.structures import Batch, FeatureMaps

_SHARE_OF_FREE_MEMORY = 0.4  # the heads need the rest, and so may other groups on the same GPU
_UPLOADED_AT_ONCE = 64


class CachedFeatures:
    """`images` has the hash of each image of the split, and `shards` the files of each feature map that is read."""

    def __init__(self, shards: Mapping[int, Shards], images: Sequence[int]) -> None:
        self.shards, self.images = shards, images
        self.on_device = False
        self._resident: dict[int, Tensor] = {}

    def batch(self, indices: Sequence[int]) -> FeatureMaps | None:
        """Returns None if a shard has been removed, and nothing yet if they are on the device: see `fill_in`."""
        if self.on_device:
            return {}
        images = [self.images[index] for index in indices]
        try:
            return {place: shards.read(images).permute(0, 3, 1, 2) for place, shards in self.shards.items()}
        except OSError:
            warnings.warn("Maps were removed from the cache, and are now computed from the images.", stacklevel=1)
            return None

    def fill_in(self, batch: Batch) -> Batch:
        """Gives a loaded batch its maps from the device. A loader's own processes cannot reach them."""
        maps = {}
        for place, resident in self._resident.items():
            rows = batch.targets.ids.to(resident.device, non_blocking=True)
            maps[place] = resident.index_select(0, rows).permute(0, 3, 1, 2)
        return batch._replace(maps=maps)

    def move_to(self, device: torch.device) -> None:
        """Holds all the maps in a CUDA device's memory, if they fit there easily."""
        free, _ = torch.cuda.mem_get_info(device)
        size = len(self.images) * sum(shards.bytes_per_image for shards in self.shards.values())
        if size <= _SHARE_OF_FREE_MEMORY * free:
            with suppress(OSError, torch.OutOfMemoryError):  # a shard was removed, or another process took the memory
                self._resident = {place: self._uploaded(shards, device) for place, shards in self.shards.items()}
                self.on_device = True

    def leave_device(self) -> None:
        self._resident, self.on_device = {}, False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_resident": {}}

    def _uploaded(self, shards: Shards, device: torch.device) -> Tensor:
        maps = torch.empty(len(self.images), *shards.shape, dtype=shards.dtype, device=device)
        for start in range(0, len(self.images), _UPLOADED_AT_ONCE):
            rows = slice(start, start + _UPLOADED_AT_ONCE)
            maps[rows].copy_(shards.read(self.images[rows], pinned=True), non_blocking=True)
        return maps
