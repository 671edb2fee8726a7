"""Plots a detector's accuracy as its default boxes are pruned."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ssd_lightning.report.plots.png import panels

_HALVES = {"search_score": "Images that chose the order", "confirmation_score": "The other images"}
_LOWEST_SHOWN = -10  # points; the last few shapes alone score far lower


def plot_front(rows: Sequence[Mapping[str, Any]], chosen: int, monitor: str, path: Path) -> None:
    """Draws the rows of `front.csv` as changes from the first, and marks the row with the index `chosen`."""
    boxes = [row["anchors"] for row in rows]
    with panels(path, "Accuracy against the number of default boxes, without retraining") as [axes]:
        axes.axhline(0, color="0.8", linewidth=1)
        for key, name in _HALVES.items():
            changes = [100 * (row[key] - rows[0][key]) for row in rows]
            axes.plot(boxes, changes, "o-", markersize=4, label=f"{name} (whole detector: {rows[0][key]:.3f})")
        axes.axvline(
            boxes[chosen], color="C3", linestyle="--", label=f"Chosen: {boxes[chosen]:,} of {boxes[0]:,} boxes"
        )
        axes.set(xscale="log", xlabel="Default boxes", ylabel=f"Change in {monitor}, in points")
        highest = 100 * max(row[key] - rows[0][key] for row in rows for key in _HALVES)
        axes.set_ylim(_LOWEST_SHOWN, highest + 1)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
        axes.legend(loc="lower right", framealpha=1)
