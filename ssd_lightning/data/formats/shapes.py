"""The box (x1, y1, x2, y2) around each kind of shape that labelling tools draw."""

import math
from collections.abc import Sequence

NO_BOX = (math.nan,) * 4  # for an object whose shape gives no box; the checks drop, count and name it


def box_around_points(xs: Sequence[float], ys: Sequence[float]) -> Sequence[float]:
    if not xs or len(xs) != len(ys) or not math.isfinite(sum(xs) + sum(ys)):
        return NO_BOX
    return min(xs), min(ys), max(xs), max(ys)


def box_around_rotated(box: Sequence[float], degrees: float, is_ellipse: bool = False) -> Sequence[float]:
    """Returns the box around a rectangle, or the ellipse inside it, that is rotated about its centre."""
    if not degrees:
        return box
    if not math.isfinite(degrees):
        return NO_BOX
    x1, y1, x2, y2 = box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))

    def extent(along: float, across: float) -> float:
        a, b = along * cos / 2, across * sin / 2
        return round(math.hypot(a, b) if is_ellipse else abs(a) + abs(b), 9)  # so that a quarter turn is exact

    half_width, half_height = extent(x2 - x1, y2 - y1), extent(y2 - y1, x2 - x1)
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height
