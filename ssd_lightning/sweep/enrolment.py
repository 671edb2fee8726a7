"""Gives each job its run: one that `out` already has, or a new one."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from ssd_lightning.config import copied, leaves
from ssd_lightning.errors import UserError
from ssd_lightning.runs.differences import flat_settings
from ssd_lightning.runs.folder import UNTRAINED_BY_A_RACE, Run
from ssd_lightning.runs.provenance import PATHS
from ssd_lightning.runs.sweep_folder import SweepFolder, is_run_folder, run_folders
from ssd_lightning.sweep.changes import Changes, Predecessor, predecessors
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.sweep.resume import resumable_group
from ssd_lightning.sweep.slurm import queued_job

_RUN_FILES = ("config.yaml", "metrics.json", "history.csv", "best.ckpt", "last.ckpt", "results.csv", "sweep.json")


class Enrolment:
    """Matches a batch of checked jobs with the runs in `out`. Nothing is written before `save`.

    Args:
        single: There is one job, and `out` is its run's folder.
        reuse: Whether a run from before a change of the code or the data may serve a job. None: only where the user
            has said so before.
        taken: The runs of the command's earlier batches.

    Attributes:
        runs: Each job's run, by the job's identity.
        others: The runs in `out` that the command has not asked for.
        notes: What the user should know before anything trains.
    """

    def __init__(
        self, out: Path, jobs: Sequence[Job], single: bool, reuse: bool | None, taken: Sequence[Run] = ()
    ) -> None:
        self.out, self.single, self.reuse = out, single, reuse
        self.jobs = _distinct(jobs)
        self.folder = self._read_folder()
        self.notes: list[str] = []
        self._as_read = {run.folder: asdict(run) for run in self.folder.runs}
        self._taken = taken
        self._superseded: list[Run] = []

        self.runs = self._recorded_runs()
        self._handle_changes()
        if single and self.folder.runs and not self.runs:
            changes = Changes.between(self.folder.runs[0], self.jobs[0])
            raise UserError(f"out={out} holds the results of other settings, before {changes}: choose another out.")
        self.runs = {job.identity: self.runs.get(job.identity) or self._new_run(job) for job in self.jobs}
        in_use = {run.folder for run in (*taken, *self.runs.values(), *self._superseded)}
        self.others = [run for run in self.folder.runs if run.folder not in in_use]
        self._note_other_code()

    def save(self) -> None:
        """Writes the runs' folders, and the sweep's list of them."""
        for job in self.jobs:
            run = self.runs[job.identity]
            run.swept |= job.swept
            if self.single and not self.folder.runs:
                run.save()  # first, or a config.yaml that a killed command left would pass for the user's own
            if not run.done:
                run.status, run.error = "pending", ""
            if run.status == "pending" or not (run.folder / "config.yaml").exists():
                run.write_config(job.config)
            if run.identity == job.identity:
                run.typed = list(dict.fromkeys([*(run.typed or ()), *job.typed_keys]))
                run.choices = run.choices or job.choices
        for run in self._superseded:
            shutil.rmtree(run.folder)
            self.folder.runs.remove(run)
        for run in {run.folder: run for run in (*self.folder.runs, *self.runs.values())}.values():
            # A run that is as it should be is left alone: a cluster's job may be writing to it.
            if asdict(run) != self._as_read.get(run.folder):
                run.save()
        self._follow_moved_files()
        if not self.single:
            self.folder.add([*self._taken, *self.runs.values()])
            self.folder.save()

    def _read_folder(self) -> SweepFolder:
        if not self.single:
            if is_run_folder(self.out):
                raise UserError(f"out={self.out} is the folder of a single run: choose another out for a sweep.")
            return SweepFolder.read(self.out)
        if is_run_folder(self.out):
            return SweepFolder(self.out, [Run.read(self.out)])
        if (self.out / "sweep.json").exists() or run_folders(self.out):
            raise UserError(f"out={self.out} is the folder of a sweep: add -m to add to it, or choose another out.")
        if found := [name for name in _RUN_FILES if (self.out / name).exists()]:
            raise UserError(f"out={self.out} already has a {found[0]}, which would be replaced: choose another out.")
        return SweepFolder(self.out)

    def _recorded_runs(self) -> dict[str, Run]:
        """Returns the runs that have a job's identity, or that the user has chosen earlier to use in its place."""
        wanted = {job.identity for job in self.jobs}
        found = {run.identity: run for run in self.folder.runs if run.identity in wanted}
        for run in self.folder.runs:
            if run.reused and run.reused.identity != run.identity and {run.identity, run.reused.identity} & wanted:
                own_run = found.get(run.reused.identity)
                if self.reuse is False or run.identity in wanted or (own_run and own_run.done):
                    run.reused = None
                else:
                    found[run.reused.identity] = run
        return found

    def _handle_changes(self) -> None:
        """Deals with the jobs that are not done, and whose variant has a run from before some change."""
        in_use = {run.folder for run in (*self._taken, *self.runs.values())}
        left = [job for job in self.jobs if not (job.identity in self.runs and self.runs[job.identity].done)]
        earlier = predecessors(left, [run for run in self.folder.runs if run.folder not in in_use])
        resumable = self._resumable(earlier)
        affected: Counter[tuple[bool, str]] = Counter()
        for job in left:
            candidates = earlier.get(job.identity, [])
            own_run = self.runs.get(job.identity)
            usable = [each for each in candidates if each.run.done]
            if not (own_run and _has_started(own_run)):
                usable += [each for each in candidates if each.run.folder in resumable]
            if usable:
                affected[usable[0].run.done, str(usable[0].changes)] += 1
            if usable and self.reuse:
                self._reuse(usable[0], job)
                self._supersede([own_run] if own_run else [])
            elif candidates and self.single:
                remedy = "add reuse=true to keep using it, or choose another out" if usable else "choose another out"
                raise UserError(f"out={self.out} holds a run from before {candidates[0].changes}: {remedy}.")
            self._supersede([each.run for each in candidates if each.run is not self.runs.get(job.identity)])
        for (done, changes), count in affected.items():
            self.notes.append(self._note_on_change(count, "finished" if done else "interrupted", changes))

    def _resumable(self, earlier: dict[str, list[Predecessor]]) -> set[Path]:
        """Returns the folders of the interrupted runs that can go on under other code. A group goes on as a whole."""
        interrupted = {
            each.run.folder: each.run
            for candidates in earlier.values()
            for each in candidates[:1]
            if not each.run.done and not each.changes.files and not each.changes.settings
        }
        folders = {run.group_folder for run in interrupted.values() if run.group_folder}
        groups = [resumable_group(folder) for folder in folders if not queued_job(folder)]
        members = [{run.folder for run in group.runs} for group in groups if group]
        return {folder for folders in members if folders <= interrupted.keys() for folder in folders}

    def _reuse(self, predecessor: Predecessor, job: Job) -> None:
        self.runs[job.identity] = run = predecessor.run
        run.reused = predecessor.reused_for(job)
        if not run.done:  # the present code trains it from here on
            run.identity, run.provenance = job.identity, job.provenance

    def _supersede(self, runs: Sequence[Run]) -> None:
        """Marks for removal the runs that never started, which would otherwise stay pending for ever."""
        self._superseded += [
            run for run in runs if run.status in ("pending", *UNTRAINED_BY_A_RACE) and not _has_started(run)
        ]

    def _note_on_change(self, count: int, state: str, changes: str) -> str:
        runs, them = (f"1 {state} run", "it") if count == 1 else (f"{count} {state} runs", "them")
        found = f"out={self.out} holds {runs} from before {changes}."
        if self.reuse:
            return f"{found} Keeping {them}, marked as reused."
        return (
            f"{found} Starting {them} again in new folders; the old rows stay in the table. "
            f"To keep using {them} instead, stop this command and add reuse=true."
        )

    def _note_other_code(self) -> None:
        """Tells the user if the new runs join a table of runs from other code."""
        new = [job for job in self.jobs if not self.runs[job.identity].done]
        if self.notes or not new:
            return
        now = new[0].provenance
        versions = [(run, replace(now, code=run.reused.code) if run.reused else run.provenance) for run in self.others]
        if older := [run for run, version in versions if run.done and version.changed_modules(now)]:
            changes = replace(Changes.between(older[-1], new[0]), settings={}, files=[])
            self.notes.append(
                f"out={self.out} holds other runs from before {changes}. "
                "The table tells them from the new runs by its column code_version."
            )

    def _new_run(self, job: Job) -> Run:
        # A key that this command fixes still names the run, where earlier commands swept it.
        known = flat_settings(job.config) | job.choices
        swept = {key: known[key] for run in self.folder.runs for key in run.swept if key in known} | job.swept
        folder = self.out if self.single else self.out / replace(job, swept=swept).folder_name
        return Run(folder, job.identity, self.out.name, swept, before=job.before, provenance=job.provenance)

    def _follow_moved_files(self) -> None:
        """Points every run's config at the place where its data and its checkpoint are now."""
        for name, keys in PATHS.items():
            configs = {getattr(job.provenance, name): job.config for job in reversed(self.jobs)}
            for run in self.folder.runs:
                if (content := getattr(run.provenance, name)) and content in configs:
                    config = before = run.config
                    for key in set(keys).intersection(dict(leaves(configs[content])), dict(leaves(before))):
                        config = copied(configs[content], config, key)
                    if config != before:
                        run.write_config(config)


def _distinct(jobs: Sequence[Job]) -> list[Job]:
    """Returns the first job of each identity."""
    first: dict[str, Job] = {}
    for job in jobs:
        first.setdefault(job.identity, job)
    return list(first.values())


def _has_started(run: Run) -> bool:
    """Returns whether the run has finished an epoch, or a cluster's job is working on it."""
    group = run.group_folder
    return (run.folder / "history.csv").exists() or bool(
        group and ((group / "last.ckpt").exists() or queued_job(group))
    )
