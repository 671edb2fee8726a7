"""The HTML templates. A page is one file that opens offline, with its style, scripts and images inside."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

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
    return environment.get_template(template).render(content, plotly_script=_plotly_script)


def _plotly_script() -> str:
    return files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")
