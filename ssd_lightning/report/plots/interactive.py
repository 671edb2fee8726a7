"""The interactive plots of a study, for `report.html` and W&B."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ssd_lightning.evaluation.precision import CURVE_POINTS
from ssd_lightning.report.plots.effects import effect_intervals, effect_plots, score_points
from ssd_lightning.report.plots.errors import error_plots
from ssd_lightning.report.plots.plotly_dicts import LEGEND_BELOW, Plot, Trace, escaped, make_plot
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import Variant

_LINE_COLOURS = ("#1f6feb", "#e8710a", "#1a7f37", "#cf222e", "#8250df", "#0e9aa7", "#a0522d", "#d6409f")


def highlighted_variants(study: Study) -> list[Variant]:
    """Returns the variants that get a colour of their own: the best few, the cheapest, the baseline and the worst."""
    chosen = {*study.scored[: len(_LINE_COLOURS) - 3], study.cheapest, study.baseline, *study.scored[-1:]}
    return [variant for variant in study.scored if variant in chosen]


def study_plots(study: Study) -> dict[str, dict[str, Plot]]:
    """Returns the plots by section of the report and by name. A section with no plots is left out."""
    sections = {
        "intervals": effect_intervals(study),
        "effects": effect_plots(study),
        "costs": dict(_score_against_costs(study)),
        "curves": dict(_learning_curves(study)),
    }
    if variants := [variant for variant in highlighted_variants(study) if variant.evaluations]:
        sections["classes"] = {"precision and recall": _precision_recall(variants), "F1": _f1_curves(variants)}
        sections["errors"] = error_plots(variants)
    return {name: section for name, section in sections.items() if section}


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
        trace = score_points(variants, x) | {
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
