"""Tables for the terminal."""

from __future__ import annotations

import io
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ssd_lightning.report.metric_names import cap_notes, class_ap, is_cap
from ssd_lightning.report.table import format_number, table_rows
from ssd_lightning.runs.folder import Run

if TYPE_CHECKING:
    from ssd_lightning.report.study import Study

_MOST_ROWS = 30
_OPTIONAL_COLUMNS = (  # the most useful first
    "before",
    "fitted/val/mean_best_iou",
    "anchors",
    "anchors_count",
    "class_best_iou",
    "recall",
    "positives_per_object",
    "forced_only",
)


def ranked_table(study: Study, console: Console) -> Table:
    """Returns the first rows of a study's table, with as many of the optional columns as fit the console."""
    rows = table_rows(study)
    main_columns = [*study.keys, study.monitor, "±", "verdict", "difference", "difference ±"]
    main_columns += [f"{split}/{study.metric}" for split in study.final_scores]
    if not study.on_test:
        main_columns.insert(0, "#")
    unlimited_width = console.options.update_width(10_000)
    for count in range(len(_OPTIONAL_COLUMNS), -1, -1):
        columns = [*main_columns, *_OPTIONAL_COLUMNS[:count], "reused runs", "status"]
        shown = [{name: row[name] for name in columns if name in row} for row in rows[:_MOST_ROWS]]
        table = plain_table(shown, study.keys)
        if console.measure(table, options=unlimited_width).maximum <= console.width:
            break
    if len(rows) > _MOST_ROWS:
        table.caption = f"and {len(rows) - _MOST_ROWS} more"
    return table


def ranked_table_text(study: Study) -> str:
    """Returns `ranked_table` as plain text."""
    text = io.StringIO()
    console = Console(file=text, width=120, color_system=None, force_jupyter=False)
    console.print(ranked_table(study, console))
    return text.getvalue()


def plain_table(rows: Sequence[Mapping[str, Any]], text_columns: Collection[str] = ("",)) -> Table:
    """Returns a table of these rows. Values in `text_columns` are shown as they are, and the others are rounded."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False, caption_justify="left")
    for name in rows[0]:
        heading = name.replace(".", ".\n", 1).replace("_per_", "_\nper_")
        table.add_column(Text(heading), justify="left" if name in text_columns else "right", overflow="fold")
    for row in rows:
        cells = [str(value) if name in text_columns else format_number(value) for name, value in row.items()]
        table.add_row(*map(Text, cells))
    return table


def metrics_table(run: Run) -> Table:
    """Returns a table of one run's metrics, which starts with each class's AP."""
    table = Table(box=None, show_header=False, pad_edge=False, caption_justify="left")
    table.caption = " ".join(cap_notes(run.metrics)) or None
    table.add_column()
    table.add_column(justify="right")
    for name, value in sorted(run.metrics.items(), key=lambda item: class_ap(item[0]) is None):
        if "/voc_ap/" not in name:
            table.add_row(Text(name), format_number(round(value) if is_cap(name) else value))
    return table
