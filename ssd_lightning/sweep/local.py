"""Running groups on this machine, on as many at once as it has devices for."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from ssd_lightning.runs.config import Config
from ssd_lightning.runs.folder import Group
from ssd_lightning.settings import Count, checked
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.executor import Executor, retry_or_fail
from ssd_lightning.sweep.plan import assign
from ssd_lightning.sweep.worker import Failure, Work, local_rank


class LocalExecutor(Executor):
    """Runs each group in processes of its own.

    Args:
        workers: How many groups run at once without GPUs. They divide the cores, which changes the rounding.
    """

    @checked
    def __init__(self, group_size: Count = 16, workers: Count = 1) -> None:
        self.group_size, self.workers, self.machine = group_size, workers, Machine.local()

    def slots(self, config: Config) -> int:
        return len(self._devices(config)) // self._wanted(config)

    def run(self, work: Work, groups: Sequence[Group], out: Path) -> None:
        waiting, running = list(groups), list[_Worker]()
        try:
            while waiting or running:
                for worker in self._start(work, waiting, running):
                    waiting.remove(worker.group)
                    running.append(worker)
                wait([handle for worker in running for handle in worker.handles])
                for worker in [worker for worker in running if worker.poll()]:
                    running.remove(worker)
                    worker.kill()
                    if worker.failure:
                        waiting[:0] = retry_or_fail(worker.group, out, worker.failure)
        finally:
            for worker in running:
                worker.kill()

    def _start(self, work: Work, waiting: list[Group], running: list["_Worker"]) -> Iterator["_Worker"]:
        """Workers for the waiting groups that fit on the free devices, of the kind that the first needs."""
        queue = [(group, group.runs[0].config) for group in waiting]
        pool = self._devices(queue[0][1]) if queue else []
        queue = [(group, config) for group, config in queue if self._devices(config) == pool]
        free = [device for device in pool if not any(device in worker.devices for worker in running)]
        for place, devices in assign([self._wanted(config) for _, config in queue], free).items():
            group, config = queue[place]
            yield _Worker(work, group, config["trainer"], devices, len(pool))

    def _devices(self, config: Config) -> list[str]:
        on_gpus = config["trainer"]["accelerator"] == "cuda"
        return list(self.machine.gpus) if on_gpus else [f"cpu:{index}" for index in range(self.workers)]

    def _wanted(self, config: Config) -> int:
        return config["trainer"]["devices"] if config["trainer"]["accelerator"] == "cuda" else 1


class _Worker:
    """The processes of one group's ranks."""

    def __init__(self, work: Work, group: Group, trainer: Config, devices: list[str], all_devices: int) -> None:
        self.group, self.devices = group, devices
        self.failure: Failure | None = None
        self.processes, self.reports = [], []
        ranks = trainer["devices"]
        threads = max(1, torch.get_num_threads() * len(devices) // all_devices // ranks)
        environment = dict(os.environ)
        if trainer["accelerator"] == "cuda":
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        if ranks > 1:
            from lightning_fabric.plugins.environments.lightning import find_free_network_port

            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "NODE_RANK": "0"}
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        context = multiprocessing.get_context("forkserver")
        for rank in range(ranks):
            # With LOCAL_RANK set, Lightning takes the ranks as started, and does not run the command line again.
            own = environment | {"LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            report, sender = context.Pipe(duplex=False)
            process = context.Process(target=local_rank, args=(work, group.folder, own, threads, sender))
            process.start()
            sender.close()
            self.processes.append(process)
            self.reports.append(report)

    @property
    def handles(self) -> list[Any]:
        """What becomes ready when there is news of it."""
        return [*self.reports, *(process.sentinel for process in self.processes)]

    def poll(self) -> bool:
        """Whether it is over: every rank is done, or one has failed or died."""
        for process in self.processes:
            if process.exitcode is not None:
                how = signal.strsignal(-process.exitcode) if process.exitcode < 0 else f"exit status {process.exitcode}"
                error = (
                    f"Its worker died ({how}): run the command again, with a lower data.batch_size if memory ran out."
                )
                # One that the kernel kills for its memory dies in its first epoch, when a split loses nothing.
                self.failure = Failure(error, not self.group.last.exists())
                return True
        for report in [report for report in self.reports if report.poll()]:
            with suppress(EOFError):  # it has died, which its exit code is about to say
                self.failure = self.failure or report.recv()
                self.reports.remove(report)
        return bool(self.failure) or not self.reports

    def kill(self) -> None:
        """At any moment: every file that a worker writes is replaced whole."""
        for process in self.processes:
            with suppress(ProcessLookupError, PermissionError):
                assert process.pid
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in self.processes:
            process.join()
