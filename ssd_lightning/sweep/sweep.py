"""One command's work in its `out` folder, under any sweeper and launcher."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from rich.console import Console

from ssd_lightning.errors import UserError, describe
from ssd_lightning.report.page import write_report
from ssd_lightning.report.study import Study
from ssd_lightning.report.terminal import ranked_table
from ssd_lightning.runs.config import build, ranks
from ssd_lightning.runs.folder import Group, Run
from ssd_lightning.runs.loggers import sync_command
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.display import display
from ssd_lightning.sweep.executor import Executor
from ssd_lightning.sweep.jobs import Job, require_read
from ssd_lightning.sweep.plan import plan
from ssd_lightning.sweep.results import list_runs, write_results, writing
from ssd_lightning.sweep.resume import carry_over
from ssd_lightning.sweep.slurm import queued_job
from ssd_lightning.sweep.worker import attempt

_RUN_FILES = ("run.json", "config.yaml", "metrics.json", "history.csv", "environment.json", "best.ckpt", "last.ckpt")


class Sweep(ExitStack):
    """As a context, it holds the lock on `out` from its first write on.

    Attributes:
        single: There is one job, without `-m`, and `out` is its run's folder.
        runs: All its variants so far, by identity, in launch order.
        keys: The swept keys.
    """

    def __init__(self, command: Command, executor: Executor, out: Path, single: bool, console: Console) -> None:
        super().__init__()
        self.command, self.executor, self.out, self.single, self.console = command, executor, out, single, console
        self.runs: dict[str, Run] = {}
        self.keys: list[str] = []
        self._locked = False

    def check(self, jobs: list[Job]) -> None:
        """Raises at the first mistake in any job, and writes nothing."""
        known = len(self.command.notes)
        if not self.runs:
            require_read(jobs)
        self.command.check(jobs, self.executor.machine)
        for note in list(self.command.notes)[known:]:
            self.console.print(note)

    def enrol(self, jobs: Sequence[Job]) -> None:
        """Gives checked jobs their run folders, or finds the ones that they have."""
        self._lock()
        for job in jobs:
            self.keys += [key for key in job.swept if key not in self.keys]
            if job.identity in self.runs:
                continue
            self.runs[job.identity] = run = self._run_for(job)
            # A run that is as it should be is left alone: a cluster's job may be writing to it.
            if run.status == "failed" or run.swept != job.swept or not (run.folder / "run.json").exists():
                run.swept = job.swept
                run.end(*(("pending", "") if run.status == "failed" else (run.status, run.error)))
            if run.status == "pending":
                run.write_config(job.config)
        if not self.single:
            list_runs(self.out, list(self.runs.values()), self.keys)

    def plan(self, jobs: Sequence[Job]) -> list[Group]:
        """The groups that are left to do for these jobs."""
        runs = {job.identity: self.runs.get(job.identity) or self._run_for(job) for job in jobs}
        configs = {job.identity: job.config for job in jobs}
        again = ("pending", "failed") if not self.runs else ("pending",)  # enrolling makes failed runs pending
        left = [run for run in runs.values() if run.status in again]
        resumed, fresh = carry_over(left, list(runs.values()), configs)
        layout = plan([configs[run.identity] for run in fresh], self.executor.group_size, self.executor.slots)
        return [
            *resumed,
            *(Group.new(self.out, [[fresh[i] for i in jobs] for jobs in group]) for group in layout),
        ]

    def describe(self, jobs: Sequence[Job]) -> None:
        """Prints the plan for checked jobs."""
        groups, configs = self.plan(jobs), {job.identity: job.config for job in jobs}
        self.console.print(_summary(jobs, groups))
        for number, group in enumerate(groups, start=1):
            config = next(configs[run.identity] for run in group.runs if run.identity in configs)
            trainer, slots = config["trainer"], self.executor.slots(config)
            devices = f"{ranks(config)} x {trainer['accelerator']} at {trainer['precision']}"
            self.console.print(f"Group {number}, on {devices}; {slots} such at once:")
            for runs in group.trainings:
                self.console.print("  " + "; ".join(run.name for run in runs))

    def run(self, jobs: Sequence[Job], here: bool = False) -> list[Run]:
        """Does what is left of enrolled jobs. `here` keeps work on one device in this process."""
        groups = self.plan(jobs)
        for group in groups:
            if not (job := queued_job(group.folder)):
                group.save()
            elif not self.executor.machine.remote:
                raise UserError(f"SLURM job {job} is working in out={self.out}: wait for it, or scancel it.")
        if not (here or self.command.light) or not groups:
            self.console.print(_summary(jobs, groups))
        try:
            with display(self.console, [run for group in groups for run in group.runs]):
                if self.command.light or (here and ranks(jobs[0].config) == 1):
                    for group in groups:
                        self._run_here(group)
                else:
                    self.executor.run(self.command.work, groups, self.out)
        finally:
            self.runs = {identity: Run.read(run.folder) for identity, run in self.runs.items()}
        return [self.runs[job.identity] for job in jobs]

    def write_results(self) -> None:
        if self.runs and not self.single:
            write_results(self.out)

    def report(self) -> bool:
        """Prints the results. Gives whether every run finished."""
        runs, say = list(self.runs.values()), self.console.print
        for run in runs:
            if run.status != "finished":
                say(f"{run.name} {run.status}: {run.error}")
        if self.single:
            say(*self.command.shown(runs[0]), f"Results: {self.out / 'metrics.json'}", sep="\n")
        else:
            with writing(self.out):
                summary = write_report(study := Study([self.out]), self.out)
            say("", ranked_table(study, self.console), "", *summary.conclusion, sep="\n")
            say(f"Report: {self.out / 'report.html'}\nResults: {self.out / 'results.csv'}")
            if logger := build(runs[0].config.get("logger"), "logger"):
                logger.conclude(summary)
        if command := sync_command(self.out):
            say(f"W&B logged offline. To upload: {command}")
        return all(run.status == "finished" for run in runs)

    def _run_here(self, group: Group) -> None:
        if not self.single:
            if failure := attempt(self.command.work, group.folder):
                group.fail(failure.error)
            return
        try:
            self.command.work(group)
        except Exception as error:
            with suppress(UserError):  # a full disk must not hide the first error
                group.fail(describe(error))
            raise

    def _run_for(self, job: Job) -> Run:
        if self.single:
            folder = self.out
            if any((folder / name).exists() for name in (*_RUN_FILES, "results.csv")) and not (
                (folder / "run.json").exists() and Run.read(folder).identity == job.identity
            ):
                raise UserError(f"out={folder} holds the results of other settings, data or code: choose another out.")
        else:
            if (self.out / "run.json").exists():
                raise UserError(f"out={self.out} is the folder of a single run: choose another out for a sweep.")
            folder = next(self.out.glob(f"*_{job.identity}"), self.out / job.folder_name)
        if (folder / "run.json").exists():
            return Run.read(folder)
        return Run(folder, job.identity, self.out.name, job.swept, before=job.before)

    def _lock(self) -> None:
        if self._locked:
            return
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self.enter_context(FileLock(self.out / ".lock", timeout=0))
        except Timeout:
            raise UserError(f"Another command is using out={self.out}: wait for it, or choose another out.") from None
        except OSError as error:
            raise UserError(f"out={self.out} cannot be written ({error.strerror}): choose another folder.") from None
        self._locked = True


def _summary(jobs: Sequence[Job], groups: Sequence[Group]) -> str:
    variants = {job.identity for job in jobs}
    done = variants - {run.identity for group in groups for run in group.runs}
    trainings = sum(len(group.trainings) for group in groups)
    return f"Variants: {len(variants)}, of which done: {len(done)}. Trainings: {trainings}. Groups: {len(groups)}."
