"""Finds the runs that a command made earlier with other code, data or defaults, and says what has changed since."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ssd_lightning.config import Config, label
from ssd_lightning.errors import listing
from ssd_lightning.runs.differences import flat_settings
from ssd_lightning.runs.folder import Reuse, Run
from ssd_lightning.runs.provenance import PATH_KEYS, PATHS
from ssd_lightning.sweep.jobs import Job

# A run of format 1 did not record what was typed, so another value of a setting makes it another variant. These are
# the exceptions, whose defaults follow the hardware or the data.
_UNTYPED_IN_FORMAT_1 = (
    *("trainer.accelerator", "trainer.precision", "trainer.check_val_every_n_epoch"),
    *("nms.top", "nms.candidates"),
)
_FILES = {"data": "the data (its labels, images or splits)", "checkpoint": "the checkpoint's content"}


@dataclass
class Changes:
    """All that can make a job's result differ from that of an earlier run.

    Attributes:
        settings: The earlier and the present value of each setting that differs, by dotted key.
        new_settings: The settings that the earlier run did not have.
        files: Those of "data" and "checkpoint" that have other content.
        modules: Those that have other code. None if the earlier run did not record its modules.
    """

    settings: dict[str, tuple[Any, Any]]
    new_settings: dict[str, Any]
    files: list[str]
    modules: list[str] | None

    @classmethod
    def between(cls, run: Run, job: Job) -> "Changes":
        before, now = flat_settings(run.config), flat_settings(job.config)
        modules = run.provenance.changed_modules(job.provenance) if run.typed is not None else None
        files = run.provenance.changed_files(job.provenance)
        # A path counts only where it names other files. The earlier ones may be gone because they were moved.
        unknown = [name for name in PATHS if not getattr(run.provenance, name)]
        compared = [key for name in (*files, *unknown) for key in PATHS[name] if _may_exist(before.get(key))]
        changed = [key for key in before if before[key] != now.get(key) and (key not in PATH_KEYS or key in compared)]
        return cls(
            settings={key: (before[key], now.get(key)) for key in changed},
            new_settings={key: value for key, value in now.items() if key not in before},
            files=files,
            modules=modules,
        )

    def __len__(self) -> int:
        return len(self.settings) + len(self.files) + (self.modules != [])

    def __str__(self) -> str:
        """Returns a phrase such as "a change to the code of ssd_lightning.training.losses"."""
        parts = [f"{key} (from {label(before)} to {label(now)})" for key, (before, now) in self.settings.items()]
        if not self:
            parts += [f"{key} (now {label(value)})" for key, value in self.new_settings.items()]
        parts = [listing(parts)] if parts else []
        parts += [_FILES[name] for name in self.files]
        if self.modules is None:
            parts.append("the version of ssd_lightning")
        elif self.modules:
            parts.append(f"the code of {listing(self.modules)}")
        return f"a change to {' and to '.join(parts) or 'the order of the settings'}"


@dataclass
class Predecessor:
    """A run of the same variant as a job, from before these changes."""

    run: Run
    changes: Changes

    def reused_for(self, job: Job) -> Reuse:
        return Reuse(job.identity, job.provenance.code, self.changes.new_settings, str(self.changes))


def predecessors(jobs: Sequence[Job], runs: Sequence[Run]) -> dict[str, list[Predecessor]]:
    """Returns the earlier runs of each job's variant, by the job's identity, the least changed and latest first.

    A run that could be the predecessor of several jobs goes to the one that is closest to it.
    """
    found = [
        (job, Predecessor(run, changes))
        for job, run in _with_equal_swept_values(jobs, runs[::-1])
        if _is_same_variant(run, job, changes := Changes.between(run, job))
    ]
    by_job, taken = defaultdict(list), set()
    for job, predecessor in sorted(found, key=lambda pair: len(pair[1].changes)):
        if predecessor.run.identity not in taken:
            taken.add(predecessor.run.identity)
            by_job[job.identity].append(predecessor)
    return dict(by_job)


def _with_equal_swept_values(jobs: Sequence[Job], runs: Sequence[Run]) -> Iterator[tuple[Job, Run]]:
    """Yields the pairs that are worth comparing in full, which in a large sweep are few."""
    index: dict[tuple[str, ...], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        settings = flat_settings(run.config)
        keys = tuple(key for key in run.swept if key in settings and key not in PATH_KEYS)
        index[keys][_values(settings, keys)].append(run)
    for job in jobs if index else ():
        settings = flat_settings(job.config)
        for keys, by_values in index.items():
            for run in by_values.get(_values(settings, keys), []):
                yield job, run


def _values(settings: Config, keys: Sequence[str]) -> str:
    return json.dumps([settings.get(key) for key in keys])


def _is_same_variant(run: Run, job: Job, changes: Changes) -> bool:
    """Returns whether none of the settings that differ was the user's choice on the command line."""
    if run.typed is None:
        same_choices = all(key in _UNTYPED_IN_FORMAT_1 for key in changes.settings)
    else:
        same_choices = run.choices == job.choices
    # Each command has top-level keys of its own. A key that a later version added is off by default.
    same_command = not any((run.config | job.config)[key] for key in run.config.keys() ^ job.config.keys())
    typed = [*job.typed_keys, *(run.typed or ())]
    differing = [*changes.settings, *(key for key, value in changes.new_settings.items() if value is not None)]
    is_typed = any(f"{key}.".startswith(f"{name}.") for key in differing for name in typed if name not in job.choices)
    return same_command and same_choices and not is_typed


def _may_exist(path: object) -> bool:
    return path is None or Path(str(path)).exists()
