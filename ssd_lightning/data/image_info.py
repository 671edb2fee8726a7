"""Each image file's size, orientation and hashes. A file is inspected once, and again only when it changes."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash
from tqdm import tqdm

from ssd_lightning.data import index
from ssd_lightning.data.images import ImageTooLargeError, read_grey, read_header
from ssd_lightning.data.near_duplicates import perceptual_hash
from ssd_lightning.data.records import HASH_WORDS
from ssd_lightning.errors import UserError

IMAGE_INFO = np.dtype(
    [
        ("stamp", "u8"),  # changes when the file does; 0 if the file is missing
        ("size", "i8", 2),  # width and height as stored, before any EXIF rotation
        ("orientation", "i8"),
        ("content_hash", "u8"),
        ("perceptual_hash", "u8", HASH_WORDS),
        ("readable", "?"),
    ]
)
_IMAGES_PER_TASK = 256
_NO_HASH = np.zeros(HASH_WORDS, np.uint64)
_MIN_HASHED_SIDE = 32  # the fewest pixels a side that a perceptual hash needs


def inspect_images(paths: Sequence[bytes], index_key: object, decode: bool) -> np.ndarray:
    """Returns an `IMAGE_INFO` for each file. Without `decode`, only headers are read and there may be no hashes."""
    stamps = np.array([_stamp(path) for path in paths], dtype=np.uint64)
    info = np.zeros(len(paths), IMAGE_INFO)
    info["stamp"] = stamps

    stored = np.sort(index.load(index_key).get("info", np.zeros(1, IMAGE_INFO)), order="stamp", kind="stable")
    previous = stored[stored["stamp"].searchsorted(stamps).clip(max=len(stored) - 1)]
    up_to_date = previous["stamp"] == stamps
    if decode:
        up_to_date &= previous["content_hash"] > 0
    info[up_to_date] = previous[up_to_date]
    pending = np.flatnonzero(~up_to_date & (stamps > 0))
    if not len(pending):
        return info

    refresh_seconds = 0.2 if sys.stderr.isatty() else 30
    bar = tqdm(desc="Checking", total=len(pending), unit=" images", delay=5, leave=False, mininterval=refresh_seconds)

    def inspect_rows(rows: np.ndarray) -> None:
        for row in rows:
            info[row] = stamps[row], *_inspect(Path(os.fsdecode(paths[row])), decode)
        bar.update(len(rows))

    threads = ThreadPoolExecutor(torch.get_num_threads() if decode else 1)
    try:
        with bar:
            list(threads.map(inspect_rows, np.split(pending, range(_IMAGES_PER_TASK, len(pending), _IMAGES_PER_TASK))))
    finally:
        threads.shutdown(cancel_futures=True)
    index.save(index_key, {"info": info[stamps.argsort()]})
    return info


def _stamp(path: bytes) -> int:
    """Returns a number that changes whenever the file does (a write always changes ctime), or 0 if it is missing."""
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:
        return 0
    return hash((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)) % 2**64


def _inspect(path: Path, decode: bool) -> tuple[tuple[int, int], int, int, np.ndarray, bool]:
    """Returns the fields of `IMAGE_INFO` that follow the stamp."""
    try:
        if not decode:
            return *read_header(path), 0, _NO_HASH, True
        header, grey, reduction = read_grey(path, _MIN_HASHED_SIDE)
        width, height = header.size
        phash = perceptual_hash(grey, (width / reduction, height / reduction))
        content_hash = xxhash.xxh3_64_intdigest(path.read_bytes()) | 1  # always odd: see `signatures`
        return *header, content_hash, phash, True
    except ImageTooLargeError:
        raise
    except (UserError, OSError):
        return (0, 0), 1, 0, _NO_HASH, False
