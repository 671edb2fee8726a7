"""Plots a study's scores as `scores.png`, `scores.svg` and `scores.pdf`, for a paper or a slide."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from ssd_lightning.report.metric_names import key_label, metric_label
from ssd_lightning.report.plots.plotly_dicts import tick_label
from ssd_lightning.report.plots.png import panels
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import Variant

_MOST_LEGEND_ENTRIES = 10  # matplotlib has this many colours
_LEGEND_WIDTH = 64  # characters


def write_scores(study: Study, out: Path) -> None:
    """Plots the variants' scores, with their intervals and seeds."""
    if not study.scored:
        return
    paths = [out / f"scores.{kind}" for kind in ("png", "svg", "pdf")]
    with panels(paths, _title(study), size=(8, 4.2)) as [axes]:
        if study.is_ablation and study.baseline:
            _draw_ablation(axes, study, study.baseline)
        else:
            _draw_grid(axes, study)
        axes.set_ylabel(f"{metric_label(study.monitor)} in percent")
        axes.yaxis.set_major_formatter(PercentFormatter(1, symbol=""))
        axes.grid(axis="y", color="0.92")


def _draw_ablation(axes: Axes, study: Study, baseline: Variant) -> None:
    """Draws the baseline, and then each variant above the values that it changes."""
    variants = [baseline, *(each for each in study.variants if each.score is not None and each is not baseline)]
    for position, variant in enumerate(variants):
        _draw_line(axes, {position: variant}, study.monitor, "", "C0" if position else "0.3")
    axes.axhline(baseline.metrics[study.monitor], color="0.6", linestyle=":")
    changes = [
        " ".join(f"{key}={value}" for key, value in variant.changes_from(baseline).items()) for variant in variants[1:]
    ]
    _set_ticks(axes, ["Baseline", *changes])


def _draw_grid(axes: Axes, study: Study) -> None:
    """Draws the score against the key with the most values, with a line for each combination of the other keys."""
    varied_keys = [key for key in study.keys if len(study.values_of(key)) > 1]
    x_key = max(reversed(varied_keys), key=lambda key: len(study.values_of(key)), default="")
    x_values = study.values_of(x_key) if x_key else [""]
    other_keys = [key for key in varied_keys if key != x_key]

    lines: dict[tuple[str, ...], dict[int, Variant]] = defaultdict(dict)
    for variant in study.variants:
        if variant.score is not None:
            values = tuple(str(variant.swept[key]) or "not used" for key in other_keys)
            lines[values][x_values.index(variant.swept.get(x_key, ""))] = variant
    # Where there are more lines than colours, a colour stands for the values of the first keys alone.
    while len(names := list(dict.fromkeys(values[: len(other_keys)] for values in lines))) > _MOST_LEGEND_ENTRIES:
        other_keys.pop()

    for number, (values, line) in enumerate(lines.items()):
        shift = 0.36 * ((number + 0.5) / len(lines) - 0.5)  # keeps the lines' error bars apart
        points = {position + shift: line[position] for position in sorted(line)}
        name = values[: len(other_keys)]
        _draw_line(axes, points, study.monitor, " / ".join(name), colour=f"C{names.index(name)}")
    _set_ticks(axes, x_values)
    axes.set_xlabel(key_label(x_key))
    if len(names) > 1:
        entries = {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
        title = " /\n".join(map(key_label, other_keys))
        place: Any = {"alignment": "left", "loc": "upper left", "bbox_to_anchor": (1, 1)}
        axes.legend(handles=entries.values(), title=title, frameon=False, **place)


def _title(study: Study) -> str:
    title = metric_label(study.monitor)
    if all(variant.error_bar is not None for variant in study.scored):
        title += ": means, their 95% intervals, and each seed"
    return f"{title} ({study.afterthought})" if study.afterthought else title


def _draw_line(axes: Axes, points: dict[float, Variant], metric: str, name: str, colour: str) -> None:
    """Draws each variant's mean, interval and seeds at its x position."""
    means = [variant.metrics[metric] for variant in points.values()]
    margins = [variant.error_bar or 0 for variant in points.values()]
    label = textwrap.fill(name, _LEGEND_WIDTH, break_on_hyphens=False)
    axes.plot(list(points), means, "o-", color=colour, label=label, markersize=5, linewidth=1.3)
    axes.errorbar(list(points), means, margins, fmt="none", ecolor=colour, alpha=0.3, elinewidth=3)
    for x, variant in points.items():
        scores = list(variant.scores(metric).values())
        axes.plot([x] * len(scores), scores, "_", color=colour, markersize=9)


def _set_ticks(axes: Axes, values: Sequence[Any]) -> None:
    """Labels the x axis. Of a path, only the last two parts are shown."""
    labels = [tick_label("/".join(str(value).split("/")[-2:])) for value in values]
    crowded = sum(len(label) + 2 for label in labels) > 80
    axes.set_xticks(range(len(labels)), labels, rotation=20 if crowded else 0, ha="right" if crowded else "center")
    axes.set_xlim(-0.5, len(labels) - 0.5)
