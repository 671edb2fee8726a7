"""A sweep's table, built from its run folders."""

import csv
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from rich import box
from rich.table import Table
from rich.text import Text

from ssd_lightning.files import read_json, write_json
from ssd_lightning.runs.config import label
from ssd_lightning.runs.folder import Run, write_csv

_BESIDE_THE_MONITOR = ("voc07_map", "map", "map_50", "loss")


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


def write_results(out: Path) -> None:
    """`results.csv`, in launch order."""
    with writing(out):
        listed = read_json(out / "sweep.json")
        runs = [Run.read(out / name) for name in listed["runs"]]
        rows = [{key: _cell(run, key) for key in listed["keys"]} for run in runs]
        for row, run in zip(rows, runs, strict=True):
            row |= {"status": run.status, "run": run.folder.name} | run.metrics | {"error": run.error}
        write_csv(out / "results.csv", rows)


def writing(out: Path) -> FileLock:
    """The lock on files that the command and a cluster's jobs may both write."""
    return FileLock(out / ".writing.lock")


def ranked_table(runs: Sequence[Run], keys: Sequence[str], monitor: str | None, ranked: bool = True) -> Table:
    """For the terminal, best first. Each figure's split is named once, in the title."""
    metrics = {run.identity: run.metrics for run in runs}
    names = dict.fromkeys(name for figures in metrics.values() for name in figures)
    shown = [name for figure in _BESIDE_THE_MONITOR for name in names if name.rpartition("/")[2] == figure]
    monitor = monitor or next(iter(shown), "")
    shown = [*list(dict.fromkeys([monitor, *shown]))[: 4 if len(keys) < 3 else 2], "anchors", "epoch"]
    shown = [name for name in shown if name in names]
    if ranked:
        runs = sorted(runs, key=lambda run: -metrics[run.identity].get(monitor, -1))
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for name in ["#"] * ranked + [*keys, *shown]:
        table.add_column(
            Text(name.replace(".", ".\n", 1)), justify="left" if name in keys else "right", overflow="fold"
        )
    for place, run in enumerate(runs, start=1):
        figures = [number(metrics[run.identity].get(name)) for name in shown]
        cells = [str(_cell(run, key)) for key in keys] + (figures if run.status == "finished" else [run.status])
        table.add_row(*map(Text, [str(place) if run.status == "finished" else ""] * ranked + cells))
    return table


def figures_table(run: Run) -> Table:
    """One run's figures, with a line for each class at the end."""
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column()
    table.add_column(justify="right")
    per_class = ("/voc07_ap/", "/ap/")
    for name, value in sorted(run.metrics.items(), key=lambda item: not any(part in item[0] for part in per_class)):
        if "/voc_ap/" not in name:
            table.add_row(Text(name), number(value))
    return table


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def _cell(run: Run, key: str) -> Any:
    value = run.swept.get(key, "")
    return value if type(value) in (int, float) else label(value)
