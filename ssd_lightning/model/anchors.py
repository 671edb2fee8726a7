"""The anchor spec, from which the pyramid, the heads and the default boxes are all derived."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from ssd_lightning import limits
from ssd_lightning.boxes import corners
from ssd_lightning.errors import UserError
from ssd_lightning.settings import Count, Positive, Size, component, pair


@component
class Anchors:
    """Where the default boxes lie and what shapes they have. Sizes are fractions of the image's sides.

    Attributes:
        grids: Cells per side at each scale, finest first. An entry may be (rows, columns).
        k: Boxes per cell, for all grids or for each: a square, for even `k` a larger square, then pairs
            with ratios r and 1/r for r = 2, 3, 4...
        zoom: A box's side, counted in cells of its grid and at most the image. The larger square is sqrt(2) times that.
        scales: In place of `zoom`, each grid's size. The larger square is the geometric mean of it and the
            next, so one more may follow the last grid's. An entry may list a size for each of its `k` boxes.
        ratios: In place of those that `k` gives, each box's width over height: one list, or one for each grid.
        steps: Each grid's distance between centres, where its cells do not tile the image exactly.
        border: What becomes of boxes that cross the image's edge.
        strides: In place of `grids`, the side of each grid's cells in input pixels, so that the grids follow the
            input size. `for_input` turns them into grids.
    """

    grids: Annotated[Sequence[Size], Field(min_length=1)] = (20, 10, 5)
    k: Count | Sequence[Count] = 4
    zoom: Positive = 3.0
    scales: Sequence[Positive | Sequence[Positive]] | None = None
    ratios: Sequence[Positive] | Sequence[Sequence[Positive]] | None = None
    steps: Sequence[Positive] | None = None
    border: Literal["keep", "clip", "ignore"] = "keep"
    strides: Annotated[Sequence[Count], Field(min_length=1)] | None = None

    def __post_init__(self) -> None:
        count = self._levels
        if self.strides and list(self.strides) != sorted(self.strides):
            raise UserError(f"should list the smallest stride first, not {list(self.strides)}.", "strides")
        if self.strides and self.steps:
            raise UserError("holds for one input size, and strides follow any: set one of them to null.", "steps")
        if not self.strides and any(math.prod(fine) < math.prod(coarse) for fine, coarse in pairwise(self.cells)):
            raise UserError(f"should list the finest grid first, not {list(self.grids)}.", "grids")
        lists = {"k": self.ks, "scales": self.scales, "ratios": self._ratios, "steps": self.steps}
        for key, values in lists.items():
            allowed_lengths = (count, count + 1) if key == "scales" else (count,)
            if values is not None and len(values) not in allowed_lengths:
                raise UserError(f"should have an entry for each of the {count} grids, not {len(values)}.", key)
        for key in ("scales", "ratios"):
            for entry, k in zip(lists[key] or (), self.ks, strict=False):
                if isinstance(entry, Sequence) and len(entry) != k:
                    raise UserError(f"lists {len(entry)} boxes for a grid whose k is {k}: make them agree.", key)
        if not self.strides and (total := sum(self.counts)) > limits.DEFAULT_BOXES:
            raise UserError(
                f"and k give {total:,} default boxes: use fewer, within the limit of {limits.DEFAULT_BOXES:,}.", "grids"
            )

    def for_input(self, size: int | Sequence[int]) -> Self:
        """Returns the spec with the grids that its `strides` give on an input of this height and width."""
        if not self.strides:
            return self
        height, width = pair(size)
        grids = [(math.ceil(height / stride), math.ceil(width / stride)) for stride in self.strides]
        try:
            return replace(self, grids=grids, strides=None)
        except UserError as error:
            raise UserError(f"anchors.strides are too fine for an input of {height}x{width}: {error}") from None

    def with_shapes(self, shapes: Sequence[Tensor], digits: int = 8) -> Self:
        """Returns the spec with these widths and heights [k, 2] for each grid, and without the grids that get none."""

        def rounded(values: Tensor) -> list[float]:
            return [float(f"{value:.{digits}g}") for value in values.tolist()]

        levels = [level for level, grid_shapes in enumerate(shapes) if len(grid_shapes)]
        return replace(
            self,
            grids=[self.grids[level] for level in levels],
            k=[len(shapes[level]) for level in levels],
            scales=[rounded(shapes[level].prod(dim=1).sqrt()) for level in levels],
            ratios=[rounded(shapes[level][:, 0] / shapes[level][:, 1]) for level in levels],
            steps=[self.steps[level] for level in levels] if self.steps else None,
        )

    @property
    def cells(self) -> list[tuple[int, int]]:
        """The rows and columns of each grid."""
        if self.strides:
            raise UserError("Anchors with strides have no grids yet: call for_input(size) on them.")
        return [pair(grid) for grid in self.grids]

    @property
    def ks(self) -> list[int]:
        """The number of default boxes per cell in each grid."""
        return [self.k] * self._levels if isinstance(self.k, int) else list(self.k)

    @property
    def counts(self) -> list[int]:
        """The number of default boxes in each grid."""
        return [rows * columns * k for (rows, columns), k in zip(self.cells, self.ks, strict=True)]

    def boxes(self) -> Tensor:
        """Returns the default boxes, [A, 4], by grid, row, column and shape: the order of the head's outputs."""
        grids = []
        for level, (rows, columns) in enumerate(self.cells):
            cell = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(-1)
            centre = (cell + 0.5) * torch.tensor(self.step(level), dtype=torch.float64)
            grids.append(corners(*torch.broadcast_tensors(centre[:, None], self.shapes(level))).flatten(0, 1))
        boxes = torch.cat(grids).float()
        return boxes.clamp(0, 1) if self.border == "clip" else boxes

    def step(self, level: int) -> tuple[float, float]:
        """Returns the distance between a grid's centres, across and down."""
        rows, columns = self.cells[level]
        return (self.steps[level], self.steps[level]) if self.steps else (1 / columns, 1 / rows)

    def describe(self) -> list[dict[str, Any]]:
        """Returns a table with a row for each box shape of each grid, in order."""
        return [
            {"grid": f"{rows}x{columns}", "shape": index + 1, "width": round(width, 4), "height": round(height, 4)}
            for level, (rows, columns) in enumerate(self.cells)
            for index, (width, height) in enumerate(self.shapes(level).tolist())
        ]

    def shape_of_boxes(self) -> Tensor:
        """Returns each default box's row in `describe()`, [A]."""
        grids = zip(torch.arange(sum(self.ks)).split(self.ks), self.cells, strict=True)
        return torch.cat([shapes.repeat(math.prod(cells)) for shapes, cells in grids])

    def shapes(self, level: int) -> Tensor:
        """Returns the widths and heights of one cell's boxes, [k, 2]."""
        k = self.ks[level]
        pairs = [ratio for r in range(2, 2 + (k - 1) // 2) for ratio in (r, 1 / r)]
        ratios = self._ratios[level] if self._ratios else [1.0] * (k - len(pairs)) + pairs
        growth = math.sqrt(2)
        if self.scales is None:
            size = (self.zoom / torch.tensor(self.cells[level][::-1]).double()).clamp(max=1).repeat(k, 1)
        else:
            scale, following = [*self.scales, None][level : level + 2]
            size = torch.tensor(scale, dtype=torch.float64).expand(k)[:, None].repeat(1, 2)
            if isinstance(scale, Sequence):
                growth = 1
            elif scale and isinstance(following, float):
                growth = math.sqrt(following / scale)
        if k % 2 == 0 and not self._ratios:
            size[1] *= growth
        stretch = torch.tensor(ratios, dtype=torch.float64).sqrt()
        return size * torch.stack([stretch, 1 / stretch], dim=1)

    @property
    def _levels(self) -> int:
        return len(self.strides or self.grids)

    @property
    def _ratios(self) -> list[Sequence[float]] | None:
        if self.ratios is None:
            return None
        nested = [entry for entry in self.ratios if isinstance(entry, Sequence)]
        return nested or [[entry for entry in self.ratios if isinstance(entry, float)]] * self._levels


class DefaultBoxes(nn.Module):
    """A spec's boxes as tensors that follow the model's device, and stay float32 whatever its precision."""

    bits: Tensor
    usable: Tensor  # [A] bool: false for the boxes that `border=ignore` leaves out of matching, loss and detection

    def __init__(self, spec: Anchors) -> None:
        super().__init__()
        self.spec = spec
        boxes = spec.boxes()
        inside = ((boxes > -1e-6) & (boxes < 1 + 1e-6)).all(dim=1)
        usable = inside if spec.border == "ignore" else torch.ones_like(inside)
        if not usable.any():
            raise UserError("anchors.border=ignore leaves no default box: use smaller boxes, or keep or clip.")
        cell = (1 / torch.tensor(spec.cells).flip(-1)).repeat_interleave(torch.tensor(spec.counts), dim=0)
        # Held as integers, which `module.half()` and its like leave alone.
        self.register_buffer("bits", torch.cat([boxes, cell], dim=1).view(torch.int32), persistent=False)
        self.register_buffer("usable", usable, persistent=False)
        self.key = f"{spec!r} {hash(boxes.numpy().tobytes())}"  # equal for equal default boxes

    def __len__(self) -> int:
        return len(self.usable)

    def at(self, idxs: Tensor) -> Self:
        """Returns the default boxes with these indices."""
        some = copy.copy(self)
        some._buffers = {name: buffer.index_select(0, idxs) for name, buffer in self.named_buffers()}
        return some

    def masked(self, values: Tensor, fill: float) -> Tensor:
        """Returns the values, [..., A], with `fill` for the boxes that are not usable."""
        return values.where(self.usable, fill) if self.spec.border == "ignore" else values

    @property
    def boxes(self) -> Tensor:
        """The corners of each box, [A, 4], in fractions of the image."""
        return self.bits.view(torch.float32)[:, :4]

    @property
    def cell(self) -> Tensor:
        """The width and height of each box's cell, [A, 2]."""
        return self.bits.view(torch.float32)[:, 4:]
