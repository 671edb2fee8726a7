"""The feature cache on disk: its folders, their sizes, and eviction. This module does not import torch.

Each of a backbone's feature maps has a folder with a few large files. A file appears whole or not at all and never
changes, and a reader that misses one computes the feature maps itself. So processes can share the cache, and any part
of it may be deleted at any time.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ssd_lightning.files import cache_folder

DESCRIPTION_FILE = "about.txt"
LOCK_SUFFIX = ".lock"  # processes divide the work of filling the cache with these files
_RESERVED_DISK_BYTES = 2e9  # left free for checkpoints and everything else


class CacheFile(NamedTuple):
    """A file of the cache. Files sort by the time of their last use."""

    last_used: float
    path: str
    size: int


class CacheFolder(NamedTuple):
    """The folder of one of a backbone's feature maps."""

    path: Path
    description: str
    files: list[CacheFile]


def feature_folder() -> Path:
    """Returns the folder that holds the whole feature cache."""
    return cache_folder() / "features"


def list_folders() -> list[CacheFolder]:
    """Returns the cache's folders with their files."""
    folders = []
    for path in feature_folder().glob("*/"):
        description = "unknown"
        files = []
        with suppress(FileNotFoundError):  # another process may be removing the folder or its files
            for file in os.scandir(path):
                with suppress(FileNotFoundError):
                    if file.name == DESCRIPTION_FILE:
                        description = Path(file).read_text(encoding="utf-8")
                    elif not file.name.endswith(LOCK_SUFFIX):
                        files.append(CacheFile(file.stat().st_mtime, file.path, file.stat().st_size))
        folders.append(CacheFolder(path, description, files))
    return folders


def make_room(max_bytes: float, in_use: dict[str, int], new_bytes: int = 0) -> bool:
    """Evicts the least recently used files until the cache fits both `max_bytes` and the disk.

    Args:
        in_use: The sizes of the files that must stay, by path.
        new_bytes: The size of what is about to be written.

    Returns:
        False, with nothing removed, if the files in use and the new ones cannot fit.
    """
    files = sorted(file for folder in list_folders() for file in folder.files)
    evictable = [file for file in files if file.path not in in_use]
    disk_bytes = total_size(files) + shutil.disk_usage(feature_folder()).free - _RESERVED_DISK_BYTES
    room = min(max_bytes, disk_bytes) - sum(in_use.values()) - new_bytes
    if room < 0:
        return False
    excess = total_size(evictable) - room
    for file in evictable:
        if excess <= 0:
            break
        Path(file.path).unlink(missing_ok=True)
        excess -= file.size
    return True


def total_size(files: Collection[CacheFile]) -> int:
    return sum(file.size for file in files)


def clear(folders: Collection[CacheFolder]) -> None:
    for folder in folders:
        shutil.rmtree(folder.path, ignore_errors=True)


def format_size(size: float) -> str:
    """Returns a number of bytes in GB or MB, for a message."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
