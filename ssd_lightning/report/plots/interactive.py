"""The interactive plots of a study, for `report.html` and W&B."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from ssd_lightning.evaluation.precision import CURVE_POINTS, ERROR_TYPES
from ssd_lightning.report.plots.plotly_dicts import LEGEND_BELOW, Plot, Trace, escaped, make_plot, tick_label
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import BEST, TIED, WORSE, Variant

DETECTION_COLOURS = {
    "true": "#2da44e",
    "duplicate": "#8250df",
    "class": "#cf222e",
    "localisation": "#e8a00a",
    "background": "#d6409f",
    "missed": "#8c959f",
}
_LINE_COLOURS = ("#1f6feb", "#e8710a", "#1a7f37", "#cf222e", "#8250df", "#0e9aa7", "#a0522d", "#d6409f")
_VERDICT_COLOURS = {BEST: "#1a7f37", TIED: "#1f6feb", WORSE: "#8c959f", "": "#1f6feb"}
_MOST_TICKS = 12  # a key with more values, as a search leaves, gets a continuous axis
_MOST_HEAT_MAPS = 6
_GOLDEN_RATIO = 0.618  # its multiples, modulo 1, spread evenly


def highlighted_variants(study: Study) -> list[Variant]:
    """Returns the variants that get a colour of their own: the best few, the cheapest and the worst."""
    chosen = {*study.scored[: len(_LINE_COLOURS) - 2], study.cheapest, *study.scored[-1:]}
    return [variant for variant in study.scored if variant in chosen]


def study_plots(study: Study) -> dict[str, dict[str, Plot]]:
    """Returns the plots by section of the report and by name. A section with no plots is left out."""
    sections = {
        # A mean over the variants that a race has kept would credit their values with the losers' absence.
        "effects": {} if study.screened_out else dict(_key_effects(study)) | dict(_heat_maps(study)),
        "costs": dict(_score_against_costs(study)),
        "curves": dict(_learning_curves(study)),
    }
    if variants := [variant for variant in highlighted_variants(study) if variant.evaluations]:
        sections["classes"] = {"precision and recall": _precision_recall(variants), "F1": _f1_curves(variants)}
        sections["errors"] = {"errors": _error_counts(variants)}
    return {name: section for name, section in sections.items() if section}


def _key_effects(study: Study) -> Iterator[tuple[str, Plot]]:
    """Yields a plot of the score against each key that has several values."""
    for key in study.keys:
        values = study.values_of(key)
        if len(values) > _MOST_TICKS and not any(isinstance(value, str) for value in values):
            points = _score_points(study.scored, [variant.swept[key] for variant in study.scored])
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
    return make_plot([mean_line, _score_points(study.scored, x)], key, study.monitor, xaxis=x_axis)


def _heat_maps(study: Study) -> Iterator[tuple[str, Plot]]:
    """Yields the mean score for pairs of keys, starting with the keys that have the largest effects."""
    keys = [key for key in study.keys if 1 < len(study.values_of(key)) <= _MOST_TICKS]
    keys.sort(key=lambda key: -np.ptp(list(_mean_scores(study, key).values())))
    for x_key, y_key in list(combinations(keys, 2))[:_MOST_HEAT_MAPS]:
        means = _mean_scores(study, x_key, y_key)
        x_values, y_values = study.values_of(x_key), study.values_of(y_key)
        trace = {
            "type": "heatmap",
            "z": [[means.get((x, y)) for x in x_values] for y in y_values],
            "hoverinfo": "z",
            "texttemplate": "%{z:.3f}",
            "colorscale": [[0, "#f3f7fc"], [1, "#1a56b0"]],
            "showscale": False,
            "xgap": 2,
            "ygap": 2,
        }
        yield f"{x_key} and {y_key}", make_plot([trace], x_key, y_key, xaxis=_ticks(x_values), yaxis=_ticks(y_values))


def _score_against_costs(study: Study) -> Iterator[tuple[str, Plot]]:
    """Yields a plot for each cost in which the variants differ."""
    costs: dict[str, Callable[[Variant], float | None]] = {
        "Default boxes": study.default_box_count,
        "Parameters": lambda variant: variant.metrics.get("parameters"),
        "Latency, ms": lambda variant: variant.latency,
    }
    for title, cost in costs.items():
        variants = [variant for variant in study.scored if cost(variant)]
        x = [cost(variant) or 0 for variant in variants]
        if len(set(x)) < 2:
            continue
        labelled = variants if len(variants) <= 6 else [study.scored[0], study.cheapest]
        margins = [variant.error_bar for variant in variants]
        trace = _score_points(variants, x) | {
            "mode": "markers+text",
            "text": [f"#{variant.number}" if variant in labelled else "" for variant in variants],
            "textposition": "middle right",
            "error_y": {"array": margins, "color": "#d0d7de", "width": 0, "visible": len(variants) <= 30},
            "cliponaxis": False,
        }
        x_axis = {"type": "log", "dtick": "D2"} if max(x) > 10 * min(x) else {}
        yield title, make_plot([trace], title, study.monitor, xaxis=x_axis)


def _learning_curves(study: Study) -> Iterator[tuple[str, Plot]]:
    """Yields the monitored metric and the training loss by epoch."""
    colours = _line_colours(highlighted_variants(study))
    # Variants that share a training have one curve, which is named for the best highlighted one among them.
    by_training = {variant.training: variant for variant in [*reversed(study.ranked), *reversed(colours)]}
    grey_first = sorted(by_training.values(), key=lambda variant: variant in colours)
    for metric in (study.monitor, "train/loss"):
        traces = []
        for variant in grey_first:
            if rows := [row for row in variant.history if metric in row]:
                line = _line(
                    variant, colours.get(variant), [row["epoch"] for row in rows], [row[metric] for row in rows]
                )
                if len(rows) < 4:
                    line["mode"] = "lines+markers"
                traces.append(line)
        if traces:
            x_axis = {"dtick": 1} if len(traces[-1]["x"]) < 8 else {}
            yield metric, make_plot(traces, "Epoch", metric, xaxis=x_axis, legend=LEGEND_BELOW)


def _precision_recall(variants: Sequence[Variant]) -> Plot:
    """Returns the precision-recall curves, with a menu that chooses the class."""
    classes = dict.fromkeys(name for variant in variants for name in variant.evaluations[0]["diagnosis"]["precision"])
    buttons = [
        {
            "label": escaped(name or "Mean of the classes"),
            "args": [{"y": [_mean_precision(variant, name) for variant in variants]}],
        }
        for name in [None, *classes]
    ]
    traces = [
        _line(variant, colour, CURVE_POINTS.tolist(), _mean_precision(variant, None))
        for variant, colour in _line_colours(variants).items()
    ]
    return make_plot(
        traces,
        "Recall",
        "Interpolated precision at IoU 0.5",
        yaxis={"range": [0, 1.02]},
        updatemenus=[{"buttons": buttons, "x": 0, "xanchor": "left", "y": 1.02, "yanchor": "bottom"}],
        legend=LEGEND_BELOW,
    )


def _mean_precision(variant: Variant, class_name: str | None) -> list[float]:
    """Returns the precision at each recall as a mean over the seeds, and over all classes if none is named."""
    curves = [
        curve
        for evaluation in variant.evaluations
        for name, curve in evaluation["diagnosis"]["precision"].items()
        if class_name in (None, name)
    ]
    return np.mean(curves, axis=0).round(3).tolist() if curves else []


def _f1_curves(variants: Sequence[Variant]) -> Plot:
    traces = []
    for variant, colour in _line_colours(variants).items():
        f1 = np.mean([evaluation["diagnosis"]["f1_curve"] for evaluation in variant.evaluations], axis=0)
        traces.append(_line(variant, colour, CURVE_POINTS.tolist(), f1.tolist()))
    return make_plot(traces, "Score threshold", "F1 at IoU 0.5, classes pooled", legend=LEGEND_BELOW)


def _error_counts(variants: Sequence[Variant]) -> Plot:
    """Returns a stacked bar for each variant, of its true detections, its missed objects and each kind of error."""

    def mean_count(variant: Variant, kind: str) -> float:
        return fmean(evaluation["diagnosis"]["counts"][kind] for evaluation in variant.evaluations)

    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": kind,
            "x": [mean_count(variant, kind) for variant in variants],
            "y": [escaped(variant.short_name) for variant in variants],
            "marker": {"color": DETECTION_COLOURS[kind]},
            "texttemplate": "%{x:,.0f}",
            "textangle": 0,
        }
        for kind in ("true", "missed", *ERROR_TYPES)
    ]
    return make_plot(
        traces,
        "Detections and missed objects",
        "",
        yaxis={"autorange": "reversed", "type": "category"},
        barmode="stack",
        legend={"orientation": "h", "traceorder": "normal", "y": 1, "yanchor": "bottom"},
        uniformtext={"minsize": 10, "mode": "hide"},
    )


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


def _score_points(variants: Sequence[Variant], x: Sequence[Any]) -> Trace:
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


def _line(variant: Variant, colour: str | None, x: Sequence[float], y: Sequence[float]) -> Trace:
    """Returns a variant's curve. Without a colour it is thin and grey, and is left out of the legend."""
    return {
        "type": "scatter",
        "mode": "lines",
        "x": x,
        "y": y,
        "name": escaped(variant.short_name),
        "hovertext": escaped(variant.name),
        "hoverinfo": "text+x+y",
        "line": {"color": colour or "#d8dee4", "width": 2 if colour else 1},
        "showlegend": bool(colour),
        "legendrank": variant.number,
    }


def _line_colours(variants: Sequence[Variant]) -> dict[Variant, str]:
    return dict(zip(variants, _LINE_COLOURS, strict=False))


def _ticks(values: Sequence[Any]) -> dict[str, Any]:
    """Returns the options of an axis that has a key's values at 0, 1, 2 and so on."""
    labels = [escaped(tick_label(str(value)) or "not used") for value in values]
    return {"tickvals": list(range(len(values))), "ticktext": labels, "showgrid": False}
