"""What makes a command start sooner."""

import gc
import os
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


def start_forkserver() -> None:
    """Workers are forked from a process that has imported everything, which it does while the jobs are checked."""
    import multiprocessing.forkserver

    multiprocessing.set_forkserver_preload(["ssd_lightning.cli.preload"])
    # It must import what we do. Left alone it looks in the current folder first, and may find a clone of this package.
    before = dict(os.environ)
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(path or "." for path in sys.path))
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        os.environ.clear()
        os.environ.update(before)
