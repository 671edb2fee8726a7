"""Searches for the most accurate subset of a detector's default boxes at each size (Bonnaerens et al., 2022).

The unit of pruning is a shape: one of a grid's `k` boxes, in all its cells. Shapes are numbered as in
`Anchors.describe`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ssd_lightning.model import Anchors

Shapes = frozenset[int]


class PruningStep(NamedTuple):
    """One point of the front: the shapes that are left, and their scores on each half of the images."""

    shapes: Shapes
    search_score: float
    confirmation_score: float


def all_shapes(spec: Anchors) -> Shapes:
    return frozenset(range(sum(spec.ks)))


def box_mask(spec: Anchors, shapes: Shapes) -> Tensor:
    """Returns whether each default box, [A], has one of these shapes."""
    return torch.isin(spec.shape_of_boxes(), torch.tensor(sorted(shapes)))


def shapes_by_grid(spec: Anchors) -> list[Shapes]:
    return [frozenset(range(*bounds)) for bounds in pairwise(accumulate(spec.ks, initial=0))]


def count_boxes(spec: Anchors, shapes: Shapes) -> int:
    return sum(
        len(shapes & own) * math.prod(cells) for own, cells in zip(shapes_by_grid(spec), spec.cells, strict=True)
    )


def with_only(spec: Anchors, shapes: Shapes) -> Anchors:
    """Returns the anchors with only these shapes. A grid that has none of them is dropped."""
    kept = torch.tensor([shape in shapes for shape in range(sum(spec.ks))]).split(spec.ks)
    return spec.with_shapes([spec.shapes(level)[mask] for level, mask in enumerate(kept)])


def removal_order(
    spec: Anchors,
    score: Callable[[Shapes], float],
    is_allowed: Callable[[Shapes], bool],
    count: Callable[[Sequence[int]], Iterable[int]] = iter,
) -> list[Shapes]:
    """Returns all the shapes, and then what is left after each removal, for as long as a removal `is_allowed`.

    Each step removes the shape that loses the least score for each of its boxes. A shape tends to become more useful
    as others go, so an earlier estimate of its loss is measured again only once it looks like the lowest.

    Args:
        count: Yields the steps that it is given, and may show their progress.
    """
    left = all_shapes(spec)
    order = [left]
    loss_per_box = dict.fromkeys(left, -math.inf)
    for _ in count(range(len(left) - 1)):
        if not (removable := [shape for shape in sorted(left) if is_allowed(left - {shape})]):
            break
        measured = set()
        while (shape := min(removable, key=loss_per_box.__getitem__)) not in measured:
            loss_per_box[shape] = (score(left) - score(left - {shape})) / count_boxes(spec, frozenset([shape]))
            measured.add(shape)
        left -= {shape}
        order.append(left)
    return order


def smallest_within(front: Sequence[PruningStep], tolerance: float) -> PruningStep:
    """Returns the last step that is within `tolerance` of the whole detector, the first step, on both halves."""
    whole = front[0]
    return next(
        step
        for step in reversed(front)
        if step.search_score >= whole.search_score - tolerance
        and step.confirmation_score >= whole.confirmation_score - tolerance
    )
