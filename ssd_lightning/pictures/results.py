"""A sweep's scores and a comparison of sweeps as files, for a paper or a slide."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ssd_lightning.pictures.figure import panels
from ssd_lightning.pictures.labels import ending

_MOST_NAMED = 10  # lines, which is how many colours there are
_LEGEND_WIDTH = 64  # characters


class Score(NamedTuple):
    level: str
    mean: float
    margin: float | None
    seeds: Sequence[float]


def plot_scores(lines: Mapping[str, Sequence[Score]], levels: Sequence[str], key: str, figure: str, path: Path) -> None:
    """`levels` are the values of `key`, and each line is a choice of the other keys."""
    bars = all(score.margin is not None for scores in lines.values() for score in scores)
    title = f"{figure}: means, their 95% intervals, and each seed" if bars else figure
    with panels(path, title, size=(9, 4.2)) as [axes]:
        for number, (name, scores) in enumerate(lines.items()):
            shift, colour = 0.36 * ((number + 0.5) / len(lines) - 0.5), f"C{number}"
            scores = sorted(scores, key=lambda score: levels.index(score.level))
            x = [levels.index(score.level) + shift for score in scores]
            means, margins = [score.mean for score in scores], [score.margin or 0 for score in scores]
            axes.plot(
                x,
                means,
                "o-",
                color=colour,
                label=textwrap.fill(name, _LEGEND_WIDTH, break_on_hyphens=False),
                markersize=5,
                linewidth=1.3,
            )
            axes.errorbar(x, means, margins, fmt="none", ecolor=colour, alpha=0.3, elinewidth=3)
            for place, score in zip(x, scores, strict=True):
                axes.plot([place] * len(score.seeds), score.seeds, "_", color=colour, markersize=9)
        ticks = [ending("/".join(level.split("/")[-2:])) for level in levels]
        crowded = sum(len(tick) + 2 for tick in ticks) > 80
        axes.set_xticks(range(len(ticks)), ticks, rotation=20 if crowded else 0, ha="right" if crowded else "center")
        axes.set(xlabel=key, ylabel=figure, xlim=(-0.5, len(levels) - 0.5))
        axes.grid(axis="y", color="0.92")
        if 1 < len(lines) <= _MOST_NAMED:
            axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)


def plot_agreements(points: Mapping[str, Sequence[tuple[float, float]]], reference: str, path: Path) -> None:
    """A panel for each title, of the settings' figures against their scores in the reference."""
    with panels(
        path, f"Each setting's {reference}, against what else was measured of it", len(points), (3.4, 3)
    ) as all_axes:
        for axes, (title, pairs) in zip(all_axes, points.items(), strict=True):
            axes.plot(*zip(*pairs, strict=True), "o", markersize=5, alpha=0.8)
            heading, _, label = title.rpartition("\n")
            axes.set(title=heading, xlabel=label, ylabel=reference)
