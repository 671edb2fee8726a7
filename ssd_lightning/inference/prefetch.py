"""Running one stage of a pipeline in the background."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterator[T], depth: int = 8) -> Generator[T, None, None]:
    """Yields the same items, which a thread produces up to `depth` items before they are asked for."""
    thread = ThreadPoolExecutor(1)
    try:
        pending = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
