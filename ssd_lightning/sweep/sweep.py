"""One command's work in its `out` folder, under any sweeper and launcher."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ssd_lightning.config import Config, build, ranks
from ssd_lightning.errors import UserError, describe, listing
from ssd_lightning.report.page import write_report
from ssd_lightning.report.study import Study
from ssd_lightning.report.terminal import ranked_table
from ssd_lightning.runs.folder import UNTRAINED_BY_A_RACE, Group, Run, Status
from ssd_lightning.runs.loggers import sync_command
from ssd_lightning.runs.sweep_folder import SweepFolder
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.display import console, display
from ssd_lightning.sweep.enrolment import Enrolment
from ssd_lightning.sweep.executor import Executor
from ssd_lightning.sweep.jobs import Job, require_read
from ssd_lightning.sweep.plan import plan
from ssd_lightning.sweep.results import set_aside_foreign_table, write_results, writing
from ssd_lightning.sweep.resume import carry_over
from ssd_lightning.sweep.slurm import queued_job
from ssd_lightning.sweep.worker import attempt


class Sweep(ExitStack):
    """Checks, plans, runs and reports on a command's jobs. As a context, it holds the lock on `out`.

    Attributes:
        single: There is one job, without `-m`, and `out` is its run's folder.
        reuse: Whether runs from before a change of the code or the data may serve its jobs. See `Enrolment`.
        dry_run: It prints the plan, and writes nothing.
        runs: The runs of all its jobs so far, by the job's identity, in launch order.
    """

    def __init__(
        self, command: Command, executor: Executor, out: Path, single: bool, reuse: bool | None, dry_run: bool
    ) -> None:
        super().__init__()
        self.command, self.executor, self.out = command, executor, out
        self.single, self.reuse, self.dry_run = single, reuse, dry_run
        self.console = console()
        self.runs: dict[str, Run] = {}
        self._other_runs: list[Run] = []
        self._logger: Config | None = None

    def launch(self, jobs: list[Job]) -> list[Run]:
        """Checks a batch of jobs, does what is left of them, and returns each one's run."""
        self.check(jobs)
        if self.dry_run:
            self.print_plan(jobs)
            return []
        self.enrol(jobs)
        return self.run(jobs)

    def run(self, jobs: Sequence[Job]) -> list[Run]:
        """Does what is left of enrolled jobs, and returns each one's run."""
        try:
            self._run_groups(jobs)
        finally:
            self.runs = {identity: Run.read(run.folder) for identity, run in self.runs.items()}
            if not self.single:
                write_results(self.out)
        return [self.runs[job.identity] for job in jobs]

    def dismiss(self, jobs: Sequence[Job], status: Status, reason: str) -> None:
        """Ends the runs of enrolled jobs without training them. A run that has ended already stays as it is."""
        for run in (self.runs[job.identity] for job in jobs):
            if run.status == "pending":
                run.end(status, reason)

    def subsweep(self, name: str) -> "Sweep":
        """Returns a sweep in a subfolder, whose runs stay out of this one's table."""
        return Sweep(self.command, self.executor, self.out / name, False, self.reuse, self.dry_run)

    def report(self) -> bool:
        """Prints the results. Returns whether each run finished, or was left out by the user or a race."""
        runs, say = list(self.runs.values()), self.console.print
        if not runs:
            raise UserError("The sweeper planned no variants: check the hydra.sweeper settings.")
        for run in runs:
            if run.status not in ("finished", *UNTRAINED_BY_A_RACE):
                say(f"{run.name} {run.status}: {run.error}")
        if any(run.status == "failed" for run in runs):
            logs = sorted(self.out.glob("groups/*/worker.log"))
            if with_errors := [str(log) for log in logs if b"Traceback" in log.read_bytes()]:
                say(f"Tracebacks: {listing(with_errors, 3)}")
        if self.single and runs[0].status == "finished":
            say(*self.command.summary(runs[0]), f"Results: {self.out / 'metrics.json'}", sep="\n")
            if runs[0].reused:
                say(f"This run is reused from before {runs[0].reused.changes}.")
        elif not self.single:
            write_results(self.out)
            with writing(self.out):
                summary = write_report(study := Study([self.out]), self.out)
            say("", ranked_table(study, self.console), "", *summary.conclusion, sep="\n")
            say(f"Report: {self.out / 'report.html'}\nResults: {self.out / 'results.csv'}")
            if logger := build(self._logger, "logger"):
                logger.conclude(replace(summary, id=SweepFolder.read(self.out).tracking_id))
        for line in self.command.conclude():
            say(line)
        if command := sync_command(self.out):
            say(f"W&B logged offline. To upload: {command}")
        return all(run.status in ("finished", "stopped", *UNTRAINED_BY_A_RACE) for run in runs)

    def check(self, jobs: list[Job]) -> None:
        """Raises at the first mistake in any job, and writes nothing."""
        printed = len(self.command.notes)
        if not self.runs:
            require_read(jobs)
        self.command.check(jobs, self.executor.machine)
        for note in list(self.command.notes)[printed:]:
            self.console.print(note)

    def enrol(self, jobs: Sequence[Job]) -> None:
        """Gives checked jobs their run folders, or finds the ones that they have."""
        if not (jobs := [job for job in jobs if job.identity not in self.runs]):
            return
        if not self.runs:
            self._lock()
        enrolment = self._match(jobs)
        if self.single:
            enrolment.save()
        else:
            with writing(self.out):
                set_aside_foreign_table(self.out)
                enrolment.save()
        self.runs |= enrolment.runs
        self._logger = jobs[0].config.get("logger")

    def print_plan(self, jobs: Sequence[Job]) -> None:
        """Prints the groups that checked jobs would run in."""
        runs = list(self._match(jobs).runs.values())
        groups = self._plan(jobs, runs, [run for run in runs if not run.done])
        configs = {job.identity: job.config for job in jobs}
        self.console.print(_summary(jobs, groups))
        for number, group in enumerate(groups, start=1):
            config = configs.get(group.runs[0].identity) or group.runs[0].config
            trainer, at_once = config["trainer"], self.executor.at_once(config)
            devices = f"{ranks(config)} x {trainer['accelerator']} at {trainer['precision']}"
            self.console.print(f"Group {number}, on {devices}; {at_once} such at once:")
            for runs in group.trainings:
                self.console.print("  " + "; ".join(run.name for run in runs))

    def _run_groups(self, jobs: Sequence[Job]) -> None:
        runs = list({job.identity: self.runs[job.identity] for job in jobs}.values())
        groups = self._plan(jobs, runs, [run for run in runs if run.status == "pending"])
        remote = self.executor.machine.remote
        for group in groups:
            if not (job := queued_job(group.folder)):
                group.save()
            elif not remote:
                raise UserError(f"SLURM job {job} is working in out={self.out}: wait for it, or scancel it.")
        # A single run on one device stays in this process, where a debugger reaches it.
        in_process = self.command.in_process or (self.single and not remote and ranks(jobs[0].config) == 1)
        if not (in_process and groups):
            self.console.print(_summary(jobs, groups))
        with display(self.console, [run for group in groups for run in group.runs]):
            if in_process:
                for group in groups:
                    self._run_here(group)
            else:
                self.executor.run(self.command.work, groups, self.out)

    def _match(self, jobs: Sequence[Job]) -> Enrolment:
        enrolment = Enrolment(self.out, jobs, self.single, self.reuse, list(self.runs.values()))
        self._other_runs = enrolment.others
        for note in enrolment.notes:
            self.console.print(note)
        return enrolment

    def _plan(self, jobs: Sequence[Job], runs: Sequence[Run], left: Sequence[Run]) -> list[Group]:
        """Returns the groups that train those of the jobs' `runs` that are `left`."""
        configs = {job.identity: job.config for job in jobs}
        resumed, fresh = carry_over(left, [*runs, *self._other_runs], configs)
        layout = plan([configs[run.identity] for run in fresh], self.executor.group_size, self.executor.slots)
        return [
            *resumed,
            *(Group.new(self.out, [[fresh[i] for i in jobs] for jobs in group]) for group in layout),
        ]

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

    def _lock(self) -> None:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self.enter_context(FileLock(self.out / ".lock", timeout=0))
        except Timeout:
            raise UserError(f"Another command is using out={self.out}: wait for it, or choose another out.") from None
        except OSError as error:
            raise UserError(f"out={self.out} cannot be written ({error.strerror}): choose another folder.") from None


def _summary(jobs: Sequence[Job], groups: Sequence[Group]) -> str:
    runs = {job.identity for job in jobs}
    done = runs - {run.identity for group in groups for run in group.runs if not run.done}
    left = sum(len(group.trainings) for group in groups)
    work = "Trainings" if "optimizer" in jobs[0].config else "Evaluations"
    return f"Runs: {len(runs)}, of which done: {len(done)}. {work}: {left}. Groups: {len(groups)}."
