"""Keeps each checkpoint's exported graph in the user's cache folder, so that only its first use builds the network."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import xxhash

from ssd_lightning.files import atomically, cache_folder, digest

_MOST_BYTES = 1e9  # beyond this, the graphs that were used longest ago are removed
_PACKAGE = Path(__file__).parents[1]


def cached_graph(key: object, export: Callable[[], bytes]) -> bytes:
    """Returns what `export` gives, or what it gave before for the same `key` of plain data and the same code."""
    path = graph_folder() / digest(key, _code_version())
    with suppress(OSError):
        stored_hash, _, graph = path.read_bytes().partition(b"\n")
        if stored_hash.decode("latin-1") == _hash(graph):
            with suppress(OSError):  # the cache may be read-only
                path.touch()
            return graph
    graph = export()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path, os.urandom(4).hex(), durable=False) as partial:
            partial.write_bytes(f"{_hash(graph)}\n".encode() + graph)
        _remove_least_recently_used()
    return graph


def graph_folder() -> Path:
    return cache_folder() / "graphs"


def _hash(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def _code_version() -> list[str]:
    """Returns what identifies the code that builds and exports a network."""
    patterns = "*.py", "model/*.py", "inference/*.py", "training/losses.py"  # a loss chooses softmax or sigmoid
    sources = [path for pattern in patterns for path in _PACKAGE.glob(pattern)]
    return [*(_hash(path.read_bytes()) for path in sorted(sources)), *map(version, ("torch", "torchvision", "timm"))]


def _remove_least_recently_used() -> None:
    total = 0
    for path in sorted(graph_folder().iterdir(), key=lambda path: -path.stat().st_mtime):
        if total > _MOST_BYTES:
            path.unlink()
        else:
            total += path.stat().st_size
