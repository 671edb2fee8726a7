"""The interactive plots of what each swept key does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from ssd_lightning.report.effects import MOST_VALUES
from ssd_lightning.report.plots.plotly_dicts import Plot, Trace, escaped, make_plot, tick_label
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import BEST, TIED, WORSE, Variant
from ssd_lightning.runs.redaction import redacted

_VERDICT_COLOURS = {BEST: "#1a7f37", TIED: "#1f6feb", WORSE: "#8c959f", "": "#1f6feb"}
_MOST_HEAT_MAPS = 6
_LONGEST_NAME = 80  # characters
_GOLDEN_RATIO = 0.618  # its multiples, modulo 1, spread evenly


def effect_intervals(study: Study) -> dict[str, Plot]:
    """Returns one plot of all the keys' effects and their intervals, if there are any."""
    if not (effects := study.effects):
        return {}
    differences = [effect.difference for effect in effects]
    trace = {
        "type": "scatter",
        "mode": "markers",
        "x": [100 * each.size for each in differences],
        "y": list(range(len(effects))),
        "error_x": {"array": [min(100 * each.margin, 100) for each in differences], "color": "#57606a", "width": 0},
        "marker": {"color": ["#1f6feb" if each.is_significant else "#8c959f" for each in differences], "size": 10},
        "hovertext": [escaped(f"{effect.name}: {effect.difference}") for effect in effects],
        "hoverinfo": "text",
    }
    names = [escaped(effect.name[:_LONGEST_NAME]) for effect in effects]
    plot = make_plot(
        [trace],
        f"Change in {study.monitor}, in points",
        "",
        xaxis={"zeroline": True, "rangemode": "tozero"},
        yaxis={"tickvals": trace["y"], "ticktext": names, "range": [len(effects) - 0.5, -0.5]},
        height=80 + 28 * len(effects),
    )
    return {"effects": plot}


def effect_plots(study: Study) -> dict[str, Plot]:
    """Returns the score against each key, and against pairs of keys."""
    # A mean over the variants that a race has kept would credit their values with the losers' absence.
    # In an ablation, a mean over the other keys would mix unlike variants.
    if study.screened_out or study.is_ablation:
        return {}
    return dict(_key_effects(study)) | dict(_heat_maps(study))


def score_points(variants: Sequence[Variant], x: Sequence[Any]) -> Trace:
    """Returns a dot for each variant's score, coloured by its verdict."""
    return {
        "type": "scatter",
        "mode": "markers",
        "x": x,
        "y": [variant.score for variant in variants],
        "marker": {"color": [_VERDICT_COLOURS[variant.verdict] for variant in variants], "size": 8, "opacity": 0.8},
        "hovertext": [escaped(f"#{variant.number} {variant.name}") for variant in variants],
        "hoverinfo": "text+y",
    }


def _key_effects(study: Study) -> Iterator[tuple[str, Plot]]:
    """Yields a plot of the score against each key that has several values."""
    for key in study.keys:
        values = study.values_of(key)
        if len(values) > MOST_VALUES and not any(isinstance(value, str) for value in values):
            points = score_points(study.scored, [variant.swept[key] for variant in study.scored])
            scale = "log" if 0 < 30 * values[0] < values[-1] else "linear"
            yield key, make_plot([points], key, study.monitor, xaxis={"type": scale})
        elif len(values) > 1:
            yield key, _categorical_effect(study, key, values)


def _categorical_effect(study: Study, key: str, values: Sequence[Any]) -> Plot:
    means = _mean_scores(study, key)
    mean_line = {
        "type": "scatter",
        "mode": "lines+markers",
        "x": list(range(len(values))),
        "y": [means.get((value,)) for value in values],
        "hoverinfo": "y",
        "line": {"color": "#24292f"},
        "marker": {"symbol": "diamond", "size": 9},
    }
    jitter = 0.3 if len(study.scored) > len(values) else 0  # separates the variants that share a value
    x = [
        values.index(variant.swept[key]) + jitter * (index * _GOLDEN_RATIO % 1 - 0.5)
        for index, variant in enumerate(study.scored)
    ]
    x_axis = _ticks(values) | {"range": [-0.5, len(values) - 0.5]}
    return make_plot([mean_line, score_points(study.scored, x)], key, study.monitor, xaxis=x_axis)


def _heat_maps(study: Study) -> Iterator[tuple[str, Plot]]:
    """Yields the mean score for pairs of keys, on one colour scale. The keys with the largest effects come first."""
    keys = [key for key in study.keys if 1 < len(study.values_of(key)) <= MOST_VALUES]
    keys.sort(key=lambda key: -np.ptp(list(_mean_scores(study, key).values())))
    by_pair = {pair: _mean_scores(study, *pair) for pair in list(combinations(keys, 2))[:_MOST_HEAT_MAPS]}
    all_means = [mean for means in by_pair.values() for mean in means.values()]
    for (x_key, y_key), means in by_pair.items():
        x_values, y_values = study.values_of(x_key), study.values_of(y_key)
        trace = {
            "type": "heatmap",
            "z": [[means.get((x, y)) for x in x_values] for y in y_values],
            "hoverinfo": "z",
            "texttemplate": "%{z:.3f}",
            "colorscale": [[0, "#f3f7fc"], [1, "#1a56b0"]],
            "zmin": min(all_means),
            "zmax": max(all_means),
            "showscale": False,
            "xgap": 2,
            "ygap": 2,
        }
        yield f"{x_key} and {y_key}", make_plot([trace], x_key, y_key, xaxis=_ticks(x_values), yaxis=_ticks(y_values))


def _mean_scores(study: Study, *keys: str) -> dict[tuple[Any, ...], float]:
    """Returns the mean score for each combination of these keys' values, in the latest version of code and data."""

    def version(variant: Variant) -> list[int]:
        return [variant.config.get(key, 1) for key in study.version_keys if key not in keys]

    latest = max(version(variant) for variant in study.scored)
    scores = defaultdict(list)
    for variant in study.scored:
        if version(variant) == latest:
            scores[tuple(variant.swept[key] for key in keys)].append(variant.metrics[study.monitor])
    return {values: fmean(group) for values, group in scores.items()}


def _ticks(values: Sequence[Any]) -> dict[str, Any]:
    """Returns the options of an axis that has a key's values at 0, 1, 2 and so on.

    Paths are redacted for W&B here, because a shortened one would no longer be recognised as a path.
    """
    labels = [escaped(tick_label(redacted(str(value))) or "not used") for value in values]
    return {"tickvals": list(range(len(values))), "ticktext": labels, "showgrid": False}
