import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """torch and Lightning make a million lasting objects. Looking for garbage among them takes a third of start-up."""
    before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before + 100:  # otherwise there is little but garbage to keep
            gc.freeze()
        gc.enable()
