"""What image files say of themselves. Each is looked at once, and again when it changes."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import xxhash
from tqdm import tqdm

from ssd_lightning.data.images import TooLarge, read_header
from ssd_lightning.data.index import keep, recall
from ssd_lightning.data.near_duplicates import perceptual_hash
from ssd_lightning.data.records import HASH_WORDS
from ssd_lightning.errors import UserError

FACTS = np.dtype(
    [
        ("stamp", "u8"),
        ("size", "i8", 2),
        ("orientation", "i8"),
        ("content", "u8"),
        ("perceptual_hash", "u8", HASH_WORDS),
        ("readable", "?"),
    ]
)
_AT_ONCE = 256
_NO_HASH = np.zeros(HASH_WORDS, np.uint64)
_JPEG_START = b"\xff\xd8"
_DECODING_BY_REDUCTION = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 1: cv2.IMREAD_GRAYSCALE}
_HASHED_SIDE = 32  # the fewest pixels a side that a perceptual hash needs


def probe(paths: Sequence[bytes], place: Any, decode: bool) -> np.ndarray:
    """[N] `FACTS`. Unless they are decoded, only their headers are read, and they have no hashes."""
    facts = np.zeros(len(paths), FACTS)
    facts["stamp"] = stamps = np.array([_stamp(path) for path in paths], dtype=np.uint64)
    held = np.sort(recall(place).get("facts", np.zeros(1, FACTS)), order="stamp", kind="stable")
    old = held[held["stamp"].searchsorted(stamps).clip(max=len(held) - 1)]
    known = (old["stamp"] == stamps) & ((old["content"] > 0) | (not decode))
    facts[known] = old[known]
    if not len(todo := np.flatnonzero(~known & (stamps > 0))):
        return facts

    def look(rows: np.ndarray) -> None:
        for row in rows:
            facts[row] = stamps[row], *_look(Path(os.fsdecode(paths[row])), decode)
        bar.update(len(rows))

    shown = {"unit": " images", "delay": 5, "leave": False, "mininterval": 0.2 if sys.stderr.isatty() else 30}
    threads = ThreadPoolExecutor(torch.get_num_threads() if decode else 1)
    try:
        with tqdm(None, "Checking", len(todo), **shown) as bar:  # type: ignore[call-overload]
            list(threads.map(look, np.split(todo, range(_AT_ONCE, len(todo), _AT_ONCE))))
    finally:
        threads.shutdown(cancel_futures=True)
    keep(place, {"facts": facts[stamps.argsort()]})
    return facts


def _stamp(path: bytes) -> int:
    """A file's content cannot change and leave its ctime."""
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0
    return hash((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)) % 2**64


def _look(path: Path, decode: bool) -> tuple[tuple[int, int], int, int, np.ndarray, bool]:
    try:
        size, orientation = header = read_header(path)
        if not decode:
            return size, orientation, 0, _NO_HASH, True
        content = np.fromfile(path, np.uint8)
        # Only a JPEG is quicker to decode at a reduced size. OpenCV would shrink the others without smoothing them.
        most = min(size) // _HASHED_SIDE if content[:2].tobytes() == _JPEG_START else 1
        reduction = next(each for each in _DECODING_BY_REDUCTION if each <= max(most, 1))
        grey = cv2.imdecode(content, _DECODING_BY_REDUCTION[reduction])
        width, height = header.size
        picture = _NO_HASH if grey is None else perceptual_hash(grey, (width / reduction, height / reduction))
        return size, orientation, xxhash.xxh3_64_intdigest(content.data) | 1, picture, grey is not None
    except TooLarge:
        raise
    except (UserError, OSError, cv2.error):
        return (0, 0), 1, 0, _NO_HASH, False
