"""A sweep's scores and a comparison of sweeps as files, for a paper or a slide."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ssd_lightning.report.plots.labels import ending
from ssd_lightning.report.plots.panels import panels
from ssd_lightning.report.study import Study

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


def write_scores(study: Study, path: Path) -> None:
    """The key with the most values runs across, and each choice of the others is a line."""
    if not study.scored:
        return
    varied = [key for key in study.keys if len(study.levels(key)) > 1]
    across, lines = max(reversed(varied), key=lambda key: len(study.levels(key)), default=""), defaultdict(list)
    for variant in (variant for variant in study.variants if variant.score is not None):
        name = " ".join(f"{key}={variant.cells[key]}" for key in varied if key != across and variant.cells[key] != "")
        seeds = list(variant.scores(study.monitor).values())
        lines[name].append(
            Score(str(variant.cells.get(across, "")), variant.metrics[study.monitor], variant.bar, seeds)
        )
    plot_scores(lines, [*map(str, study.levels(across))] if across else [""], across, study.monitor, path)
