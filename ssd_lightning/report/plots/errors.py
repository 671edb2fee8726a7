"""The interactive plots of the error analysis."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from ssd_lightning.evaluation.precision import ERROR_TYPES
from ssd_lightning.report.plots.plotly_dicts import Plot, escaped, make_plot, tick_label
from ssd_lightning.report.variant import Variant

DETECTION_COLOURS = {
    "true": "#2da44e",
    "duplicate": "#8250df",
    "class": "#cf222e",
    "localisation": "#e8a00a",
    "class and localisation": "#0e9aa7",
    "background": "#d6409f",
    "missed": "#8c959f",
}
_MOST_CLASSES = 20  # in the confusion matrix


def error_plots(variants: Sequence[Variant]) -> dict[str, Plot]:
    """Returns these variants' errors and what they cost, and the first one's confusion matrix."""
    kinds = ("true", "missed", *ERROR_TYPES)
    counts = _stacked_bars(variants, kinds, lambda run, kind: run["diagnosis"]["counts"][kind], "%{x:,.0f}")
    plots = {"errors": _bar_plot(counts, "Detections and missed objects")}
    if costed := [variant for variant in variants if all("error_costs" in run for run in variant.evaluations)]:
        costly = list(costed[0].evaluations[0]["error_costs"])
        costs = _stacked_bars(costed, costly, lambda run, kind: 100 * max(0, run["error_costs"][kind]), "%{x:.1f}")
        plots["cost of errors"] = _bar_plot(costs, "Points of AP50 gained by fixing each kind of error")
        plots["confusion matrix"] = _confusion_matrix(costed[0])
    return plots


def _stacked_bars(
    variants: Sequence[Variant], kinds: Sequence[str], value: Callable[[Any, str], float], text: str
) -> list[dict[str, Any]]:
    """Returns a trace for each kind, with the mean over each variant's evaluations of `value(evaluation, kind)`."""
    return [
        {
            "type": "bar",
            "orientation": "h",
            "name": kind,
            "x": [fmean(value(evaluation, kind) for evaluation in variant.evaluations) for variant in variants],
            "y": [f"#{variant.number}" for variant in variants],
            "hovertext": [escaped(variant.name) for variant in variants],
            "marker": {"color": DETECTION_COLOURS[kind]},
            "texttemplate": text,
            "textangle": 0,
        }
        for kind in kinds
    ]


def _bar_plot(traces: Sequence[dict[str, Any]], title: str) -> Plot:
    return make_plot(
        traces,
        title,
        "",
        yaxis={"autorange": "reversed", "type": "category"},
        barmode="stack",
        legend={"orientation": "h", "traceorder": "normal", "y": 1, "yanchor": "bottom"},
        uniformtext={"minsize": 10, "mode": "hide"},
        height=150 + 36 * len(traces[0]["y"]),
    )


def _confusion_matrix(variant: Variant) -> Plot:
    """Returns the mean counts over its runs, for the classes with most errors. Colours are shares of each row."""
    cells: Counter[tuple[str, str]] = Counter()
    row_totals: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    for evaluation in variant.evaluations:
        for actual, predicted, count in evaluation["diagnosis"]["confusion"]:
            cells[actual, predicted] += count
            row_totals[actual] += count
            errors.update({name: count * (actual != predicted) for name in (actual, predicted) if name})
    names = [*sorted(name for name, _ in errors.most_common(_MOST_CLASSES)), ""]
    means = [[cells[row, column] / len(variant.evaluations) for column in names] for row in names]
    trace = {
        "type": "heatmap",
        "z": [[cells[row, column] / max(1, row_totals[row]) for column in names] for row in names],
        "text": [[f"{mean:.0f}" if mean > 0.5 else "" for mean in row] for row in means],
        "texttemplate": "%{text}",
        "hoverinfo": "text",
        "colorscale": [[0, "#f3f7fc"], [1, "#1a56b0"]],
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "xgap": 1,
        "ygap": 1,
    }

    def axis(last: str) -> dict[str, Any]:
        labels = [escaped(tick_label(name)) or last for name in names]
        return {"tickvals": list(range(len(names))), "ticktext": labels, "showgrid": False}

    some = f", for {_MOST_CLASSES} of {len(errors)} classes" if len(errors) > _MOST_CLASSES else ""
    return make_plot(
        [trace],
        f"Detected by #{variant.number} as{some}",
        "Labelled as",
        xaxis=axis("<i>missed</i>"),
        yaxis=axis("<i>no match</i>") | {"autorange": "reversed"},
        height=200 + 20 * len(names),
    )
