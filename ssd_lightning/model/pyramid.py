"""The pyramid gives one map for each grid, whatever maps the backbone has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssd_lightning.model.precision import full_precision
from ssd_lightning.structures import FeatureMaps

Cells = tuple[int, int]


class MapShape(NamedTuple):
    channels: int
    cells: Cells  # rows, columns


class HeadDesign(ABC):
    """The layers of a head. The pyramid decides where they go. Each builder also returns its output's channels."""

    def tap(self, channels: int) -> tuple[nn.Module, int]:
        """What a backbone's map passes through before anything uses it."""
        return nn.Identity(), channels

    @abstractmethod
    def derive(self, source: MapShape, cells: Cells, depth: int) -> tuple[nn.Module, int]:
        """What makes a map of `cells` from one of another size. `depth` maps were made before it."""

    def neck(self, channels: Sequence[int]) -> nn.Module:
        """What the list of all the grids' maps passes through, keeping their shapes."""
        return nn.Identity()

    @abstractmethod
    def predictor(self, channels: int, outputs: int) -> nn.Module:
        """What gives a grid's class or box outputs. Its last convolution has a bias."""


class Pyramid(nn.Module):
    """For each grid, taps the backbone's map of that size, or makes one from the nearest map so far.

    Attributes:
        taps: The places of the backbone's maps that it reads.
    """

    def __init__(self, maps: Sequence[MapShape], grids: Sequence[Cells], design: HeadDesign) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        # Every layer reads one map and appends another to a list that starts with the backbone's.
        self.sources: list[int] = []
        self.levels: list[int] = []
        shapes = list(maps)
        available = list(range(len(maps)))

        def append(source: int, layer: nn.Module, channels: int, cells: Cells) -> int:
            self.layers.append(layer)
            self.sources.append(source)
            shapes.append(MapShape(channels, cells))
            available.append(len(shapes) - 1)
            return available[-1]

        depth = 0
        for cells in grids:
            index = min(reversed(available), key=lambda i: _distance(shapes[i].cells, cells))
            if index < len(maps):
                available.remove(index)
                index = append(index, *design.tap(shapes[index].channels), shapes[index].cells)
            if shapes[index].cells != cells:
                index = append(index, *design.derive(shapes[index], cells, depth), cells)
                depth += 1
            self.levels.append(index)
        self.channels = [shapes[index].channels for index in self.levels]
        self.taps, self._first = {source for source in self.sources if source < len(maps)}, len(maps)
        self.neck = design.neck(self.channels)

    def forward(self, maps: FeatureMaps) -> list[Tensor]:
        maps = dict(maps)
        for index, (source, layer) in enumerate(zip(self.sources, self.layers, strict=True), self._first):
            maps[index] = layer(maps[source])
        return self.neck([maps[index] for index in self.levels])


class Resize(nn.Module):
    """Adaptive average pooling to fewer cells, or bilinear interpolation to more.

    Both are products with a matrix for each axis. torch's own kernels have gradients that differ from run to run on
    CUDA, and its pooling fails on Apple's GPUs and in ONNX unless the sizes divide.
    """

    def __init__(self, cells: Cells) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, map_: Tensor) -> Tensor:
        source = [int(side) for side in map_.shape[2:]]
        weights = _pooling if source[0] >= self.cells[0] and source[1] >= self.cells[1] else _interpolation
        precise = torch.promote_types(map_.dtype, torch.float32)
        down, across = (
            weights(torch.arange(new, device=map_.device)[:, None], torch.arange(old, device=map_.device), new, old)
            for old, new in zip(source, self.cells, strict=True)
        )
        with full_precision(map_):
            resized = across.to(precise) @ map_.permute(0, 2, 3, 1).to(precise)  # [B, rows, new columns, channels]
            resized = down.to(precise) @ resized.flatten(2)
        return resized.reshape(-1, *self.cells, int(map_.shape[1])).permute(0, 3, 1, 2).to(map_.dtype)


def _pooling(cell: Tensor, source_cell: Tensor, cells: int, source_cells: int) -> Tensor:
    """A cell is the mean of the source's cells that it overlaps."""
    overlaps = (cell * source_cells < (source_cell + 1) * cells) & (source_cell * cells < (cell + 1) * source_cells)
    return overlaps.float() / overlaps.float().sum(dim=1, keepdim=True)


def _interpolation(cell: Tensor, source_cell: Tensor, cells: int, source_cells: int) -> Tensor:
    centre = ((cell.float() + 0.5) * (source_cells / cells) - 0.5).clamp(0, source_cells - 1)
    return (1 - (centre - source_cell.float()).abs()).clamp(min=0)


def approach(source: Cells, cells: Cells) -> tuple[nn.Module, int]:
    """A resize, if one is needed, and the stride at which a padded 3x3 convolution after it gives `cells`."""
    if tuple((side + 1) // 2 for side in source) == cells:
        return nn.Identity(), 2
    return Resize(cells), 1


def _distance(a: Cells, b: Cells) -> float:
    return sum(abs(math.log(one / other)) for one, other in zip(a, b, strict=True))
