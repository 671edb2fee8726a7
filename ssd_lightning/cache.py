"""The feature cache on disk: a folder for each of a backbone's maps, with a file for each image.

A file appears whole or not at all and never changes, and a reader that misses one computes it. So processes share
the cache without locks, and any of it may be deleted at any time.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ssd_lightning.files import cache_folder

ABOUT = "about.txt"  # what a folder holds; its date is that of the last use
_LEFT_FREE = 2e9  # bytes of the disk, for checkpoints and everything else


@dataclass
class Shelf:
    """One folder of the cache."""

    folder: Path
    about: str
    used: float
    files: dict[str, int]  # their sizes, by path


def feature_folder() -> Path:
    return cache_folder() / "features"


def shelves() -> list[Shelf]:
    """The least recently used first."""
    found = []
    for folder in feature_folder().glob("*/"):
        shelf = Shelf(folder, "unknown", 0, {})
        found.append(shelf)
        with suppress(FileNotFoundError):  # another process may be removing it
            for entry in os.scandir(folder):
                with suppress(FileNotFoundError):
                    shelf.files[entry.path] = entry.stat().st_size
            shelf.files.pop(str(folder / ABOUT), None)
            shelf.about, shelf.used = (folder / ABOUT).read_text(encoding="utf-8"), (folder / ABOUT).stat().st_mtime
    return sorted(found, key=lambda shelf: shelf.used)


def make_room(cap: float, wanted: dict[str, int]) -> bool:
    """Removes other files until the `wanted` ones, with their sizes, fit under the cap and on the disk.

    If they cannot, it removes nothing and gives False.
    """
    held = shelves()
    others = {path: size for shelf in held for path, size in shelf.files.items() if path not in wanted}
    total = sum(size for shelf in held for size in shelf.files.values())
    room = min(cap, total + shutil.disk_usage(feature_folder()).free - _LEFT_FREE) - sum(wanted.values())
    if room < 0:
        return False
    excess = sum(others.values()) - room
    for path, size in others.items():
        if excess <= 0:
            break
        Path(path).unlink(missing_ok=True)
        excess -= size
    return True


def clear(held: Collection[Shelf]) -> None:
    for shelf in held:
        shutil.rmtree(shelf.folder, ignore_errors=True)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
