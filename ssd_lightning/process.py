"""Settings of a whole process. Only the command line and the workers use those that last."""

import gc
import logging
import multiprocessing.forkserver
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, whose search among the objects of torch and Lightning takes a third of start-up."""
    before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before + 100:  # otherwise there is little but garbage to keep
            gc.freeze()
        gc.enable()


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hides Lightning's tips and warnings, which are about choices that the user of a config did not make."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        for logger in levels:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level or logger.level)  # it has none before Lightning is imported


def start_forkserver() -> None:
    """Starts the process that forks the workers. It imports their libraries while the command checks its jobs."""
    multiprocessing.set_forkserver_preload(["ssd_lightning.preload"])
    # It must import what we do. Left alone it looks in the current folder first, and may find a clone of this package.
    before = dict(os.environ)
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(path or "." for path in sys.path))
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        os.environ.clear()
        os.environ.update(before)
