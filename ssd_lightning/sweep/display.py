"""One live display for a command, read from the run folders."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ssd_lightning.config import label
from ssd_lightning.errors import UserError
from ssd_lightning.files import read_json
from ssd_lightning.report.table import format_number
from ssd_lightning.runs.folder import Run

Progress = dict[str, Any]
_LONGEST_SILENCE = 30  # seconds without a line in a log file


def console() -> Console:
    """Returns the console that commands print to. A file or a pipe gets lines that are long enough for any table."""
    width = None if sys.stdout.isatty() else 200
    return Console(width=width, markup=False, highlight=False, soft_wrap=True, emoji=False)


@contextmanager
def display(console: Console, runs: Sequence[Run]) -> Iterator[None]:
    """Shows each run's state, epoch, score and time left. In a log file, it prints a line at each milestone."""
    over, said = threading.Event(), set[str]()
    live = Live(console=console, auto_refresh=False, transient=True)
    said_at = time.monotonic()

    def look() -> None:
        nonlocal said_at
        with suppress(UserError):  # a group's files were replaced as they were read
            states = _read(runs)
            lines = {note: note for _, progress in states for note in progress.get("notes", [])}
            if console.is_terminal:
                live.update(_table(states, console.height - 3), refresh=True)
            else:
                lines |= _milestones(states, overdue=time.monotonic() - said_at > _LONGEST_SILENCE)
            for key in [key for key in lines if key not in said]:
                said.add(key)
                said_at = time.monotonic()
                console.print(lines[key])

    def follow() -> None:
        while not over.wait(0.5 + len(runs) / 100):
            look()
        look()

    thread = threading.Thread(target=follow, daemon=True)
    with live if console.is_terminal else nullcontext():
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()


def _read(runs: Sequence[Run]) -> list[tuple[Run, Progress]]:
    runs = [Run.read(run.folder) for run in runs]
    paths = {run.identity: (run.group_folder or run.folder) / "progress.json" for run in runs}
    groups: dict[Path, Progress] = {
        path: read_json(path) | {"path": path} if path.exists() else {} for path in set(paths.values())
    }
    return [(run, groups[paths[run.identity]]) for run in runs]


def _table(states: list[tuple[Run, Progress]], height: int) -> Table:
    ended = sum(run.status != "pending" for run, _ in states)
    table = Table(box=None, pad_edge=False, caption_justify="left")
    table.add_column(f"run ({ended} of {len(states)} ended)", overflow="ellipsis")
    for title, width in (("state", 8), ("epoch", 5), ("", 12), ("best", 6), ("left", 7)):
        table.add_column(title, min_width=width, no_wrap=True)
    states = sorted(states, key=lambda state: (state[0].status != "pending", not state[1]))
    for run, progress in states[:height]:
        short = " ".join(f"{key.rpartition('.')[2]}={label(value)}" for key, value in run.swept.items())
        name = Text(short or run.name, no_wrap=True)
        score = format_number(progress.get("scores", {}).get(run.identity))
        status = progress.get("stopped", {}).get(run.identity, run.status)
        if status != "pending" or not progress:
            table.add_row(name, status.replace("pending", "waiting"), "", "", score)
        else:
            bar = ProgressBar(1, progress["fraction"], width=12)
            table.add_row(name, progress["state"], _epoch(progress), bar, score, _left(progress))
    table.caption = f"and {len(states) - height} more" if len(states) > height else None
    return table


def _milestones(states: list[tuple[Run, Progress]], overdue: bool) -> dict[str, str]:
    """Returns a line for each group, under a key that changes with each epoch, or each tenth of other work.

    If a line is `overdue`, the key of each group that still works changes with any progress at all.
    """
    lines = {}
    for path, progress in {progress["path"]: progress for _, progress in states if progress}.items():
        runs = [run for run, other in states if other is progress]
        who = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
        fraction, left = progress["fraction"], f"{_left(progress)} left"
        in_training = progress["epochs"] and progress["state"] != "caching"
        work = "Training" if in_training else progress["state"].capitalize()
        share_done = f"{work}: {fraction:.0%} done, {left} ({who})"
        if overdue and fraction and any(run.status == "pending" for run in runs):
            lines[f"{path} {share_done}"] = share_done
        elif not in_training and (tenths := int(10 * fraction)):
            lines[f"{path} {work} {progress['notes']} {tenths}"] = share_done
        elif in_training and progress["epoch"]:
            best = format_number(max(progress.get("scores", {}).values(), default=None)) or "none yet"
            lines[f"{path} {progress['epoch']}"] = f"Epoch {_epoch(progress)} of {who}: best {best}, {left}"
    return lines


def _epoch(progress: Progress) -> str:
    return f"{progress['epoch']}/{progress['epochs']}" if progress["epochs"] else ""


def _left(progress: Progress) -> str:
    return str(timedelta(seconds=round(progress["seconds_left"])))
