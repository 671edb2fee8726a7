"""A worker does one group's work in a process of its own: one for each rank."""

import gc
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ssd_lightning.errors import UserError, describe
from ssd_lightning.hardware import is_out_of_memory, keep_freed_memory
from ssd_lightning.process import quiet_lightning
from ssd_lightning.runs.folder import Group

Work = Callable[..., None]


RELEASED = "released"  # what a rank reports once it has no more work for its device

# On a crowded GPU the libraries may fail to start without naming memory, a GPU in exclusive mode is "busy or
# unavailable", and the groups' loaders together may fill the shared memory.
_MAY_BE_CROWDED = re.compile("CUDA error|cuDNN|unable to find an engine|shared memory")


class Failure(NamedTuple):
    error: str
    divisible: bool  # half of the group may do better: it ran out of memory, or one member may be at fault
    needs_room: bool = False  # it may do better with no other process on its device


def attempt(work: Work, folder: Path, **options: Any) -> Failure | None:
    """Does a group's work, and returns how it failed, if it did."""
    group = Group.read(folder)
    try:
        with quiet_lightning():
            work(group, **options)
    except Exception as error:
        traceback.print_exc()
        if is_out_of_memory(error):
            return Failure(f"Memory ran out: lower data.batch_size. {describe(error)}", True, True)
        divisible = not isinstance(error, UserError) and not group.last.exists()
        return Failure(describe(error), divisible, bool(_MAY_BE_CROWDED.search(str(error))))
    return None


def local_rank(work: Work, folder: Path, environment: dict[str, str], threads: int, report: Any) -> None:
    """Runs one rank of a local worker. It sends `RELEASED` down the pipe `report`, and then the result of `attempt`."""
    os.setsid()  # so that its loaders and helpers can be killed with it
    threading.Thread(target=_die_with_the_command, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # its loaders start as they would in a program of its own
    torch.set_num_threads(threads)
    keep_freed_memory(unlimited=True)
    with (folder / "worker.log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)

    def release_device() -> None:
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()
        report.send(RELEASED)

    failure = attempt(work, folder, release_device=release_device)
    for stream_ in (sys.stdout, sys.stderr):
        stream_.flush()
    report.send(failure)
    threading.Event().wait()  # the command ends all the ranks together


def _die_with_the_command() -> None:
    command = multiprocessing.parent_process()
    assert command is not None
    command.join()
    os.killpg(0, signal.SIGKILL)
