"""A race answers a sweep's question with only the trainings that can change the answer."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ssd_lightning.config import without
from ssd_lightning.errors import UserError
from ssd_lightning.evaluation.racing import eliminated, may_overtake
from ssd_lightning.report.page import write_report
from ssd_lightning.report.study import Study, is_test_split
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.folder import Status
from ssd_lightning.settings import Fraction, Positive, component
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.sweep.plan import plan
from ssd_lightning.sweep.results import writing
from ssd_lightning.sweep.sweep import Sweep

_NO_LOGGER = {"_target_": "ssd_lightning.runs.loggers.Logger"}


@component
class Race:
    """Screens the variants, trains the contenders alone, and adds seeds while the winner can still change.

    Its decisions depend only on the runs of its earlier rounds, so the same command retraces them and resumes.

    Attributes:
        margin: No seeds are spent on a variant that is unlikely to beat the leader by more than this.
        minutes: No further round of seeds starts after this long.
    """

    margin: Fraction = 0.01
    minutes: Positive | None = None

    def run(self, jobs: list[Job], sweep: Sweep) -> None:
        if not all("optimizer" in job.config for job in jobs):
            raise UserError("hydra/sweeper=race is for trainings: remove it.")
        if any(job.config.get("joint") for job in jobs):
            raise UserError("A race screens jointly by itself, and then trains alone: remove joint=true.")
        if any(is_test_split(job.config["data"].get("val")) for job in jobs):
            raise UserError("A race chooses among variants, which the test split must not do: name another data.val.")
        deadline = time.monotonic() + 60 * (self.minutes or math.inf)
        sweep.check(jobs)
        if sweep.dry_run:
            sweep.console.print(_cost(jobs, sweep))
            return
        sweep.enrol(jobs)
        field = _entrants(jobs, sweep)
        field = _screen(field, sweep)
        field, reason = self._add_seeds(field, sweep, deadline)
        for entrant in field:
            entrant.leave(sweep, "skipped", f"Not needed by the race: {reason}.")

    def _add_seeds(self, field: list["_Entrant"], sweep: Sweep, deadline: float) -> tuple[list["_Entrant"], str]:
        """Trains in rounds. Returns the variants that are left, and why the race has ended."""
        undecided = field
        while True:
            seeds = _seeds_to_fill(sweep, field[0].seeds[0][0], len(undecided))
            sweep.console.print(f"Race: {len(field)} variants are left, and {len(undecided)} get another seed.")
            sweep.run([job for entrant in undecided for job in entrant.take_seeds(seeds)])
            field, undecided = self._compare(field, sweep)
            if len(field) < 2:
                return field, "one variant was left"
            if not undecided:
                return field, f"further seeds were unlikely to change the winner by more than {self.margin:g}"
            if time.monotonic() > deadline:
                return field, f"its {self.minutes:g} minutes were spent"

    def _compare(self, field: list["_Entrant"], sweep: Sweep) -> tuple[list["_Entrant"], list["_Entrant"]]:
        """Eliminates what cannot be the best. Returns the rest, and those of them that need another seed."""
        for entrant in field:
            if not entrant.all_finished(sweep):
                entrant.leave(sweep, "eliminated", "Eliminated by the race, because one of its runs did not finish.")
        field = [entrant for entrant in field if entrant.all_finished(sweep)]
        if len(field) < 2:
            return field, []
        study, variants = _study(sweep, {entrant: entrant.taken_jobs for entrant in field})
        undecided = field
        if study.noise:  # otherwise they cannot be compared, and get all their seeds
            field = _eliminate(field, study, variants, sweep, "after {seeds} of its seeds")
            replicates = [study.replicates(variants[entrant]) for entrant in field]
            undecided = [field[index] for index in may_overtake(study.noise, replicates, self.margin)]
        return field, [entrant for entrant in undecided if entrant.taken < len(entrant.seeds)]


class _Entrant:
    """A variant in a race.

    Attributes:
        seeds: Its jobs for each typed seed: one, or one for each fold.
        taken: How many of those seeds have been trained.
    """

    def __init__(self, seeds: list[list[Job]]) -> None:
        self.seeds = seeds
        self.taken = 0

    @property
    def taken_jobs(self) -> list[Job]:
        return [job for jobs in self.seeds[: self.taken] for job in jobs]

    def take_seeds(self, count: int) -> list[Job]:
        chosen = self.seeds[self.taken : self.taken + count]
        self.taken += len(chosen)
        return [job for jobs in chosen for job in jobs]

    def all_finished(self, sweep: Sweep) -> bool:
        return all(sweep.runs[job.identity].status == "finished" for job in self.taken_jobs)

    def leave(self, sweep: Sweep, status: Status, reason: str) -> None:
        """Ends the runs of the seeds that it has not been given."""
        sweep.dismiss([job for jobs in self.seeds[self.taken :] for job in jobs], status, reason)


def _entrants(jobs: Sequence[Job], sweep: Sweep) -> list[_Entrant]:
    """Groups the jobs into variants, as the report will."""
    runs = {sweep.runs[job.identity].folder: job for job in jobs}
    study = Study([sweep.out], [list(sweep.runs.values())])
    return [
        _Entrant([[runs[run.folder] for run in folds] for folds in variant.seeds.values()])
        for variant in study.variants
    ]


def _screen(field: list[_Entrant], sweep: Sweep) -> list[_Entrant]:
    """Trains jointly the variants that can share a backbone that trains. Returns those that may be the best."""
    groups = _joint_groups([entrant.seeds[0][0] for entrant in field], sweep)
    if not groups:
        return field
    seeds = _seeds_to_fill(sweep, field[0].seeds[0][0], len(groups))
    screened = [field[index] for index in sorted(index for group in groups for index in group)]
    jobs = {entrant: [_joint(job) for jobs in entrant.seeds[:seeds] for job in jobs] for entrant in screened}
    all_jobs = [job for own in jobs.values() for job in own]
    sweep.console.print(f"Race: screening {len(screened)} variants jointly.")
    with sweep.subsweep("screening") as screening:
        screening.enrol(all_jobs)
        screening.run(all_jobs)
        with writing(screening.out):
            write_report(Study([screening.out]), screening.out)

    # A variant that failed here, or that was left alone on its backbone, has no score that compares. It goes on.
    def is_joint(job: Job) -> bool:
        return screening.runs[job.identity].metrics.get("joint_heads", 1) > 1

    jobs = {entrant: own for entrant, own in jobs.items() if all(map(is_joint, own))}
    if len(jobs) < 2:
        return field
    study, variants = _study(screening, jobs)
    if not study.noise:
        return field
    kept = _eliminate(list(jobs), study, variants, sweep, "in the joint screening")
    return [entrant for entrant in field if entrant in kept or entrant not in jobs]


def _eliminate(
    field: list[_Entrant], study: Study, variants: dict[_Entrant, Variant], sweep: Sweep, when: str
) -> list[_Entrant]:
    """Ends the remaining runs of the variants that are not the best, and returns the others."""
    assert study.noise
    replicates = [replace(study.replicates(variants[each]), approximate=variants[each].joint) for each in field]
    losers = eliminated(study.noise, replicates)
    leader = study.scored[0]
    for entrant in (field[index] for index in losers):
        scores = f"it scored {variants[entrant].score:.3f} to the {leader.score:.3f} of {leader.name}"
        entrant.leave(sweep, "eliminated", f"Eliminated {when.format(seeds=entrant.taken)}: {scores}.")
    return [entrant for index, entrant in enumerate(field) if index not in losers]


def _study(sweep: Sweep, jobs: dict[_Entrant, list[Job]]) -> tuple[Study, dict[_Entrant, Variant]]:
    """Returns the study of these jobs' runs alone, and each entrant's variant in it."""
    runs = {entrant: [sweep.runs[job.identity] for job in own] for entrant, own in jobs.items()}
    study = Study([sweep.out], [[run for own in runs.values() for run in own]])
    by_folder: dict[Path, Variant] = {run.folder: variant for variant in study.variants for run in variant.runs}
    return study, {entrant: by_folder[own[0].folder] for entrant, own in runs.items()}


def _joint(job: Job) -> Job:
    config = job.config | {"joint": True, "logger": _NO_LOGGER}
    return replace(job, config=config, identity=job.provenance.identity(config))


def _joint_groups(jobs: Sequence[Job], sweep: Sweep) -> list[list[int]]:
    """Returns the indices of the jobs that would train on each backbone, where that is cheaper than training alone."""
    indices = [
        index
        for index, job in enumerate(jobs)
        if not job.config["backbone"].get("frozen") and job.config["trainer"]["precision"] != "16-mixed"
    ]
    groups = plan([_joint(jobs[index]).config for index in indices], sweep.executor.group_size)
    # With two heads, eliminating one would save no more than the screening costs.
    return [[indices[job] for training in group for job in training] for group in groups if len(group) > 2]


def _seeds_to_fill(sweep: Sweep, job: Job, groups: int) -> int:
    """Returns how many seeds of this many groups keep every device busy."""
    return max(1, sweep.executor.slots(job.config) // groups)


def _cost(jobs: Sequence[Job], sweep: Sweep) -> str:
    """Returns the least and the greatest cost of a race, in words."""

    def trainings(some: Sequence[Job]) -> int:
        return len({job.provenance.identity(without(job.config, "nms")) for job in some})

    first_seed = list({job.identity: job for job in jobs if job.config["seed"] == jobs[0].config["seed"]}.values())
    groups = _joint_groups(first_seed, sweep)
    screened = {index for group in groups for index in group}
    least = trainings([job for index, job in enumerate(first_seed) if index not in screened])
    least = least or len({job.config["data"].get("fold") for job in jobs})  # the winner's
    screening = f"{len(groups)} joint trainings to screen {len(screened)} runs, and then " if groups else ""
    return f"The race costs {screening}from {least} to {trainings(jobs)} trainings, which is the whole sweep."
