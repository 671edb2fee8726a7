"""Objects' shapes against the default boxes'."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.ticker import NullFormatter
from torch import Tensor

from ssd_lightning.boxes import sizes
from ssd_lightning.model import Anchors, DefaultBoxes
from ssd_lightning.report.plots.panels import panels


def plot_shapes(boxes: Tensor, specs: Sequence[Anchors], path: Path) -> None:
    """A panel for the given anchors and, if there are two specs, one for the fitted."""
    sides = sizes(boxes).numpy()
    shown = sides[:: max(1, len(sides) // 8000)].T
    with panels(path, "Shapes of the objects (grey) and of the default boxes", len(specs), (5.5, 5.3)) as all_axes:
        for axes, spec, name in zip(all_axes, specs, ("Given", "Fitted"), strict=False):
            axes.plot(
                *shown, ".", color="0.45", markersize=3, markeredgewidth=0, alpha=min(0.8, 25 / len(shown[0]) ** 0.5)
            )
            for level, (rows, columns) in enumerate(spec.cells):
                axes.plot(*spec.shapes(level).T.numpy(), "o", markeredgecolor="white", ms=8, label=f"{rows}x{columns}")
            every = np.concatenate([each.shapes(level) for each in specs for level in range(len(each.grids))])
            limits = 0.8 * min(np.quantile(sides, 0.002), every.min()), 1.15 * max(1, every.max())
            ticks = [tick for tick in (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1) if tick > limits[0]]
            title = f"{name}: {int(DefaultBoxes(spec).usable.sum()):,} boxes in use"
            axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits, title=title)
            for axis, side in ((axes.xaxis, "Width"), (axes.yaxis, "Height")):
                axis.set_ticks(ticks, list(map(str, ticks)))
                axis.set_minor_formatter(NullFormatter())
                axis.set_label_text(f"{side}, as a fraction of the image's")
            axes.legend(title="Grid", loc="lower right", framealpha=1)
