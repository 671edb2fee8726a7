"""A sweep's table, built from its run folders."""

import csv
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from filelock import FileLock

from ssd_lightning.files import read_json, write_json
from ssd_lightning.report.variant import beside, cell
from ssd_lightning.runs.folder import Run, write_csv


def list_runs(out: Path, runs: Sequence[Run], keys: Sequence[str]) -> None:
    """Says in `sweep.json` what the table is to show. A table of other runs is kept, under its date."""
    path, names = out / "results.csv", [run.folder.name for run in runs]
    with writing(out):
        if path.exists():
            with path.open(encoding="utf-8", errors="replace", newline="") as file:
                earlier = {row.get("run") for row in csv.DictReader(file)}
            if not earlier or not earlier <= set(names):
                path.rename(out / f"results-{datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d_%H-%M-%S.%f}.csv")
        write_json(out / "sweep.json", {"keys": keys, "runs": names})


def write_results(out: Path) -> list[Run]:
    """`results.csv`, in launch order."""
    with writing(out):
        listed = read_json(out / "sweep.json")
        runs = [Run.read(out / name) for name in listed["runs"]]
        rows = [{key: cell(run.swept.get(key, "")) for key in listed["keys"]} for run in runs]
        for row, run in zip(rows, runs, strict=True):
            row |= {"status": run.status, "run": run.folder.name} | beside(row, run.metrics) | {"error": run.error}
        write_csv(out / "results.csv", rows)
    return runs


def writing(out: Path) -> FileLock:
    """The lock on files that the command and a cluster's jobs may both write."""
    return FileLock(out / ".writing.lock")
