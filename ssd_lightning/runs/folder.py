"""Run folders and group folders. They hold all the state of a sweep, so any process can carry on from them."""

import copy
import csv
import io
import json
import os
import secrets
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import TypeAdapter

from ssd_lightning.config import Config, label, without
from ssd_lightning.errors import UserError
from ssd_lightning.files import digest, read_json, write_json, write_text
from ssd_lightning.runs.provenance import Provenance, environment
from ssd_lightning.runs.source import PACKAGE

FORMAT = 2
Status = Literal["pending", "finished", "diverged", "failed", "stopped", "eliminated", "skipped"]
UNTRAINED_BY_A_RACE = ("eliminated", "skipped")  # its variant is not the best, or needed no further seed
Metrics = dict[str, float]


@dataclass
class Reuse:
    """The user's choice to keep using a finished run, although something that could change its result has changed.

    Attributes:
        identity: That of the run which was not trained because of it.
        code: The code that it counts as coming from.
        new_settings: The settings that did not exist when it was made, by dotted key.
        changes: What has changed, in words.
    """

    identity: str
    code: dict[str, str]
    new_settings: dict[str, Any]
    changes: str


@dataclass
class Run:
    """One run's folder, as its `run.json` describes it.

    Attributes:
        identity: Stands for the settings and the provenance.
        sweep: The name of the sweep that made it.
        swept: The values of the swept keys that it reads.
        group: The folder of the group that trains it, relative to its own.
        tracking_id: Its id in an experiment tracker.
        before: If it was promoted, the score of the run that it starts from.
        typed: The keys that its command gave a value. None in a run of format 1, which did not record them.
        choices: The name of the YAML file that was chosen for each config group, where that is known.
    """

    folder: Path
    identity: str
    sweep: str
    swept: dict[str, Any]
    status: Status = "pending"
    error: str = ""
    group: str = ""
    tracking_id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    before: float | None = None
    typed: list[str] | None = None
    choices: dict[str, Any] = field(default_factory=dict)
    reused: Reuse | None = None
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def read(cls, folder: Path) -> "Run":
        path = folder / "run.json"
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > FORMAT:
                found = f"{path} has format {content['format']}, and this version reads up to {FORMAT}"
                raise UserError(f"{found}: upgrade ssd_lightning.")
            if content["format"] == 1:
                content["provenance"] = _provenance_in_format_1(folder)
            return _RUN_VALIDATOR.validate_python(content | {"folder": folder})
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            raise damaged_file(path) from None

    def save(self) -> None:
        write_json(self.folder / "run.json", {"format": FORMAT} | without(asdict(self), "folder"))

    def write_config(self, config: Config) -> None:
        # Hydra would take ${...} in a path for an interpolation.
        write_text(
            self.folder / "config.yaml",
            yaml.safe_dump(config, sort_keys=False, allow_unicode=True).replace("${", "\\${"),
        )

    def end(self, status: Status, error: str = "") -> None:
        self.status, self.error = status, error
        self.save()

    def finish(self, metrics: Metrics) -> None:
        """Writes its results. The status comes last, so that a run that says it is finished has all its files."""
        self.write_metrics(metrics)
        self.write_environment(environment(self.config["trainer"]["accelerator"]))
        self.end("finished")

    @property
    def name(self) -> str:
        return " ".join(f"{key}={label(value)}" for key, value in self.swept.items()) or self.sweep

    @property
    def config(self) -> Config:
        path = self.folder / "config.yaml"
        try:
            config = _parse_config(path.read_text(encoding="utf-8"))
        except (OSError, ValueError, yaml.YAMLError):
            raise damaged_file(path) from None
        if not isinstance(config, dict) or not isinstance(config.get("data"), dict):
            raise damaged_file(path)
        return copy.deepcopy(config)

    @property
    def done(self) -> bool:
        """Whether it has finished, diverged or been stopped by the user, so that no command tries it again."""
        return self.status not in ("pending", "failed", *UNTRAINED_BY_A_RACE)

    @property
    def group_folder(self) -> Path | None:
        return (self.folder / self.group).resolve() if self.group else None

    @property
    def best(self) -> Path:
        return self.folder / "best.ckpt"

    @property
    def metrics(self) -> Metrics:
        return read_json(self.folder / "metrics.json") if self.status == "finished" else {}

    def write_environment(self, environment: Mapping[str, Any]) -> None:
        write_json(self.folder / "environment.json", environment)

    def write_metrics(self, metrics: Metrics) -> None:
        write_json(self.folder / "metrics.json", metrics)

    def write_history(self, history: Sequence[Metrics]) -> None:
        write_csv(self.folder / "history.csv", history)


