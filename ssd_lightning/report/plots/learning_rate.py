"""The learning-rate finder's plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ssd_lightning.report.plots.panels import panels


def plot_rates(rates: np.ndarray, losses: Sequence[float], smooth: Sequence[float], best: float, path: Path) -> None:
    with panels(path, "The loss as the learning rate grows") as [axes]:
        powers = np.log10(rates)
        axes.plot(powers, losses, ".", color="0.7", label="Each step")
        axes.plot(powers, smooth, label="Smoothed")
        axes.axvline(np.log10(best), color="C3", linestyle="--", label=f"Suggested: {best:g}")
        ticks = range(int(np.ceil(powers[0])), int(np.floor(powers[-1])) + 1)
        axes.set_xticks(ticks, [f"{10.0**power:g}" for power in ticks])
        axes.set(xlabel="optimizer.lr", ylabel="Training loss", ylim=(0, 1.5 * max(smooth[: 1 + len(smooth) // 4])))
        axes.legend(frameon=False, loc="lower left")
