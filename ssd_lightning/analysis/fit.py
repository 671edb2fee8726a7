"""Fitting the default boxes' shapes, and their number in each grid, to maximise the objects' mean best IoU."""

from dataclasses import replace

import torch
from torch import Tensor

from ssd_lightning.analysis.best_iou import GridIoU, best_iou
from ssd_lightning.boxes import sizes
from ssd_lightning.errors import UserError
from ssd_lightning.model import Anchors

_MAX_K = 9
# Each stage uses at most so many objects: more change the result too little to be worth their time.
_SEARCH_OBJECTS = 4096
_REFINE_OBJECTS = 30_000
_NUM_CANDIDATES = 256
_SWAP_ROUNDS = 3
_REFINE_STEPS = 40
_COST_EXPONENTS = (0.3, 1.0)  # a lower one favours the fine grids, whose shapes cost more default boxes
GridShapes = list[Tensor]  # for each grid, the widths and heights [k, 2]


def fit(spec: Anchors, boxes: Tensor, budget: int | None = None) -> Anchors:
    """Returns anchors with the grids and border of `spec`, and with shapes fitted to the objects' boxes [G, 4].

    A search first swaps shapes for better ones among the objects' own, which replaces those that no object uses.
    Gradient ascent then refines them.

    Args:
        budget: The most default boxes, within which each grid's `k` is chosen too. Unset: `k` does not change.
    """
    cells = [rows * columns for rows, columns in spec.cells]
    if budget is not None and budget < sum(cells):
        raise UserError(
            f"budget={budget} is less than one box for each of the {sum(cells):,} cells: use coarser grids."
        )
    boxes = boxes[torch.randperm(len(boxes), generator=torch.Generator().manual_seed(0))]
    search = _ShapeSearch(spec, boxes[:_SEARCH_OBJECTS])
    spec_within_budget = budget is None or sum(spec.counts) <= budget
    starting_points = []
    if spec_within_budget:
        starting_points.append([spec.shapes(level).float() for level in range(len(cells))])
    if budget is not None:
        starting_points += [search.grow(cells, budget, exponent) for exponent in _COST_EXPONENTS]
    shapes = max(map(search.swap, starting_points), key=search.mean_best_iou)
    fitted = _to_anchors(spec, _refine(spec, shapes, boxes[:_REFINE_OBJECTS]))
    if spec_within_budget and best_iou(spec, boxes).mean() > best_iou(fitted, boxes).mean():
        return spec
    return fitted


class _ShapeSearch:
    """A greedy search whose candidate shapes are those of some of the objects."""

    def __init__(self, spec: Anchors, boxes: Tensor) -> None:
        self.candidates = sizes(boxes[:_NUM_CANDIDATES])
        self.grids = [GridIoU(spec, level, boxes) for level in range(len(spec.grids))]
        self.candidate_ious = [grid(self.candidates) for grid in self.grids]  # for each grid, [candidates, G]

    def mean_best_iou(self, shapes: GridShapes) -> float:
        return float(_shape_ious(self.grids, shapes).amax(0).mean())

    def swap(self, shapes: GridShapes) -> GridShapes:
        """Returns the shapes after replacing each in turn with the best candidate, wherever that is an improvement."""
        ious = _shape_ious(self.grids, shapes)
        shapes = [grid_shapes.clone() for grid_shapes in shapes]
        slots = [(level, index) for level, grid_shapes in enumerate(shapes) for index in range(len(grid_shapes))]
        for _ in range(_SWAP_ROUNDS):
            for row, (level, index) in reversed(list(enumerate(slots))):
                best_of_others = ious.index_fill(0, torch.tensor(row), 0).amax(0)
                score, candidate = self.candidate_ious[level].maximum(best_of_others).mean(1).max(0)
                if score > ious.amax(0).mean():
                    shapes[level][index] = self.candidates[candidate]
                    ious[row] = self.candidate_ious[level][candidate]
        return shapes

    def grow(self, cells: list[int], budget: int, cost_exponent: float) -> GridShapes:
        """Returns shapes that start from one in each grid, and are added greedily while the budget lasts.

        A shape costs its grid's number of `cells`. The next one has the highest gain / cost ** cost_exponent.
        """
        shapes = self.swap([self.candidates[:1] for _ in cells])
        best_ious = _shape_ious(self.grids, shapes).amax(0)
        budget -= sum(cells)
        while levels := [level for level, cost in enumerate(cells) if cost <= budget and len(shapes[level]) < _MAX_K]:
            gains = {level: (self.candidate_ious[level] - best_ious).clamp_(min=0).mean(1).max(0) for level in levels}
            level = max(levels, key=lambda level: float(gains[level].values) / cells[level] ** cost_exponent)
            gain, candidate = gains[level]
            if not gain:
                break
            shapes[level] = torch.cat([shapes[level], self.candidates[candidate][None]])
            best_ious = best_ious.maximum(self.candidate_ious[level][candidate])
            budget -= cells[level]
        return shapes


@torch.enable_grad()
def _refine(spec: Anchors, shapes: GridShapes, boxes: Tensor) -> GridShapes:
    """Returns the shapes after gradient ascent. It follows the gradient's sign, so that rare shapes move too."""
    grids = [GridIoU(spec, level, boxes) for level in range(len(shapes))]
    ks = [len(grid_shapes) for grid_shapes in shapes]
    log_shapes = torch.cat(shapes).log()
    for step_size in torch.logspace(-1.2, -2.5, _REFINE_STEPS):
        log_shapes.requires_grad_()
        score = _shape_ious(grids, list(log_shapes.exp().split(ks))).amax(0).mean()
        [gradient] = torch.autograd.grad(score, log_shapes)
        log_shapes = log_shapes.detach() + step_size * gradient.sign()
    return list(log_shapes.exp().split(ks))


def _shape_ious(grids: list[GridIoU], shapes: GridShapes) -> Tensor:
    """Returns the IoU [shapes of all grids, G] of each shape with each object."""
    return torch.cat([grid(grid_shapes) for grid, grid_shapes in zip(grids, shapes, strict=True)])


def _to_anchors(spec: Anchors, shapes: GridShapes) -> Anchors:
    """Returns `spec` with these shapes as scales and ratios, sorted by area and rounded to four digits."""

    def rounded(values: Tensor) -> list[float]:
        return [float(f"{value:.4g}") for value in values.tolist()]

    scales = []
    ratios = []
    for grid_shapes in shapes:
        width, height = grid_shapes[grid_shapes.prod(1).argsort()].T
        scales.append(rounded((width * height).sqrt()))
        ratios.append(rounded(width / height))
    return replace(spec, k=[len(grid_shapes) for grid_shapes in shapes], scales=scales, ratios=ratios)
