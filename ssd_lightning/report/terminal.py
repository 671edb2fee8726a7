"""Tables for the terminal."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ssd_lightning.report.metric_names import cap_notes, class_ap, is_cap
from ssd_lightning.report.study import Study
from ssd_lightning.report.table import number, rows
from ssd_lightning.runs.folder import Run

_MOST_ROWS = 30
_BESIDE = (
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
    """With as many of the `_BESIDE` columns as fit the screen."""
    first, content = [*([] if study.on_test else ["#"]), *study.keys, study.monitor, "±", "verdict"], rows(study)
    for count in range(len(_BESIDE), -1, -1):
        wanted = [*first, *_BESIDE[:count], "reused runs", "status"]
        table = plain_table(
            [{name: row[name] for name in wanted if name in row} for row in content[:_MOST_ROWS]], study.keys
        )
        if console.measure(table, options=console.options.update_width(10_000)).maximum <= console.width:
            break
    table.caption = f"and {len(content) - _MOST_ROWS} more" if len(content) > _MOST_ROWS else None
    return table


def plain_table(content: Sequence[Mapping[str, Any]], as_typed: Collection[str] = ("",)) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False, caption_justify="left")
    for name in content[0]:
        title = name.replace(".", ".\n", 1).replace("_per_", "_\nper_")
        table.add_column(Text(title), justify="left" if name in as_typed else "right", overflow="fold")
    for row in content:
        table.add_row(*(Text(str(value) if name in as_typed else number(value)) for name, value in row.items()))
    return table


def metrics_table(run: Run) -> Table:
    """One run's figures, after a line for each class."""
    table = Table(box=None, show_header=False, pad_edge=False, caption_justify="left")
    table.caption = " ".join(cap_notes(run.metrics)) or None
    table.add_column()
    table.add_column(justify="right")
    for name, value in sorted(run.metrics.items(), key=lambda item: class_ap(item[0]) is None):
        if "/voc_ap/" not in name:
            table.add_row(Text(name), number(round(value) if is_cap(name) else value))
    return table
