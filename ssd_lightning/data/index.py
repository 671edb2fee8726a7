"""The index: parsed labels and image checks, stored in the user's cache folder so that later commands skip them."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ssd_lightning.files import atomically, cache_folder, digest, file_digest

Arrays = dict[str, np.ndarray]
# Any change to this package's code invalidates the index.
_CODE_DIGEST = digest([file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])


def load_or_compute(key: object, input_digest: str, compute: Callable[[], Arrays]) -> Arrays:
    """Returns the arrays stored under `key`, first computing them unless they were made from the same input."""
    arrays = load(key)
    if arrays.pop("content", "") != input_digest:
        arrays = compute()
        save(key, arrays | {"content": np.array(input_digest)})
    return arrays


def content_digest(*parts: Any) -> str:
    """Returns a digest of some bytes or contiguous arrays."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
        hasher.update(b"\0")
    return hasher.hexdigest()


def load(key: object) -> Arrays:
    """Returns the arrays stored under `key`, or none if they are missing, damaged or made by other code."""
    with suppress(Exception), np.load(_path(key)) as arrays:
        if arrays["code"] == _CODE_DIGEST:
            return {name: arrays[name] for name in arrays if name != "code"}
    return {}


def save(key: object, arrays: Arrays) -> None:
    """Stores the arrays under `key`, unless the cache folder cannot be written."""
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path, os.urandom(4).hex(), durable=False) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, code=_CODE_DIGEST, **arrays)


def _path(key: object) -> Path:
    return cache_folder() / "index" / f"{digest(key)}.npz"
