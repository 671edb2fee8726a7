"""Plots a detector's accuracy as its default boxes are pruned."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ssd_lightning.report.plots.png import panels

_HALVES = {"search_score": "Search half", "confirmation_score": "Confirmation half"}
_LOWEST_SHOWN = -10  # points; the last few shapes alone score far lower


def plot_front(rows: Sequence[Mapping[str, Any]], chosen: int, monitor: str, path: Path) -> None:
    """Draws the rows of `front.csv` as changes from the first, and marks the row with the index `chosen`."""
    boxes = np.array([row["anchors"] for row in rows])
    changes = {key: 100 * np.array([row[key] - rows[0][key] for row in rows]) for key in _HALVES}
    with panels(path, "Accuracy against the number of default boxes, without retraining") as [axes]:
        axes.axhline(0, color="0.8", linewidth=1)
        for key, name in _HALVES.items():
            axes.plot(boxes, changes[key], "o-", markersize=4, label=f"{name}: {rows[0][key]:.3f} before pruning")
        chosen_label = f"Chosen: {boxes[chosen]:,} of {boxes[0]:,} boxes"
        axes.axvline(boxes[chosen], color="C3", linestyle="--", label=chosen_label)
        axes.set(xlabel="Default boxes", ylabel=f"Change in {monitor}, in points", xlim=(0, 1.03 * boxes[0]))
        axes.set_ylim(_LOWEST_SHOWN, 1 + max(each.max() for each in changes.values()))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), frameon=False)
