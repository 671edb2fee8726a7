"""Running groups on this machine, as many at once as its devices have room for."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Literal

from ssd_lightning.config import Config
from ssd_lightning.runs.folder import Group
from ssd_lightning.settings import Count, checked
from ssd_lightning.sweep.devices import Machine, available_cores
from ssd_lightning.sweep.executor import Executor, retry_or_fail
from ssd_lightning.sweep.processes import GroupProcesses
from ssd_lightning.sweep.worker import Work

_CORES_FOR_A_GROUP, _MOST_ON_A_GPU = 4, 4
_HOST = "host"  # the one device of the groups that do not run on CUDA


@dataclass(eq=False)
class _Task:
    """A group that waits for devices, or runs on them.

    Attributes:
        trainer: Its `trainer` settings.
        alone: It needs devices on which no other group has a process.
        shared: Another group has had a process on one of its devices while it ran.
    """

    group: Group
    trainer: Config
    alone: bool = False
    shared: bool = False
    devices: Sequence[str] = ()

    @property
    def on_gpus(self) -> bool:
        return self.trainer["accelerator"] == "cuda"

    @property
    def exclusive(self) -> bool:
        """Whether no other group may compute on its devices. Under DDP, a rank that is held up holds up the rest."""
        return self.alone or (self.on_gpus and self.trainer["devices"] > 1)


_Running = dict[_Task, GroupProcesses]


class LocalExecutor(Executor):
    """Runs each group in processes of its own.

    Args:
        workers: How many groups run at once on each GPU or, without GPUs, on the CPU. They divide the cores, which
            changes the rounding on a CPU. "auto" is 1 on a CPU. On GPUs it is one for every four of a GPU's share of
            the cores, and at most four.
    """

    @checked
    def __init__(self, group_size: Count = 16, workers: Count | Literal["auto"] = "auto") -> None:
        self.group_size, self.workers, self.machine = group_size, workers, Machine.local()
        self._places_lost = 0

    def slots(self, config: Config) -> int:
        trainer = config["trainer"]
        if trainer["accelerator"] == "cuda":
            return len(self.machine.gpus) // trainer["devices"]
        return self._places(on_gpus=False)

    def at_once(self, config: Config) -> int:
        return self._at_once(config["trainer"])

    def run(self, work: Work, groups: Sequence[Group], out: Path) -> None:
        waiting = [_Task(group, group.runs[0].config["trainer"]) for group in groups]
        running: _Running = {}
        with tempfile.TemporaryDirectory(prefix="ssd-") as locks:
            try:
                while waiting or running:
                    self._start(work, waiting, running, Path(locks))
                    wait([handle for processes in running.values() for handle in processes.handles])
                    for task in [task for task, processes in running.items() if processes.poll()]:
                        processes = running.pop(task)
                        processes.kill()
                        waiting[:0] = self._retries(task, processes, out)
            finally:
                for processes in running.values():
                    processes.kill()

    def _start(self, work: Work, waiting: list[_Task], running: _Running, locks: Path) -> None:
        """Starts each waiting group that there is room for."""
        unfinished = len(waiting) + sum(not processes.released for processes in running.values())
        for task in list(waiting):
            wanted = task.trainer["devices"] if task.on_gpus else 1
            devices = self._devices_with_room(task, running)[:wanted]
            if len(devices) < wanted:
                continue
            task.devices = devices
            for other in running:
                if set(other.devices) & set(devices):
                    task.shared = other.shared = True
            # On a CPU the number of threads decides the rounding, so it must not depend on what else is left to do.
            parts = min(self._at_once(task.trainer), unfinished) if task.on_gpus else self._at_once(task.trainer)
            gpus = devices if task.on_gpus else []
            lock = locks / str(self.machine.gpus.index(gpus[0])) if gpus and not task.exclusive else None
            running[task] = GroupProcesses(work, task.group, task.trainer["devices"], gpus, parts, lock)
            waiting.remove(task)

    def _devices_with_room(self, task: _Task, running: _Running) -> list[str]:
        """Returns the devices that can take this group now, the least busy first."""
        places = max(1, self._places(task.on_gpus) - self._places_lost)
        load = {}
        for device in self.machine.gpus if task.on_gpus else [_HOST]:
            present = [other for other in running if device in other.devices]
            # A group that has released its GPU only writes files, but its CUDA context still takes some memory.
            computing = [other for other in present if not (other.on_gpus and running[other].released)]
            if task.alone or any(other.alone for other in computing):
                has_room = not present
            elif task.exclusive or any(other.exclusive for other in computing):
                has_room = not computing
            else:
                has_room = len(computing) < places
            if has_room and len(present) < 2 * places:
                load[device] = len(computing), len(present)
        return sorted(load, key=load.__getitem__)

    def _retries(self, task: _Task, processes: GroupProcesses, out: Path) -> Iterator[_Task]:
        """Yields what to run in place of a group that has ended."""
        if not (failure := processes.failure):
            return
        if failure.needs_room and task.shared and not task.alone:
            self._places_lost += 1  # the groups that wait are likely to be as large
            yield _Task(task.group, task.trainer, alone=True)  # it resumes from its last epoch
        else:
            for half in retry_or_fail(task.group, out, failure):
                yield _Task(half, task.trainer, alone=failure.needs_room)

    def _places(self, on_gpus: bool) -> int:
        """Returns how many groups may compute on one device."""
        if self.workers != "auto":
            return self.workers
        if not on_gpus:
            return 1
        return max(1, min(_MOST_ON_A_GPU, available_cores() // len(self.machine.gpus) // _CORES_FOR_A_GROUP))

    def _at_once(self, trainer: Config) -> int:
        if trainer["accelerator"] != "cuda":
            return self._places(on_gpus=False)
        if trainer["devices"] > 1:
            return len(self.machine.gpus) // trainer["devices"]
        return len(self.machine.gpus) * self._places(on_gpus=True)
