"""Reading and writing files so that a reader never sees half of one."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from platformdirs import user_cache_path

from ssd_lightning.errors import UserError


@contextmanager
def atomically(path: Path, suffix: str = "partial", durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path whose file then replaces `path` whole. Concurrent writers need a `suffix` each.

    Args:
        durable: Wait until it is on the disk, so that it is whole after a power cut too.
    """
    partial = path.with_name(f".{path.name}.{suffix}")
    try:
        yield partial
        if durable:
            with partial.open("ab") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def replacing_by_name(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a path for one of a command's results, written `atomically` into a folder that is made if need be."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path, durable=durable) as partial:
            yield partial
    except OSError as error:
        raise UserError(f"Cannot write {path} ({error.strerror}): make room there, or choose another out.") from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    with replacing_by_name(path, durable) as partial, partial.open("wb") as file:
        yield file


def write_text(path: Path, text: str, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any, durable: bool = True) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n", durable)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise UserError(f"{path} is past the limit on nesting, of some hundreds of levels: export it again.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON ({error}): repair it or export it again.") from None


def digest(*parts: Any) -> str:
    """Returns a short hash of plain data."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:12]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    return user_cache_path("ssd_lightning")
