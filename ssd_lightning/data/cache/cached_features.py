"""One split's cached feature maps, read from their files or held in a GPU's memory."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ssd_lightning.data.cache.shards import ShardFolder
from ssd_lightning.structures import Batch, FeatureMaps

_SHARE_OF_FREE_MEMORY = 0.4  # the heads need the rest, and so may other trainings on the same GPU
_IMAGES_PER_UPLOAD = 64


class CachedFeatures:
    """Gives the cached feature maps of a split's images, by the images' indices.

    Args:
        shards: The folder of each feature map, by its index among the backbone's.
        image_hashes: The content hash of each image of the split.

    Attributes:
        on_device: Whether all the feature maps are held in a GPU's memory.
    """

    def __init__(self, shards: Mapping[int, ShardFolder], image_hashes: Sequence[int]) -> None:
        self.shards = shards
        self.image_hashes = image_hashes
        self.on_device = False
        self._device_tensors: dict[int, Tensor] = {}

    def read(self, indices: Sequence[int]) -> FeatureMaps | None:
        """Returns these images' feature maps, or None if a shard has been removed.

        If they are on a GPU, which a loader's processes cannot reach, it returns an empty dict for `fill_in` to fill.
        """
        if self.on_device:
            return {}
        hashes = [self.image_hashes[index] for index in indices]
        try:
            return {level: shards.read(hashes).permute(0, 3, 1, 2) for level, shards in self.shards.items()}
        except OSError:
            warnings.warn("Feature maps were removed from the cache, and are now computed from images.", stacklevel=1)
            return None

    def fill_in(self, batch: Batch) -> Batch:
        """Returns a loaded batch with its feature maps from the GPU's memory."""
        feature_maps = {}
        for level, tensor in self._device_tensors.items():
            rows = batch.targets.ids.to(tensor.device, non_blocking=True)
            feature_maps[level] = tensor.index_select(0, rows).permute(0, 3, 1, 2)
        return batch._replace(maps=feature_maps)

    def move_to(self, device: torch.device) -> None:
        """Loads all the feature maps into a CUDA device's memory, if they fit there easily."""
        free_bytes, _ = torch.cuda.mem_get_info(device)
        needed_bytes = len(self.image_hashes) * sum(shards.bytes_per_image for shards in self.shards.values())
        if needed_bytes <= _SHARE_OF_FREE_MEMORY * free_bytes:
            with suppress(OSError, torch.OutOfMemoryError):  # a shard was removed, or another process took the memory
                self._device_tensors = {level: self._upload(shards, device) for level, shards in self.shards.items()}
                self.on_device = True

    def free_device_memory(self) -> None:
        self._device_tensors = {}
        self.on_device = False

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the GPU's tensors when the data set is sent to a loader's process."""
        return vars(self) | {"_device_tensors": {}}

    def _upload(self, shards: ShardFolder, device: torch.device) -> Tensor:
        tensor = torch.empty(len(self.image_hashes), *shards.shape, dtype=shards.dtype, device=device)
        for start in range(0, len(self.image_hashes), _IMAGES_PER_UPLOAD):
            rows = slice(start, start + _IMAGES_PER_UPLOAD)
            tensor[rows].copy_(shards.read(self.image_hashes[rows], pinned=True), non_blocking=True)
        return tensor
