"""A chart as Plotly's plain dicts. The browser draws it, so a page takes no time to write."""

import html
from collections.abc import Sequence
from typing import Any

Plot = dict[str, Any]
LEGEND: Plot = {"showlegend": True, "legend": {"font": {"size": 11}, "orientation": "h", "y": -0.2, "yanchor": "top"}}


def chart(traces: Sequence[Plot], x: str, y: str, **layout: Any) -> Plot:
    axes = {
        f"{name}axis": {"title": {"text": escaped(title), "standoff": 8}, "automargin": True, "zeroline": False}
        | layout.pop(f"{name}axis", {})
        for name, title in (("x", x), ("y", y))
    }
    axes["xaxis"]["minorloglabels"] = "complete"
    frame = {"margin": {"l": 50, "r": 15, "t": 15, "b": 45}, "showlegend": False, "hovermode": "closest"}
    return {"data": list(traces), "layout": frame | axes | layout}


def escaped(value: object) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(str(value), quote=False)
