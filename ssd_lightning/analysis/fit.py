"""Fits the default boxes' shapes to a data set's objects, within the range of sizes that suits each grid."""

import math

import torch
from torch import Tensor

from ssd_lightning.analysis.best_iou import GridIoU, best_iou
from ssd_lightning.boxes import sizes
from ssd_lightning.errors import UserError
from ssd_lightning.model import Anchors
from ssd_lightning.structures import Targets

LEAST_RECALL_GAIN = 0.1  # a fit that covers no more of the objects than this is not worth its risk
_RECALL_IOU = 0.5

# A grid's boxes may be this much smaller than its smallest given box, and this much larger than its largest.
_MOST_SHRINKING = 2.0
_MOST_GROWTH = 1.2
_SMALLEST_CLASS = 20  # objects. A rarer class weighs less than the others, so that a stray label takes no shape
_MAX_K = 9
FITTED_OBJECTS = 4096  # more change the result too little to be worth their time
_NUM_CANDIDATES = 256
_SWAP_ROUNDS = 3
_REFINE_STEPS = 40
_COST_EXPONENTS = (0.3, 1.0)  # a lower one favours the fine grids, whose shapes cost more default boxes
GridShapes = list[Tensor]  # for each grid, the widths and heights [k, 2]


def fit(spec: Anchors, objects: Targets, budget: int | None = None) -> Anchors:
    """Returns `spec` with shapes fitted to the objects, or `spec` itself if those would cover few more of them.

    A search first swaps shapes for better ones among the objects' own, and gradient descent then refines them. Both
    lower `_coverage_loss`, in which every class weighs the same.

    Args:
        objects: Their boxes are fractions of the image.
        budget: The most default boxes, within which each grid's `k` is chosen too. Unset: `k` does not change.
    """
    cells = [rows * columns for rows, columns in spec.cells]
    if budget is not None and budget < sum(cells):
        raise UserError(
            f"budget={budget} is less than one box for each of the {sum(cells):,} cells: use coarser grids."
        )
    shuffled = torch.randperm(len(objects.labels), generator=torch.Generator().manual_seed(0))
    objects = objects.only(shuffled[:FITTED_OBJECTS])
    objective = _Objective(spec, objects)
    search = _ShapeSearch(objective, sizes(objects.boxes[:_NUM_CANDIDATES]))
    spec_within_budget = budget is None or sum(spec.counts) <= budget
    starting_points = []
    if spec_within_budget:
        starting_points.append([spec.shapes(level).float() for level in range(len(cells))])
    if budget is not None:
        starting_points += [search.grow(cells, budget, exponent) for exponent in _COST_EXPONENTS]
    shapes = min(map(search.swap, starting_points), key=lambda shapes: float(objective(shapes)))
    shapes = _refine(objective, shapes)
    fitted = spec.with_shapes([grid_shapes[grid_shapes.prod(1).argsort()] for grid_shapes in shapes], digits=4)
    if spec_within_budget and _class_recall(fitted, objects) < _class_recall(spec, objects) + LEAST_RECALL_GAIN:
        return spec
    return fitted


def _coverage_loss(ious: Tensor) -> Tensor:
    """Returns -(1 - IoU)² log IoU (Zlocha et al., 2019), which is mostly about the objects that are covered worst."""
    return -(1 - ious).square() * ious.clamp(min=1e-3).log()


def _class_weights(labels: Tensor) -> Tensor:
    """Returns a weight for each object, [G], such that all sum to 1 and every class weighs the same, as in mAP."""
    weights = 1 / labels.bincount().clamp(min=_SMALLEST_CLASS)[labels]
    return weights / weights.sum()


def _class_recall(spec: Anchors, objects: Targets) -> float:
    return float((best_iou(spec, objects.boxes) > _RECALL_IOU).float() @ _class_weights(objects.labels))


