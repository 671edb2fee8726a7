"""A sweep's folder, which holds the runs of every command that had it as its `out`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ssd_lightning.errors import UserError
from ssd_lightning.files import read_json, write_json
from ssd_lightning.runs.differences import distinguishing_values
from ssd_lightning.runs.folder import FORMAT, Run


@dataclass
class SweepFolder:
    """The runs in a sweep's folder, in the order that its `sweep.json` gives them.

    Attributes:
        runs: All of them, in launch order.
        latest: The folder names of those that the latest command asked for.
        tracking_id: The id of the sweep's summary in an experiment tracker.
    """

    folder: Path
    runs: list[Run] = field(default_factory=list)
    latest: list[str] = field(default_factory=list)
    tracking_id: str = ""

    @classmethod
    def read(cls, folder: Path) -> "SweepFolder":
        """Finds the runs that `sweep.json` does not list too: in format 1 it listed only the latest command's."""
        path = folder / "sweep.json"
        index: Any = read_json(path) if path.exists() else {"runs": []}
        if not _is_index(index):
            raise UserError(f"{path} is damaged: remove it, and the runs are found without it.")
        listed = [Run.read(folder / name) for name in index["runs"] if any((folder / name).glob("*"))]
        earlier = [Run.read(found) for found in run_folders(folder) if found.name not in index["runs"]]
        runs = earlier + listed
        tracking_id = index.get("tracking_id") or (f"{(listed or runs)[0].tracking_id}-summary" if runs else "")
        return cls(folder, runs, index.get("latest", index["runs"]), tracking_id)

    def save(self) -> None:
        names = [run.folder.name for run in self.runs]
        index = {"format": FORMAT, "tracking_id": self.tracking_id, "runs": names, "latest": self.latest}
        write_json(self.folder / "sweep.json", index)

    def add(self, runs: Sequence[Run]) -> None:
        """Adds the runs of the latest command after the others. If it has all the others too, its order holds."""
        ours = {run.folder.name: run for run in runs}
        earlier = {run.folder.name: run for run in self.runs}
        self.runs = list((ours if earlier.keys() <= ours.keys() else earlier | ours).values())
        self.latest = list(ours)
        self.tracking_id = self.tracking_id or f"{self.runs[0].tracking_id}-summary"

    def as_one_sweep(self) -> list[Run]:
        """Returns the runs as if one command had swept them: each `swept` has every setting in which they differ."""
        one_command = {run.folder.name for run in self.runs} <= set(self.latest)
        values = distinguishing_values(self.runs, one_command)
        return [replace(run, swept=swept) for run, swept in zip(self.runs, values, strict=True)]


def read_runs(folder: Path) -> list[Run]:
    """Returns the runs to report on, from the folder of a sweep or of a single run."""
    if is_run_folder(folder):
        return [Run.read(folder)]
    if runs := SweepFolder.read(folder).as_one_sweep():
        return runs
    if (folder / "sweep.json").exists():
        raise UserError(f"{folder} has lost its runs' folders: restore them, or sweep again.")
    raise UserError(f"{folder} is not the folder of a sweep or a run: name the out of an earlier command.")


def is_run_folder(folder: Path) -> bool:
    return (folder / "run.json").exists() or (folder / "environment.json").exists()


def run_folders(folder: Path) -> list[Path]:
    """Returns the folders that a sweep made for its runs, oldest first. Their names end in the run's identity."""
    files = [path for path in folder.glob("*/run.json") if re.search(r"_[0-9a-f]{12}$", path.parent.name)]
    return [path.parent for path in sorted(files, key=lambda path: (path.stat().st_mtime, path))]


def _is_index(index: object) -> bool:
    lists = [index.get("runs"), index.get("latest", [])] if isinstance(index, dict) else [None]
    return all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists)
