"""Builds plots as Plotly's plain dicts. The browser draws them, so a page takes no time to write."""

import html
from collections.abc import Sequence
from typing import Any

Plot = dict[str, Any]
Trace = dict[str, Any]
LEGEND_BELOW = {"font": {"size": 11}, "orientation": "h", "y": -0.2, "yanchor": "top"}
_LONGEST_TICK = 32  # characters


def make_plot(traces: Sequence[Trace], x_title: str, y_title: str, **layout: Any) -> Plot:
    """Returns a plot of these traces. `layout` takes Plotly's layout options, and a legend is shown if it has one."""
    x_axis = _axis(x_title) | {"minorloglabels": "complete"} | layout.pop("xaxis", {})
    y_axis = _axis(y_title) | layout.pop("yaxis", {})
    defaults = {
        "margin": {"l": 50, "r": 15, "t": 15, "b": 45},
        "showlegend": "legend" in layout,
        "hovermode": "closest",
        "xaxis": x_axis,
        "yaxis": y_axis,
    }
    return {"data": list(traces), "layout": defaults | layout}


def escaped(value: object) -> str:
    """Returns a value as the text of a label, in which Plotly would otherwise interpret HTML tags."""
    return html.escape(str(value), quote=False)


def tick_label(text: str) -> str:
    """Shortens a long label for an axis. It keeps the end, which is the part of a path that says most."""
    return text if len(text) <= _LONGEST_TICK else f"…{text[1 - _LONGEST_TICK :]}"


def _axis(title: str) -> dict[str, Any]:
    return {"title": {"text": escaped(title), "standoff": 8}, "automargin": True, "zeroline": False}
