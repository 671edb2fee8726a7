"""What has been read of a data set, kept in the user's cache folder so that the next command need not read it again."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ssd_lightning.files import atomically, cache_folder, digest, file_digest

Arrays = dict[str, np.ndarray]
_CODE = digest([file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])


def remembered(place: Any, content: str, read: Callable[[], Arrays]) -> Arrays:
    """What `read` gives. `place` says what it reads, and `content` is a digest of that."""
    held = recall(place)
    if held.pop("content", "") != content:
        held = read()
        keep(place, held | {"content": np.array(content)})
    return held


def content_of(*parts: Any) -> str:
    """A digest of some bytes or arrays."""
    total = xxhash.xxh3_128()
    for part in parts:
        total.update(part)
        total.update(b"\0")
    return total.hexdigest()


def recall(place: Any) -> Arrays:
    with suppress(Exception), np.load(_path(place)) as arrays:  # whatever is wrong with it, it is made anew
        if arrays["code"] == _CODE:
            return {name: arrays[name] for name in arrays if name != "code"}
    return {}


def keep(place: Any, arrays: Arrays) -> None:
    with suppress(OSError):
        (path := _path(place)).parent.mkdir(parents=True, exist_ok=True)
        with atomically(path, os.urandom(4).hex(), durable=False) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, code=_CODE, **arrays)


def _path(place: Any) -> Path:
    return cache_folder() / "index" / f"{digest(place)}.npz"
