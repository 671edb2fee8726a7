"""A sweep's folder, which holds the runs of every command that had it as its `out`."""

import re
from collections.abc import Collection, Sequence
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
        baseline: If the sweep is an ablation, the folder name of a run of its baseline.
    """

    folder: Path
    runs: list[Run] = field(default_factory=list)
    latest: list[str] = field(default_factory=list)
    tracking_id: str = ""
    baseline: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "SweepFolder":
        """Finds the runs that `sweep.json` does not list too: in format 1 it listed only the latest command's."""
        index = _read_index(folder)
        listed = [Run.read(folder / name) for name in index["runs"] if any((folder / name).glob("*"))]
        earlier = [Run.read(found) for found in run_folders(folder) if found.name not in index["runs"]]
        runs = earlier + listed
        tracking_id = index.get("tracking_id") or (f"{(listed or runs)[0].tracking_id}-summary" if runs else "")
        return cls(folder, runs, index.get("latest", index["runs"]), tracking_id, index.get("baseline"))

    def save(self) -> None:
        names = [run.folder.name for run in self.runs]
        index = {"format": FORMAT, "tracking_id": self.tracking_id, "runs": names, "latest": self.latest}
        write_json(self.folder / "sweep.json", index | {"baseline": self.baseline})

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


def baseline_of(folder: Path) -> Path | None:
    """Returns the folder of a run of an ablation's baseline, and None for any other sweep."""
    name = _read_index(folder).get("baseline")
    return folder / name if name else None


def evaluation_folder(sweep: Path, split: str) -> Path:
    """Returns the folder, inside a sweep's, in which its finalists are scored on a split."""
    return sweep / f"eval-{re.sub('[^A-Za-z0-9]+', '-', split)}"


def final_runs(sweeps: Sequence[Path], parents: Collection[Path]) -> dict[str, dict[Path, Run]]:
    """Returns, for each split but val, the latest finished evaluation of each of these runs, by that run's folder."""
    found: dict[str, dict[Path, Run]] = {}
    for sweep in sweeps:
        for index in sorted(sweep.glob("eval-*/sweep.json")):
            for run in SweepFolder.read(index.parent).runs:
                config = run.config
                parent = sweep / Path(config["checkpoint"] or "").parent.name  # the sweep may have moved
                if run.status == "finished" and parent in parents and config["split"] != "val":
                    found.setdefault(config["split"], {})[parent] = run
    return found


def is_run_folder(folder: Path) -> bool:
    return (folder / "run.json").exists() or (folder / "environment.json").exists()


def run_folders(folder: Path) -> list[Path]:
    """Returns the folders that a sweep made for its runs, oldest first. Their names end in the run's identity."""
    files = [path for path in folder.glob("*/run.json") if re.search(r"_[0-9a-f]{12}$", path.parent.name)]
    return [path.parent for path in sorted(files, key=lambda path: (path.stat().st_mtime, path))]


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / "sweep.json"
    index = read_json(path) if path.exists() else {"runs": []}
    if not _is_index(index):
        raise UserError(f"{path} is damaged: remove it, and the runs are found without it.")
    return index


def _is_index(index: object) -> bool:
    lists = [index.get("runs"), index.get("latest", [])] if isinstance(index, dict) else [None]
    return all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists)
