"""Plots the result of the learning-rate finder."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ssd_lightning.report.plots.png import panels


def plot_rates(
    rates: np.ndarray, losses: Sequence[float], smoothed: Sequence[float], suggested: float, path: Path
) -> None:
    """Draws each step's loss and the smoothed loss against the learning rate, and marks the suggested rate."""
    early_loss = max(smoothed[: 1 + len(smoothed) // 4])  # sets the scale, since the loss explodes at the end
    with panels(path, "The loss as the learning rate grows") as [axes]:
        axes.plot(rates, losses, ".", color="0.7", label="Each step")
        axes.plot(rates, smoothed, label="Smoothed")
        axes.axvline(suggested, color="C3", linestyle="--", label=f"Suggested: {suggested:g}")
        axes.set(xscale="log", xlabel="optimizer.lr", ylabel="Training loss", ylim=(0, 1.5 * early_loss))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.legend(frameon=False, loc="lower left")
