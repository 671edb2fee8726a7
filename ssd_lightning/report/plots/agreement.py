"""The plot of how well sweeps agree with a reference sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ssd_lightning.report.plots.panels import panels


def plot_agreements(points: Mapping[str, Sequence[tuple[float, float]]], reference: str, path: Path) -> None:
    """A panel for each title, of the settings' figures against their scores in the reference."""
    with panels(
        path, f"Each setting's {reference}, against what else was measured of it", len(points), (3.4, 3)
    ) as all_axes:
        for axes, (title, pairs) in zip(all_axes, points.items(), strict=True):
            axes.plot(*zip(*pairs, strict=True), "o", markersize=5, alpha=0.8)
            heading, _, label = title.rpartition("\n")
            axes.set(title=heading, xlabel=label, ylabel=reference)
