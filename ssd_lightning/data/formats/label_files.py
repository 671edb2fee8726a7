"""Opening label files, and finding the splits that their folders name."""

import json
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ssd_lightning import limits
from ssd_lightning.data.index import Arrays, content_digest, load_or_compute
from ssd_lightning.data.layout import WHOLE_SET, folder_of, split_in_path
from ssd_lightning.errors import UserError

OTHER_SPLIT = "other"  # the name for labels that lie outside the splits of a data set that has some
_Parsed = TypeVar("_Parsed")


def read_bytes(path: str, max_bytes: int | None = None) -> bytes:
    """Returns a file's content, or its first `max_bytes`."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = os.fstat(file.fileno()).st_size
            return file.read(min(size, max_bytes or size))
    except OSError as error:
        raise _cannot_open(path, error) from None


@contextmanager
def memory_mapped(path: Path) -> Iterator[Any]:
    """Yields a file's content without reading it into memory."""
    try:
        with path.open("rb") as file:
            yield mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise _cannot_open(path, error) from None


def as_text(content: bytes) -> str:
    """Returns UTF-8, UTF-16 or UTF-32 as text, with U+FFFD for what is none of those."""
    return content.decode(json.detect_encoding(content), "replace")


def read_lines(path: str) -> list[str]:
    """Returns a text file's lines that are not blank, without the spaces around them."""
    return [line for line in map(str.strip, as_text(read_bytes(path)).splitlines()) if line]


def parse_each(
    paths: Sequence[str], contents: Iterable[bytes], parse: Callable[[str, bytes], _Parsed]
) -> Iterator[_Parsed]:
    """Yields each file as parsed. If any has an error, it ends by raising the first, with the number of others."""
    errors = []
    for path, content in zip(paths, contents, strict=True):
        try:
            yield parse(path, content)
        except UserError as error:
            errors.append(error.text)
    if errors:
        more = f" {len(errors) - 1:,} more label files have errors." if len(errors) > 1 else ""
        raise UserError(errors[0] + more)


def load_or_parse(key: object, paths: Sequence[str], parse: Callable[[list[bytes]], Arrays]) -> Arrays:
    """Returns what `parse` makes of the contents of these label files, from the index if none has changed."""
    contents = [read_bytes(path, limits.LABEL_BYTES + 1) for path in paths]
    for path, content in zip(paths, contents, strict=True):
        if len(content) > limits.LABEL_BYTES:
            limit = limits.LABEL_BYTES // 10**6
            raise UserError(f"{path} is past the limit of {limit} MB for one image's labels: remove it.")
    return load_or_compute(key, content_digest(os.fsencode("\0".join(paths)), *contents), lambda: parse(contents))


def by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for path in paths:
        folders[folder_of(path)].append(path)
    return dict(folders)


def files_of_format(paths: Iterable[str], is_of_format: Callable[[str], bool]) -> list[str]:
    """Returns the files that pass a test. A folder whose first files all fail it is not looked through."""
    folders = [files for files in by_folder(paths).values() if any(map(is_of_format, files[:20]))]
    return [path for files in folders for path in files if is_of_format(path)]


def splits_by_folder(root: Path, paths: Iterable[str], has_other_splits: bool = False) -> dict[str, list[str]]:
    """Returns the files of each split, where folders name the splits and each file belongs to one image."""
    folders = by_folder(paths)
    folder_splits = {folder: split_in_path(folder, root) for folder in folders}
    named_exactly = any(split_in_path(folder, root, exactly=True) for folder in folders)
    if len(set(folder_splits.values())) == 1 and not named_exactly:
        folder_splits = dict.fromkeys(folders)  # a lone folder called "blood test images" is not a test split
    default_split = OTHER_SPLIT if has_other_splits or any(folder_splits.values()) else WHOLE_SET
    splits: dict[str, list[str]] = defaultdict(list)
    for folder, split in folder_splits.items():
        splits[split or default_split] += folders[folder]
    return dict(splits)


def _cannot_open(path: str | Path, error: OSError) -> UserError:
    return UserError(f"{path} cannot be opened ({error.strerror}): restore it or remove it.")
