"""Starting, watching and ending the processes of one group on this machine."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ssd_lightning.process import start_forkserver
from ssd_lightning.runs.folder import Group
from ssd_lightning.sweep.devices import available_cores
from ssd_lightning.sweep.worker import RELEASED, Failure, Work, local_rank


class GroupProcesses:
    """One process for each rank of a group.

    Args:
        gpus: Their names for CUDA_VISIBLE_DEVICES, if it runs on GPUs.
        parts: The group gets one of this many parts of the machine's cores, for its threads and its loaders.
        timing_lock: The stem of the lock files by which the groups on one GPU pause while one measures its latency.
    """

    def __init__(
        self, work: Work, group: Group, ranks: int, gpus: Sequence[str], parts: int, timing_lock: Path | None
    ) -> None:
        self.group = group
        self.failure: Failure | None = None
        self._processes, self._reports, self._ranks_on_device = [], [], ranks
        threads = max(1, torch.get_num_threads() // parts // ranks)
        environment = dict(os.environ, SSD_CORES=str(max(1, available_cores() // parts // ranks)))
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if timing_lock:
            environment["SSD_TIMING_LOCK"] = str(timing_lock)
        if ranks > 1:
            from lightning_fabric.plugins.environments.lightning import find_free_network_port

            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "NODE_RANK": "0"}
            environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        start_forkserver()
        context = multiprocessing.get_context("forkserver")
        for rank in range(ranks):
            # With LOCAL_RANK set, Lightning takes the ranks as started, and does not run the command line again.
            own = environment | {"LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            report, sender = context.Pipe(duplex=False)
            process = context.Process(target=local_rank, args=(work, group.folder, own, threads, sender))
            with _main_module_hidden():
                process.start()
            sender.close()
            self._processes.append(process)
            self._reports.append(report)

    @property
    def handles(self) -> list[Any]:
        """What becomes ready when there is news of it."""
        return [*self._reports, *(process.sentinel for process in self._processes)]

    @property
    def released(self) -> bool:
        """Whether every rank has said that it has no more work for its device."""
        return self._ranks_on_device == 0

    def poll(self) -> bool:
        """Reads the ranks' reports. Returns whether it is over: every rank is done, or one has failed or died."""
        for process in self._processes:
            if process.exitcode is not None:
                how = signal.strsignal(-process.exitcode) if process.exitcode < 0 else f"exit status {process.exitcode}"
                error = (
                    f"Its worker died ({how}): run the command again, with a lower data.batch_size if memory ran out."
                )
                # One that the kernel kills for its memory dies in its first epoch, when a split loses nothing.
                self.failure = Failure(error, not self.group.last.exists(), process.exitcode == -signal.SIGKILL)
                return True
        for report in [report for report in self._reports if report.poll()]:
            with suppress(EOFError):  # it has died, which its exit code is about to say
                message = report.recv()
                if message == RELEASED:
                    self._ranks_on_device -= 1
                else:
                    self.failure = self.failure or message
                    self._reports.remove(report)
        return bool(self.failure) or not self._reports

    def kill(self) -> None:
        """Ends the processes. That is safe at any moment, since every file that a worker writes is replaced whole."""
        for process in self._processes:
            with suppress(ProcessLookupError, PermissionError):
                assert process.pid
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for process in self._processes:
            process.join()


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Keeps `multiprocessing` from running the user's script again in a worker, which would start the sweep again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