@dataclass
class Group:
    """What one worker does: several trainings, each of which serves the runs that differ only in `nms`.

    Attributes:
        resumes: It goes on from what its folder holds.
        joining: The runs that a resuming group did not have before.
    """

    folder: Path
    trainings: list[list[Run]]
    resumes: bool = False
    joining: list[Run] = field(default_factory=list)

    @classmethod
    def new(cls, out: Path, trainings: list[list[Run]]) -> "Group":
        """Returns a group below a sweep's folder. A single run's folder holds its group's files itself."""
        runs = [run for training in trainings for run in training]
        alone = runs[0].folder == out
        return cls(out if alone else out / "groups" / digest([run.identity for run in runs]), trainings)

    @classmethod
    def read(cls, folder: Path) -> "Group":
        trainings = read_json(folder / "group.json")["trainings"]
        return cls(folder, [[Run.read((folder / run).resolve()) for run in training] for training in trainings])

    def save(self) -> None:
        """Writes the group, and points its runs at it. Unless it resumes, an earlier training's state is removed."""
        for stale in [self.progress] if self.resumes else [self.progress, self.last, self.trained]:
            stale.unlink(missing_ok=True)
        trainings = [[_relative(run.folder, self.folder) for run in training] for training in self.trainings]
        write_json(self.folder / "group.json", {"trainings": trainings})
        for run in self.runs:
            if not self.resumes or run in self.joining:
                run.group = _relative(self.folder, run.folder)
                run.save()

    def owns(self, run: Run) -> bool:
        """Returns whether the run still belongs to this group. After a failure it may have gone to another."""
        return run.group_folder == self.folder

    def waiting(self, runs: Sequence[Run]) -> list[Run]:
        """Returns those of the runs that this group has yet to finish."""
        return [run for run in runs if run.status == "pending" and self.owns(run)]

    def fail(self, error: str) -> None:
        for run in self.waiting(Group.read(self.folder).runs):
            run.end("failed", error)

    @property
    def runs(self) -> list[Run]:
        return [run for training in self.trainings for run in training]

    @property
    def out(self) -> Path:
        """The folder of its sweep, or of its run if that is alone."""
        return self.folder if self.folder == self.runs[0].folder else self.runs[0].folder.parent

    @property
    def last(self) -> Path:
        return self.folder / "last.ckpt"

    @property
    def trained(self) -> Path:
        """Exists once its training is over, and only scoring is left."""
        return self.folder / "trained"

    @property
    def progress(self) -> Path:
        return self.folder / "progress.json"


def new_out() -> Path:
    """Returns a new dated folder, for a command that was given no `out`."""
    return Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")


def damaged_file(path: Path) -> UserError:
    """Returns the error for one of a run's files that cannot be read."""
    state = "is damaged" if path.exists() else "is missing"
    return UserError(f"{path} {state}: restore it, or remove that run's folder and run its command again.")


_RUN_VALIDATOR = TypeAdapter(Run)


def _provenance_in_format_1(folder: Path) -> Provenance:
    """Returns what format 1 kept: one digest of the whole source, and the data's fingerprint."""
    if not (path := folder / "environment.json").exists():
        return Provenance()
    recorded = read_json(path)
    return Provenance(data=recorded.get("data", ""), code={PACKAGE: recorded["source"]})


@lru_cache(maxsize=8192)
def _parse_config(text: str) -> Any:
    """Parses a config once, although a command reads it several times."""
    return yaml.load(text.replace("\\${", "${"), yaml.CSafeLoader)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys([*columns, *(name for row in rows for name in row)])), lineterminator="\n"
    )
    writer.writerow({name: _as_text(name) for name in writer.fieldnames})
    writer.writerows({name: _as_text(value) for name, value in row.items()} for row in rows)
    write_text(path, text.getvalue())


def read_csv(path: Path) -> list[dict[str, Any]]:
    """Returns the rows that `write_csv` wrote, with numbers as numbers."""
    with path.open(encoding="utf-8", newline="") as file:
        return [{name: _as_value(cell) for name, cell in row.items() if cell} for row in csv.DictReader(file)]


def _as_value(cell: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell)
    return cell[1:] if _as_text(cell[1:]) == cell else cell


def _as_text(cell: Any) -> Any:
    """Escapes text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path, start)).as_posix()
