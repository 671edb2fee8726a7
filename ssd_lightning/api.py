"""Sweeps from Python. The command line runs its jobs through `run_command` too."""

from collections.abc import Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from statistics import fmean

from ssd_lightning.composition.composer import Composer
from ssd_lightning.composition.overrides import quoted
from ssd_lightning.composition.plugins import PluginExecutor, run_sweeper
from ssd_lightning.config import build
from ssd_lightning.errors import UserError
from ssd_lightning.process import quiet_lightning
from ssd_lightning.report.study import Study
from ssd_lightning.runs.folder import Run
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.executor import Executor
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.sweep.local import LocalExecutor
from ssd_lightning.sweep.sweep import Sweep

StrPath = str | PathLike[str]


def run_sweep(overrides: Sequence[str], out: StrPath | None = None, config_dir: StrPath | None = None) -> Study:
    """Trains every variant that `out` does not hold yet, as `ssd train -m` does, and returns the study of all.

    A variant that fails raises nothing: its row has its status.

    Args:
        overrides: The command's KEY=VALUE arguments, such as `["data.root=pets", "anchors.k=1,4"]`.
        out: The sweep's folder. By default, a new one under `outputs/`.
        config_dir: A folder with further choices of the config groups.

    Raises:
        UserError: A setting or a file is wrong. Every variant is checked before any trains.
    """
    from ssd_lightning.commands.train import Train  # imports Lightning, which `load_sweep` does without

    if isinstance(overrides, str):
        raise UserError(f"run_sweep takes a list with a string for each setting: write {overrides.split()}.")
    overrides = [*overrides, f"out={quoted(str(Path(out)))}"] if out else overrides
    composer = Composer("train", overrides, multirun=True, config_dir=Path(config_dir) if config_dir else None)
    run_command(Train(), composer)
    if composer.flag("dry_run"):
        raise UserError("dry_run=true has printed the plan, and leaves no study to return: remove it to train.")
    return load_sweep(composer.out)


def load_sweep(folder: StrPath, monitor: str | None = None, baseline: int | None = None) -> Study:
    """Returns the study of an earlier sweep's folder. It needs neither the data nor a GPU.

    Args:
        monitor: Another metric to rank by, such as `map_75` or `ap_50/dog`.
        baseline: The number of the row that the others are compared with.
    """
    return Study([Path(folder)], monitor=monitor, baseline=baseline)


def run_command(command: Command, composer: Composer) -> bool:
    """Checks, runs and reports on a command's jobs. Returns whether every run finished or was stopped by the user."""
    single, reuse, dry_run = not composer.multirun, composer.flag("reuse"), bool(composer.flag("dry_run"))
    with quiet_lightning(), Sweep(command, _executor(composer), composer.out, single, reuse, dry_run) as sweep:

        def jobs_of(overrides: Sequence[str]) -> list[Job]:
            job = composer.job(overrides, command)
            return [job] if single else job.for_each_fold()

        def score(batch: Sequence[Sequence[str]]) -> list[float]:
            trials = [jobs_of(overrides) for overrides in batch]
            runs = iter(sweep.launch([job for jobs in trials for job in jobs]))
            if dry_run:
                raise UserError("dry_run=true stops a search after its first batch: remove it to train.")
            return [fmean(map(_score, islice(runs, len(jobs)))) for jobs in trials]

        with composer.calling_callbacks():
            if composer.searches:
                run_sweeper(composer.context, composer.master, composer.typed, score)
            else:
                jobs = [job for overrides in composer.grid() for job in jobs_of(overrides)]
                if sweeper := composer.own_sweeper():
                    sweeper.run(jobs, sweep)
                else:
                    sweep.launch(jobs)
        return dry_run or sweep.report()


def _score(run: Run) -> float:
    """Returns what a search maximises. A run that did not finish scores as one that detects nothing."""
    return run.metrics.get(run.config.get("monitor", ""), 0.0)


def _executor(composer: Composer) -> Executor:
    launcher = composer.setting("hydra.launcher")
    if launcher["_target_"].startswith("ssd_lightning."):
        return build(launcher, "hydra.launcher")
    return PluginExecutor(composer.context, composer.master) if composer.multirun else LocalExecutor()
