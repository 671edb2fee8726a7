"""Each object's best IoU with the default boxes, taking their positions into account as well as their shapes."""

import torch
from torch import Tensor

from ssd_lightning.boxes import centres, iou, sizes
from ssd_lightning.model import Anchors, DefaultBoxes

_PAIRS_PER_CHUNK = 2**20


def best_iou(spec: Anchors, boxes: Tensor) -> Tensor:
    """Returns the highest IoU [G] that each of the boxes [G, 4] has with any default box."""
    if spec.border == "clip":  # clipping can make a farther box fit better than the nearest, so all are compared
        anchors = DefaultBoxes(spec).boxes
        chunks = boxes.split(max(1, _PAIRS_PER_CHUNK // len(anchors)))
        return torch.cat([iou(chunk[:, None], anchors).amax(1) for chunk in chunks])
    levels = range(len(spec.grids))
    return torch.cat([GridIoU(spec, level, boxes)(spec.shapes(level).float()) for level in levels]).amax(0)


class GridIoU:
    """Computes the IoU that a default box of any shape would have with each object, at the best cell of one grid.

    The best cell is the one nearest to the object's centre, so no other is tried. Default boxes are not clipped.
    Tensors here have x and y along their first axis: they broadcast to [2, S, G] for S shapes.
    """

    def __init__(self, spec: Anchors, level: int, boxes: Tensor) -> None:
        self.inside_only = spec.border == "ignore"
        self.step = torch.tensor(spec.step(level)).view(2, 1, 1)
        self.last_cell = torch.tensor(spec.cells[level][::-1]).view(2, 1, 1) - 1
        self.object_centre = centres(boxes).T[:, None].contiguous()
        self.object_size = sizes(boxes).T[:, None].contiguous()
        self.nearest_cell = (self.object_centre / self.step).floor().clamp(min=0).minimum(self.last_cell)

    def __call__(self, shapes: Tensor) -> Tensor:
        """Returns the IoUs [S, G] for widths and heights [S, 2], and is differentiable in those."""
        shape = shapes.T[..., None]
        if not self.inside_only:
            return self._iou_at(self.nearest_cell, shape)
        # Only the cells from `first` to `last` keep a box of this shape inside the image.
        margin = shape.detach() / 2 - 1e-6
        first = (margin / self.step - 0.5).ceil()
        last = ((1 - margin) / self.step - 0.5).floor().minimum(self.last_cell)
        fits = (first <= last).all(dim=0)
        return self._iou_at(self.nearest_cell.clamp(first, last), shape) * fits

    def _iou_at(self, cell: Tensor, shape: Tensor) -> Tensor:
        size = self.object_size
        distance = ((cell + 0.5) * self.step - self.object_centre).abs()
        width, height = ((size / 2 - distance) + shape / 2).minimum(size.minimum(shape)).clamp(min=0)
        intersection = width * height
        return intersection / (size[0] * size[1] + shape[0] * shape[1] - intersection)
