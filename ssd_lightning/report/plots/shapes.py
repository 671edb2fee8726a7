"""Plots the shapes of a data set's objects together with those of the default boxes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter
from torch import Tensor

from ssd_lightning.boxes import sizes
from ssd_lightning.model import Anchors, DefaultBoxes
from ssd_lightning.report.plots.png import panels

_OBJECT_SAMPLE = 8000  # about this many objects are drawn
_TICKS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)


def plot_shapes(boxes: Tensor, specs: Sequence[Anchors], path: Path) -> None:
    """Draws a panel for the given anchors and, if there is a second spec, one for the fitted anchors."""
    object_sides = sizes(boxes).numpy()
    widths, heights = object_sides[:: max(1, len(object_sides) // _OBJECT_SAMPLE)].T
    opacity = min(0.8, 25 / len(widths) ** 0.5)
    anchor_sides = np.concatenate([spec.shapes(level) for spec in specs for level in range(len(spec.grids))])
    lowest = 0.8 * min(np.quantile(object_sides, 0.002), anchor_sides.min())
    highest = 1.15 * max(1, anchor_sides.max())

    with panels(path, "Shapes of the objects (grey) and of the default boxes", len(specs), (5.5, 5.3)) as all_axes:
        for axes, spec, name in zip(all_axes, specs, ("Given", "Fitted"), strict=False):
            axes.plot(widths, heights, ".", color="0.45", markersize=3, markeredgewidth=0, alpha=opacity)
            for level, (rows, columns) in enumerate(spec.cells):
                axes.plot(*spec.shapes(level).T.numpy(), "o", markeredgecolor="white", ms=8, label=f"{rows}x{columns}")
            _set_log_axes(axes, lowest, highest)
            axes.set_title(f"{name}: {int(DefaultBoxes(spec).usable.sum()):,} boxes in use")
            axes.legend(title="Grid", loc="lower right", framealpha=1)


def _set_log_axes(axes: Axes, lowest: float, highest: float) -> None:
    axes.set(xscale="log", yscale="log", xlim=(lowest, highest), ylim=(lowest, highest))
    ticks = [tick for tick in _TICKS if tick > lowest]
    for axis, side in ((axes.xaxis, "Width"), (axes.yaxis, "Height")):
        axis.set_ticks(ticks, [str(tick) for tick in ticks])
        axis.set_minor_formatter(NullFormatter())
        axis.set_label_text(f"{side}, as a fraction of the image's")
