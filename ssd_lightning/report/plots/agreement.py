"""Plots how well sweeps agree with a reference sweep, as `comparison.png`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ssd_lightning.report.agreement import Agreement
from ssd_lightning.report.plots.png import panels


def plot_agreements(agreements: Sequence[Agreement], reference: str, path: Path) -> None:
    """Draws a panel for each agreement, with a dot for each variant. `reference` names the reference's score."""
    title = f"Each variant's {reference}, against the metrics that should predict it"
    with panels(path, title, len(agreements), (3.4, 3)) as all_axes:
        for axes, agreement in zip(all_axes, agreements, strict=True):
            metrics, reference_scores = np.concatenate(agreement.pairs).T
            axes.plot(metrics, reference_scores, "o", markersize=5, alpha=0.8)
            heading = f"{agreement.sweep}\ncorrelation {agreement.correlation:.2f}"
            axes.set(title=heading, xlabel=agreement.metric, ylabel=reference)
