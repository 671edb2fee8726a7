"""The pyramid gives one map for each grid, whatever maps the backbone has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ssd_lightning.structures import Maps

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

    def forward(self, maps: Maps) -> list[Tensor]:
        maps = dict(maps)
        for index, (source, layer) in enumerate(zip(self.sources, self.layers, strict=True), self._first):
            maps[index] = layer(maps[source])
        return self.neck([maps[index] for index in self.levels])


class Resize(nn.Module):
    def __init__(self, cells: Cells) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, map_: Tensor) -> Tensor:
        if map_.shape[2] >= self.cells[0] and map_.shape[3] >= self.cells[1]:
            return F.adaptive_avg_pool2d(map_, self.cells)
        return F.interpolate(map_, self.cells, mode="bilinear")


def approach(source: Cells, cells: Cells) -> tuple[nn.Module, int]:
    """A resize, if one is needed, and the stride at which a padded 3x3 convolution after it gives `cells`."""
    if tuple((side + 1) // 2 for side in source) == cells:
        return nn.Identity(), 2
    return Resize(cells), 1


def _distance(a: Cells, b: Cells) -> float:
    return sum(abs(math.log(one / other)) for one, other in zip(a, b, strict=True))
