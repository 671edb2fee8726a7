"""A worker does one group's work in a process of its own: one for each rank."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ssd_lightning.errors import UserError, describe
from ssd_lightning.runs.folder import Group
from ssd_lightning.training.hardware import is_out_of_memory

Work = Callable[..., None]


class Failure(NamedTuple):
    error: str
    divisible: bool  # half of the group may do better: it ran out of memory, or one member may be at fault


def attempt(work: Work, folder: Path, **options: Any) -> Failure | None:
    """Does a group's work."""
    group = Group.read(folder)
    try:
        work(group, **options)
    except Exception as error:
        traceback.print_exc()
        if is_out_of_memory(error):
            return Failure(f"Memory ran out: lower data.batch_size. {describe(error)}", True)
        return Failure(describe(error), not isinstance(error, UserError) and not group.last.exists())
    return None


def local_rank(work: Work, folder: Path, environment: dict[str, str], threads: int, report: Any) -> None:
    """The entry point of a local worker. It sends what `attempt` gives down the pipe `report`."""
    os.setsid()  # so that its loaders and helpers can be killed with it
    threading.Thread(target=_die_with_the_command, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # its loaders start as they would in a program of its own
    torch.set_num_threads(threads)
    with (folder / "worker.log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    failure = attempt(work, folder)
    for stream_ in (sys.stdout, sys.stderr):
        stream_.flush()
    report.send(failure)
    threading.Event().wait()  # the command ends all the ranks together


def _die_with_the_command() -> None:
    command = multiprocessing.parent_process()
    assert command is not None
    command.join()
    os.killpg(0, signal.SIGKILL)
