"""What the plots share. They use no pyplot, so they leave a program's own figures and backend alone."""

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


@contextmanager
def panels(
    path: Path, title: str, count: int = 1, size: tuple[float, float] = (7, 4.5), columns: int = 3
) -> Iterator[list[Axes]]:
    """So many panels, each of `size` inches, which are saved when they have been drawn."""
    columns = min(columns, count)
    rows = -(-count // columns)
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((max(6, columns * size[0]), rows * size[1] + 0.4), layout="constrained")
        figure.suptitle(title, x=0.01, ha="left", size=12, wrap=True)
        yield [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=100)
