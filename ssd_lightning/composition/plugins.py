"""Runs Hydra's own sweeper and launcher plugins, such as Optuna's sweeper and joblib's launcher."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from ssd_lightning.config import Config, ranks
from ssd_lightning.hardware import keep_freed_memory
from ssd_lightning.runs.folder import Group
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.executor import Executor
from ssd_lightning.sweep.local import LocalExecutor
from ssd_lightning.sweep.worker import Work, attempt

Launch = Callable[[Sequence[Sequence[str]]], list[float]]  # from each job's overrides to its score


def run_sweeper(context: HydraContext, master: DictConfig, overrides: list[str], launch: Launch) -> None:
    """Runs the sweeper that `master` names. It hands each batch of jobs to `launch`."""
    config = copy.deepcopy(master)
    config.hydra.launcher = {"_target_": "hydra_plugins.ssd_lightning_sweep.BatchLauncher"}
    Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=launch, config=config).sweep(overrides)


class PluginExecutor(Executor):
    """Runs each training as one job of the launcher that `master` names."""

    group_size = 1

    def __init__(self, context: HydraContext, master: DictConfig) -> None:
        self._context, self._master = context, master
        launcher = master.hydra.launcher
        if "Slurm" in launcher._target_:
            has_gpus = any(launcher.get(key) for key in ("gpus_per_node", "gpus_per_task", "gres"))
            self.machine = Machine("cuda" if has_gpus else "cpu", remote=True)
        else:
            self.machine = Machine.local()

    def slots(self, config: Config) -> int:
        return 1

    def run(self, work: Work, groups: Sequence[Group], out: Path) -> None:
        if not groups:
            return
        task = partial(_run_group, work, [group.folder for group in groups], out, os.getpid())
        launcher = Plugins.instance().instantiate_launcher(self._context, task, self._master)
        for job in launcher.launch([[f"++group={index}"] for index in range(len(groups))], initial_job_idx=0):
            job.return_value  # noqa: B018 (this raises the error of a job that could not record it)


def _run_group(work: Work, folders: list[Path], out: Path, command_pid: int, config: DictConfig) -> None:
    """Runs the group that a launcher's job stands for. The launcher may call this in another process."""
    if os.getpid() != command_pid:
        keep_freed_memory(unlimited=True)
    group = Group.read(folders[config.group])
    if ranks(group.runs[0].config) > 1:
        LocalExecutor().run(work, [group], out)
    elif failure := attempt(work, group.folder):
        group.fail(failure.error)
