"""The HTML templates. A page is one file that opens offline, with its style, scripts and images inside."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ssd_lightning.captions import place_captions
from ssd_lightning.report.table import format_number


def render(template: str, **content: Any) -> str:
    """Returns the HTML of a template in this folder. Everything in `content` is escaped."""
    environment = Environment(
        loader=PackageLoader(__name__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["format_number"] = format_number
    environment.globals |= {"font_size": _font_size, "placed_captions": _placed_captions}
    return environment.get_template(template).render(content, plotly_script=_plotly_script)


def _font_size(image_size: Sequence[int]) -> float:
    return round(image_size[0] / 26, 1)


def _placed_captions(boxes: Sequence[Sequence[Any]], image_size: tuple[int, int]) -> list[tuple[int, int, str]]:
    """Returns the corner and the text of each caption that has room, given rows of [x1, y1, x2, y2, caption, kind]."""
    font_size = _font_size(image_size)
    sizes = np.array([(0.65 * font_size * len(box[4]), 1.25 * font_size) for box in boxes])
    corners = place_captions(np.array([box[:4] for box in boxes]).reshape(-1, 4), sizes, image_size)
    return [(x, y, boxes[index][4]) for index, (x, y) in corners.items()]


def _plotly_script() -> str:
    return files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")