class _Objective:
    """The weighted coverage loss of some objects, and the sizes that each grid may take."""

    def __init__(self, spec: Anchors, objects: Targets) -> None:
        levels = range(len(spec.grids))
        self.grids = [GridIoU(spec, level, objects.boxes) for level in levels]
        self.weights = _class_weights(objects.labels)
        given = [spec.shapes(level).prod(1).sqrt() for level in levels]
        self._size_ranges = [(float(each.min()) / _MOST_SHRINKING, float(each.max()) * _MOST_GROWTH) for each in given]
        self._size_ranges[-1] = self._size_ranges[-1][0], math.inf  # no other grid can take the largest objects

    def __call__(self, shapes: GridShapes) -> Tensor:
        return _coverage_loss(self.ious(shapes).amax(0)) @ self.weights

    def ious(self, shapes: GridShapes) -> Tensor:
        """Returns the IoU [shapes of all grids, G] of each shape with each object."""
        return torch.cat([grid(grid_shapes) for grid, grid_shapes in zip(self.grids, shapes, strict=True)])

    def within_ranges(self, shapes: GridShapes) -> GridShapes:
        """Returns the shapes scaled into their grids' ranges of size, with their aspect ratios as they are."""
        scaled = []
        for grid_shapes, size_range in zip(shapes, self._size_ranges, strict=True):
            size = grid_shapes.prod(1, keepdim=True).sqrt()
            scaled.append(grid_shapes * size.clamp(*size_range) / size)
        return scaled


class _ShapeSearch:
    """A greedy search among the shapes [N, 2] of some of the objects."""

    def __init__(self, objective: _Objective, candidates: Tensor) -> None:
        self.objective = objective
        self.candidates = objective.within_ranges([candidates] * len(objective.grids))
        self.candidate_losses = _coverage_loss(objective.ious(self.candidates)).split(len(candidates))

    def swap(self, shapes: GridShapes) -> GridShapes:
        """Returns the shapes after replacing each in turn with the best candidate, wherever that is an improvement."""
        losses = _coverage_loss(self.objective.ious(shapes))
        shapes = [grid_shapes.clone() for grid_shapes in shapes]
        slots = [(level, index) for level, grid_shapes in enumerate(shapes) for index in range(len(grid_shapes))]
        for _ in range(_SWAP_ROUNDS):
            for row, (level, index) in reversed(list(enumerate(slots))):
                loss, candidate = self._best_addition(level, losses.index_fill(0, torch.tensor(row), math.inf).amin(0))
                if loss < losses.amin(0) @ self.objective.weights:
                    shapes[level][index] = self.candidates[level][candidate]
                    losses[row] = self.candidate_losses[level][candidate]
        return shapes

    def grow(self, cells: list[int], budget: int, cost_exponent: float) -> GridShapes:
        """Returns shapes that start from one in each grid, and are added greedily while the budget lasts.

        A shape costs its grid's number of `cells`. The next one has the highest gain / cost ** cost_exponent.
        """
        shapes = self.swap([candidates[:1] for candidates in self.candidates])
        budget -= sum(cells)
        while levels := [level for level, cost in enumerate(cells) if cost <= budget and len(shapes[level]) < _MAX_K]:
            losses = _coverage_loss(self.objective.ious(shapes).amax(0))
            additions = {level: self._best_addition(level, losses) for level in levels}
            gains = {level: float(losses @ self.objective.weights) - loss for level, (loss, _) in additions.items()}
            level = max(levels, key=lambda level: gains[level] / cells[level] ** cost_exponent)
            if gains[level] < 1e-6:
                break
            shapes[level] = torch.cat([shapes[level], self.candidates[level][additions[level][1]][None]])
            budget -= cells[level]
        return shapes

    def _best_addition(self, level: int, losses: Tensor) -> tuple[float, int]:
        """Returns the lowest loss that one more shape on this grid gives, and that candidate. `losses` is [G]."""
        loss, candidate = (self.candidate_losses[level].minimum(losses) @ self.objective.weights).min(0)
        return float(loss), int(candidate)


@torch.enable_grad()
def _refine(objective: _Objective, shapes: GridShapes) -> GridShapes:
    """Returns the shapes after gradient descent. It follows the gradient's sign, so that rare shapes move too."""
    for step_size in torch.logspace(-1.2, -2.5, _REFINE_STEPS):
        shapes = [grid_shapes.detach().requires_grad_() for grid_shapes in shapes]
        gradients = torch.autograd.grad(objective(shapes), shapes)
        steps = ((-step_size * gradient.sign()).exp() for gradient in gradients)
        shapes = objective.within_ranges([each.detach() * step for each, step in zip(shapes, steps, strict=True)])
    return shapes
