"""The feature cache on disk: a folder for each of a backbone's maps, with a few large files.

A file appears whole or not at all and never changes, and a reader that misses one computes its maps. So processes
share the cache, and any of it may be deleted at any time.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ssd_lightning.files import cache_folder

ABOUT = "about.txt"  # what a folder holds
LOCK = ".lock"  # the suffix of the files by which processes divide the filling
_LEFT_FREE = 2e9  # bytes of the disk, for checkpoints and everything else


class Entry(NamedTuple):
    used: float  # a file's date is that of its last use
    path: str
    size: int


class Shelf(NamedTuple):
    """One folder of the cache."""

    folder: Path
    about: str
    entries: list[Entry]


def feature_folder() -> Path:
    return cache_folder() / "features"


def shelves() -> list[Shelf]:
    found = []
    for folder in feature_folder().glob("*/"):
        about, entries = "unknown", []
        with suppress(FileNotFoundError):  # another process may be removing things
            for file in os.scandir(folder):
                with suppress(FileNotFoundError):
                    if file.name == ABOUT:
                        about = Path(file).read_text(encoding="utf-8")
                    elif not file.name.endswith(LOCK):
                        entries.append(Entry(file.stat().st_mtime, file.path, file.stat().st_size))
        found.append(Shelf(folder, about, entries))
    return found


def make_room(cap: float, wanted: dict[str, int], more: int = 0) -> bool:
    """Removes the files that were used longest ago, until the `wanted` ones and `more` bytes fit the cap and the disk.

    `wanted` has their sizes, by path. If they cannot fit, it removes nothing and returns False.
    """
    held = sorted(entry for shelf in shelves() for entry in shelf.entries)
    others = [entry for entry in held if entry.path not in wanted]
    room = min(cap, total(held) + shutil.disk_usage(feature_folder()).free - _LEFT_FREE) - sum(wanted.values()) - more
    if room < 0:
        return False
    excess = total(others) - room
    for entry in others:
        if excess > 0:
            Path(entry.path).unlink(missing_ok=True)
            excess -= entry.size
    return True


def total(entries: Collection[Entry]) -> int:
    return sum(entry.size for entry in entries)


def clear(held: Collection[Shelf]) -> None:
    for shelf in held:
        shutil.rmtree(shelf.folder, ignore_errors=True)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
