"""An object's best IoU with the default boxes, position included."""

import torch
from torch import Tensor

from ssd_lightning.boxes import centres, iou, sizes
from ssd_lightning.model import Anchors, DefaultBoxes


def best_iou(spec: Anchors, boxes: Tensor) -> Tensor:
    """[G]"""
    if spec.border == "clip":  # a box further off may fit better, for what it loses to the edge
        anchors = DefaultBoxes(spec).boxes
        return torch.cat([iou(part[:, None], anchors).amax(1) for part in boxes.split(max(1, 2**20 // len(anchors)))])
    levels = range(len(spec.grids))
    return torch.cat([Reach(spec, level, boxes)(spec.shapes(level).float()) for level in levels]).amax(0)


class Reach:
    """For one grid: the IoU that boxes of any shape would have with each object, at the best of the grid's cells.

    That is the cell nearest to the object's centre, so no other is looked at. Boxes are not clipped.
    """

    def __init__(self, spec: Anchors, level: int, boxes: Tensor) -> None:
        self.inside = spec.border == "ignore"
        self.step = torch.tensor(spec.step(level)).view(2, 1, 1)
        self.last = torch.tensor(spec.cells[level][::-1]).view(2, 1, 1) - 1
        self.centre, self.size = (part(boxes).T[:, None].contiguous() for part in (centres, sizes))
        self.cell = (self.centre / self.step).floor().clamp(min=0).minimum(self.last)

    def __call__(self, shapes: Tensor) -> Tensor:
        """[S, G], from widths and heights [S, 2]. It has gradients."""
        shape, cell = shapes.T[..., None], self.cell
        if self.inside:
            margin = shape.detach() / 2 - 1e-6
            first, last = (margin / self.step - 0.5).ceil(), ((1 - margin) / self.step - 0.5).floor().minimum(self.last)
            cell = cell.clamp(first, last)
        apart = ((cell + 0.5) * self.step - self.centre).abs()
        width, height = ((self.size / 2 - apart) + shape / 2).minimum(self.size.minimum(shape)).clamp(min=0)
        shared = width * height
        overlap = shared / (self.size[0] * self.size[1] + shape[0] * shape[1] - shared)
        return overlap * (first <= last).all(dim=0) if self.inside else overlap
