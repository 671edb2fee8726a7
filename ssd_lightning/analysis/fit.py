"""Choosing default boxes' shapes, and how many each grid has, for the highest mean best IoU with some objects."""

from dataclasses import replace

import torch
from torch import Tensor

from ssd_lightning.analysis.best_iou import Reach, best_iou
from ssd_lightning.boxes import sizes
from ssd_lightning.errors import UserError
from ssd_lightning.model import Anchors

_MOST_K = 9
_SEARCHED, _POLISHED = 4096, 30_000  # objects: more change the result too little to be worth their time
_CANDIDATES, _ROUNDS, _STEPS = 256, 3, 40
Shapes = list[Tensor]  # for each grid, widths and heights [k, 2]


def fit(spec: Anchors, boxes: Tensor, budget: int | None = None) -> Anchors:
    """With the same grids and border. Without a budget of default boxes, with the same `k` too.

    Shapes are exchanged for better ones among the objects' own, which revives those that no object uses, and then
    follow the gradient.
    """
    cells = [rows * columns for rows, columns in spec.cells]
    if budget is not None and budget < sum(cells):
        raise UserError(
            f"budget={budget} is less than one box for each of the {sum(cells):,} cells: use coarser grids."
        )
    boxes = boxes[torch.randperm(len(boxes), generator=torch.Generator().manual_seed(0))]
    search = _Search(spec, boxes[:_SEARCHED])
    affordable = budget is None or sum(spec.counts) <= budget
    starts = [[spec.shapes(level).float() for level in range(len(cells))]] if affordable else []
    if budget is not None:
        starts += [search.grown(cells, budget, thrift) for thrift in (0.3, 1.0)]
    shapes = max(map(search.exchanged, starts), key=search.score)
    found = [_as_spec(spec, _polished(spec, shapes, boxes[:_POLISHED])), *([spec] if affordable else [])]
    return max(found, key=lambda anchors: float(best_iou(anchors, boxes).mean()))


class _Search:
    def __init__(self, spec: Anchors, boxes: Tensor) -> None:
        self.candidates = sizes(boxes[:_CANDIDATES])
        self.reaches = [Reach(spec, level, boxes) for level in range(len(spec.grids))]
        self.offers = [reach(self.candidates) for reach in self.reaches]

    def score(self, shapes: Shapes) -> float:
        return float(_overlaps(self.reaches, shapes).amax(0).mean())

    def exchanged(self, shapes: Shapes) -> Shapes:
        """Each shape in turn gives way to the candidate that adds most to the others, if that is more than it adds."""
        shapes, held = [each.clone() for each in shapes], _overlaps(self.reaches, shapes)
        slots = [(level, place) for level, each in enumerate(shapes) for place in range(len(each))]
        for row, (level, place) in list(enumerate(slots))[::-1] * _ROUNDS:
            others = held.index_fill(0, torch.tensor(row), 0).amax(0)
            score, best = self.offers[level].maximum(others).mean(1).max(0)
            if score > held.amax(0).mean():
                shapes[level][place], held[row] = self.candidates[best], self.offers[level][best]
        return shapes

    def grown(self, cells: list[int], budget: int, thrift: float) -> Shapes:
        """From one shape in each grid, adds the one with the most gain over cost ** thrift while the budget lasts."""
        shapes = self.exchanged([self.candidates[:1] for _ in cells])
        held, left = _overlaps(self.reaches, shapes).amax(0), budget - sum(cells)
        while levels := [level for level, cost in enumerate(cells) if cost <= left and len(shapes[level]) < _MOST_K]:
            gains = {level: (self.offers[level] - held).clamp_(min=0).mean(1).max(0) for level in levels}
            level = max(levels, key=lambda level: float(gains[level].values) / cells[level] ** thrift)
            gain, best = gains[level]
            if not gain:
                break
            shapes[level] = torch.cat([shapes[level], self.candidates[best][None]])
            held, left = held.maximum(self.offers[level][best]), left - cells[level]
        return shapes


@torch.enable_grad()
def _polished(spec: Anchors, shapes: Shapes, boxes: Tensor) -> Shapes:
    """Steps of shrinking length along the gradient's sign, which serves rare shapes as well as common ones."""
    reaches, ks = [Reach(spec, level, boxes) for level in range(len(shapes))], [len(each) for each in shapes]
    logs = torch.cat(shapes).log()
    for step in torch.logspace(-1.2, -2.5, _STEPS):
        score = _overlaps(reaches, list(logs.requires_grad_().exp().split(ks))).amax(0).mean()
        logs = logs.detach() + step * torch.autograd.grad(score, logs)[0].sign()
    return list(logs.exp().split(ks))


def _overlaps(reaches: list[Reach], shapes: Shapes) -> Tensor:
    return torch.cat([reach(each) for reach, each in zip(reaches, shapes, strict=True)])


def _as_spec(spec: Anchors, shapes: Shapes) -> Anchors:
    ordered = [each[each.prod(1).argsort()].T for each in shapes]

    def rounded(values: Tensor) -> list[float]:
        return [float(f"{value:.4g}") for value in values.tolist()]

    scales, ratios = [rounded((w * h).sqrt()) for w, h in ordered], [rounded(w / h) for w, h in ordered]
    return replace(spec, k=[len(each) for each in shapes], scales=scales, ratios=ratios)
