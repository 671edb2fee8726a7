"""A study's plots."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, cycle
from statistics import fmean
from typing import Any

import numpy as np

from ssd_lightning.evaluation.precision import AXIS, ERROR_TYPES
from ssd_lightning.report.plots.chart import LEGEND, Plot, chart, escaped
from ssd_lightning.report.plots.labels import ending
from ssd_lightning.report.study import BEST, TIED, WORSE, Study
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.differences import VERSION_KEYS

_COLOURS = ("#1f6feb", "#e8710a", "#1a7f37", "#cf222e", "#8250df", "#0e9aa7", "#a0522d", "#d6409f")
_OF_VERDICTS = {BEST: "#1a7f37", TIED: "#1f6feb", WORSE: "#8c959f", "": "#1f6feb"}
KIND_COLOURS = {
    **{"true": "#2da44e", "duplicate": "#8250df", "class": "#cf222e", "localisation": "#e8a00a"},
    **{"background": "#d6409f", "missed": "#8c959f"},
}
_MOST_LEVELS, _MOST_PAIRS = 12, 6


def featured(study: Study) -> list[Variant]:
    """Those that get a colour: the best few, the cheapest contender and the last."""
    chosen = {*study.scored[: len(_COLOURS) - 2], study.cheapest, *study.scored[-1:]}
    return [variant for variant in study.scored if variant in chosen]


def plots(study: Study) -> dict[str, dict[str, Plot]]:
    """By section and name."""
    shown = [variant for variant in featured(study) if variant.evidence]
    sections = {
        "effects": dict(_effects(study)) | dict(_pairs(study)),
        "costs": dict(_costs(study)),
        "curves": dict(_learning(study)),
        "classes": {"precision and recall": _precision(shown), "F1": _f1(shown)} if shown else {},
        "errors": {"errors": _errors(shown)} if shown else {},
    }
    return {name: section for name, section in sections.items() if section}


def _points(variants: Sequence[Variant], x: Sequence[Any], **more: Any) -> Plot:
    marker = {"color": [_OF_VERDICTS[variant.verdict] for variant in variants], "size": 8, "opacity": 0.8}
    text = [escaped(f"#{variant.number} {variant.name}") for variant in variants]
    points = {"x": x, "y": [variant.score for variant in variants], "hovertext": text, "hoverinfo": "text+y"}
    return {"type": "scatter", "mode": "markers", "marker": marker} | points | more


def _means(study: Study, *keys: str) -> dict[tuple[Any, ...], float]:
    """Returns the mean score for each choice of `keys`. No mean spans versions: it is of the latest alone."""

    def version(variant: Variant) -> list[int]:
        return [variant.facts.get(key, 1) for key in VERSION_KEYS if key not in keys]

    scores, latest = defaultdict(list), max(map(version, study.scored))
    for variant in study.scored:
        if version(variant) == latest:
            scores[tuple(variant.cells[key] for key in keys)].append(variant.metrics[study.monitor])
    return {levels: fmean(each) for levels, each in scores.items()}


def _ticks(levels: Sequence[Any]) -> Plot:
    texts = [escaped(ending(str(level)) or "not read") for level in levels]
    return {"tickvals": list(range(len(levels))), "ticktext": texts, "showgrid": False}


def _effects(study: Study) -> Iterator[tuple[str, Plot]]:
    for key in study.keys:
        levels, values = study.levels(key), [variant.cells[key] for variant in study.scored]
        if len(levels) > _MOST_LEVELS and not any(isinstance(level, str) for level in levels):  # as a search leaves
            axis = {"type": "log" if 0 < 30 * levels[0] < levels[-1] else "linear"}
            yield key, chart([_points(study.scored, values)], key, study.monitor, xaxis=axis)
        elif len(levels) > 1:
            means, places = _means(study, key), list(range(len(levels)))
            line: Plot = {"type": "scatter", "x": places, "y": [means.get((level,)) for level in levels]}
            line |= {"hoverinfo": "y"}
            line |= {"line": {"color": "#24292f"}, "marker": {"symbol": "diamond", "size": 9}, "mode": "lines+markers"}
            spread = 0.3 * (len(values) > len(levels))
            x = [levels.index(value) + spread * (n * 0.618 % 1 - 0.5) for n, value in enumerate(values)]
            traces = [line, _points(study.scored, x)]
            yield key, chart(traces, key, study.monitor, xaxis=_ticks(levels) | {"range": [-0.5, len(levels) - 0.5]})


def _pairs(study: Study) -> Iterator[tuple[str, Plot]]:
    keys = [key for key in study.keys if 1 < len(study.levels(key)) <= _MOST_LEVELS]
    keys.sort(key=lambda key: -np.ptp(list(_means(study, key).values())))
    for across, down in list(combinations(keys, 2))[:_MOST_PAIRS]:
        means, columns, lines = _means(study, across, down), study.levels(across), study.levels(down)
        trace: Plot = {"type": "heatmap", "z": [[means.get((x, y)) for x in columns] for y in lines], "hoverinfo": "z"}
        trace |= {"texttemplate": "%{z:.3f}", "colorscale": [[0, "#f3f7fc"], [1, "#1a56b0"]], "showscale": False}
        trace |= {"xgap": 2, "ygap": 2}
        yield f"{across} and {down}", chart([trace], across, down, xaxis=_ticks(columns), yaxis=_ticks(lines))


def _costs(study: Study) -> Iterator[tuple[str, Plot]]:
    costs: dict[str, Callable[[Variant], float | None]] = {
        "Default boxes": study.default_boxes,
        "Parameters": lambda variant: variant.metrics.get("parameters"),
        "Latency, ms": lambda variant: variant.latency,
    }
    named = (*study.scored[:1], study.cheapest)
    for title, cost in costs.items():
        variants = [variant for variant in study.scored if cost(variant)]
        if len(set(x := [cost(variant) or 0 for variant in variants])) > 1:
            margins = [variant.bar for variant in variants]
            bars = {"error_y": {"array": margins, "color": "#d0d7de", "width": 0, "visible": len(variants) <= 30}}
            labels = [f"#{variant.number}" if len(variants) <= 6 or variant in named else "" for variant in variants]
            trace = _points(variants, x, mode="markers+text", text=labels, textposition="middle right", **bars)
            axis = {"type": "log", "dtick": "D2"} if max(x) > 10 * min(x) else {}
            yield title, chart([trace | {"cliponaxis": False}], title, study.monitor, xaxis=axis)


def _line(variant: Variant, colour: str | None, x: Any, y: Any, mode: str = "lines") -> Plot:
    named = {"name": escaped(variant.short_name), "hovertext": escaped(variant.name), "hoverinfo": "text+x+y"}
    style = {"line": {"color": colour or "#d8dee4", "width": 2 if colour else 1}, "showlegend": bool(colour)}
    return {"type": "scatter", "mode": mode, "x": list(x), "y": list(y), "legendrank": variant.number} | named | style


def _learning(study: Study) -> Iterator[tuple[str, Plot]]:
    colours = dict(zip(featured(study), cycle(_COLOURS)))
    # Variants of one training have one curve, in the colour of the best of them.
    trainings = {variant.training: variant for variant in [*reversed(study.ranked), *reversed(colours)]}
    for name in (study.monitor, "train/loss"):
        traces = []
        for variant in sorted(trainings.values(), key=colours.__contains__):
            if rows := [(row["epoch"], row[name]) for row in variant.history if name in row]:
                mode = "lines+markers" if len(rows) < 4 else "lines"
                epochs, values = zip(*rows, strict=True)
                traces.append(_line(variant, colours.get(variant), epochs, values, mode))
        if traces:
            yield name, chart(traces, "Epoch", name, xaxis={"dtick": 1} if len(traces[-1]["x"]) < 8 else {}, **LEGEND)


def _precision(variants: Sequence[Variant]) -> Plot:
    def curve(variant: Variant, name: str | None) -> list[float]:
        tables = [evidence["diagnosis"]["precision"] for evidence in variant.evidence]
        found = [each for table in tables for key, each in table.items() if name in (None, key)]
        return np.mean(found, axis=0).round(3).tolist() if found else []

    names = list(dict.fromkeys(name for variant in variants for name in variant.evidence[0]["diagnosis"]["precision"]))
    choices = [
        {
            "label": escaped(name or "Mean of the classes"),
            "args": [{"y": [curve(variant, name) for variant in variants]}],
        }
        for name in [None, *names]
    ]
    menu = {"buttons": choices, "x": 0, "xanchor": "left", "y": 1.02, "yanchor": "bottom"}
    traces = [_line(v, colour, AXIS.tolist(), curve(v, None)) for v, colour in zip(variants, cycle(_COLOURS))]
    return chart(
        traces, "Recall", "Interpolated precision at IoU 0.5", yaxis={"range": [0, 1.02]}, updatemenus=[menu], **LEGEND
    )


def _f1(variants: Sequence[Variant]) -> Plot:
    curves = [np.mean([each["diagnosis"]["f1_curve"] for each in variant.evidence], axis=0) for variant in variants]
    traces = [_line(v, c, AXIS.tolist(), f1.tolist()) for v, c, f1 in zip(variants, cycle(_COLOURS), curves)]
    return chart(traces, "Score threshold", "F1 at IoU 0.5, classes pooled", **LEGEND)


def _errors(variants: Sequence[Variant]) -> Plot:
    traces = [
        {"type": "bar", "orientation": "h", "name": kind, "marker": {"color": KIND_COLOURS[kind]}}
        | {"y": [escaped(variant.short_name) for variant in variants], "texttemplate": "%{x:,.0f}", "textangle": 0}
        | {"x": [fmean(each["diagnosis"]["counts"][kind] for each in variant.evidence) for variant in variants]}
        for kind in ("true", "missed", *ERROR_TYPES)
    ]
    legend = {"orientation": "h", "traceorder": "normal", "y": 1, "yanchor": "bottom"}
    style = {"barmode": "stack", "showlegend": True, "legend": legend, "uniformtext": {"minsize": 10, "mode": "hide"}}
    return chart(
        traces, "Detections and missed objects", "", yaxis={"autorange": "reversed", "type": "category"}, **style
    )
