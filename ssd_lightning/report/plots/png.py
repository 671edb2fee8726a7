"""Saves matplotlib plots as files. It does not use pyplot, so a program's own plots and backend are untouched."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ssd_lightning.files import replacing

_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 10}
_STYLE["pdf.fonttype"] = 42  # publishers refuse the default, Type 3


@contextmanager
def panels(
    path: Path | list[Path], title: str, count: int = 1, size: tuple[float, float] = (7, 4.5), columns: int = 3
) -> Iterator[list[Axes]]:
    """Yields `count` panels to draw on, each of `size` inches, and then saves them in the format of each path."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a class name may have characters that the font lacks
        figure = Figure((max(6, columns * size[0]), rows * size[1] + 0.4), layout="constrained")
        figure.suptitle(title, x=0.01, ha="left", size=12, wrap=True)
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        for each in path if isinstance(path, list) else [path]:
            with replacing(each) as file:
                figure.savefig(file, format=each.suffix[1:], dpi=100)
            figure.set_layout_engine("none")  # the layout is slow, and holds for the other formats
