"""A sweep's table, built from its run folders."""

from datetime import datetime
from pathlib import Path

from filelock import FileLock

from ssd_lightning.report.variant import metric_columns, table_value
from ssd_lightning.runs.differences import VERSION_KEYS, comparable_settings
from ssd_lightning.runs.folder import Run, write_csv
from ssd_lightning.runs.sweep_folder import SweepFolder


def write_results(out: Path) -> list[Run]:
    """Writes `results.csv`, with a row for every run in the folder. Returns the runs of the latest command."""
    with writing(out):
        folder = SweepFolder.read(out)
        runs = folder.as_one_sweep()
        keys = dict.fromkeys(key for run in runs for key in run.swept)
        any_reused = any(run.reused for run in runs)
        rows = []
        for run, settings in zip(runs, comparable_settings(runs), strict=True):
            row = {key: table_value(run.swept.get(key, "")) for key in keys}
            row |= {key: settings[key] for key in VERSION_KEYS if key in settings}
            row |= (
                {"status": run.status, "run": run.folder.name} | metric_columns(row, run.metrics) | {"error": run.error}
            )
            if any_reused:
                row["reused"] = run.reused.changes if run.reused else ""
            rows.append(row)
        write_csv(out / "results.csv", rows)
    return [run for run in runs if run.folder.name in folder.latest]


def set_aside_foreign_table(out: Path) -> None:
    """Keeps a `results.csv` that no sweep wrote, under its date."""
    path = out / "results.csv"
    if path.exists() and not (out / "sweep.json").exists():
        path.rename(out / f"results-{datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d_%H-%M-%S.%f}.csv")


def writing(out: Path) -> FileLock:
    """Returns the lock on the files that the command and a cluster's jobs may both write."""
    return FileLock(out / ".writing.lock")
