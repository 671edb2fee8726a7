"""The base class of head designs, and the pyramid that gives a feature map for each grid from any backbone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ssd_lightning.model.precision import full_precision
from ssd_lightning.model.predictions import Predictions
from ssd_lightning.structures import FeatureMaps

if TYPE_CHECKING:
    from ssd_lightning.training.match import Match

Cells = tuple[int, int]


class MapShape(NamedTuple):
    """The shape of a feature map for one image."""

    channels: int
    cells: Cells  # rows, columns


class HeadDesign(ABC):
    """A choice of the `head` group: which layers a head is made of, and what it outputs.

    `Pyramid` and `MultiScaleHead` call the first four methods to build the layers, and decide where those go.
    The last three let a head predict more than classes and boxes, such as IoU or centerness.
    """

    def tap(self, channels: int) -> tuple[nn.Module, int]:
        """Returns the lateral layer that a backbone's feature map passes through first, and its output channels."""
        return nn.Identity(), channels

    @abstractmethod
    def derive(self, source: MapShape, cells: Cells, depth: int) -> tuple[nn.Module, int]:
        """Returns the layer that makes a feature map of `cells` from one of another size, and its output channels.

        `depth` is the number of feature maps that were derived before this one.
        """

    def neck(self, channels: Sequence[int]) -> nn.Module:
        """Returns the module that the list of all levels passes through. It must keep their shapes."""
        return nn.Identity()

    @abstractmethod
    def predictor(self, channels: int, outputs: int) -> nn.Module:
        """Returns the layers that predict one output on one level. Their last convolution must have a bias."""

    def extra_outputs(self) -> dict[str, int]:
        """Returns the name and width of each further output, which becomes `Predictions.extra[name]`, [B, A, width]."""
        return {}

    def extra_losses(self, predictions: Predictions, match: "Match") -> dict[str, Tensor]:
        """Returns further loss terms by name, each [B]. They are added to those of the loss, and normalised alike."""
        return {}

    def rescore(self, scores: Tensor, predictions: Predictions) -> Tensor:
        """Returns the scores that NMS ranks by, [B, A, C], given the class probabilities in that shape.

        Do not read `predictions.scores` here: it calls this method.
        """
        return scores


class Pyramid(nn.Module):
    """Gives a level for each grid: the backbone's feature map of that size, or one derived from the nearest so far.

    Every layer reads one feature map and appends another to a list that starts with those of the backbone.

    Attributes:
        sources: For each layer, the index in that list of the feature map that it reads.
        output_cells: For each layer, the rows and columns of the feature map that it gives.
        levels: For each grid, the index in that list of its feature map.
        channels: The number of channels of each level.
        taps: The indices of the backbone's feature maps that are read.
    """

    def __init__(self, map_shapes: Sequence[MapShape], grids: Sequence[Cells], design: HeadDesign) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.sources: list[int] = []
        self.levels: list[int] = []
        self._backbone_maps = len(map_shapes)
        shapes = list(map_shapes)
        available = list(range(self._backbone_maps))

        def append(source: int, layer: nn.Module, channels: int, cells: Cells) -> int:
            self.layers.append(layer)
            self.sources.append(source)
            shapes.append(MapShape(channels, cells))
            available.append(len(shapes) - 1)
            return available[-1]

        depth = 0
        for cells in grids:
            index = min(reversed(available), key=lambda i: _distance(shapes[i].cells, cells))
            if index < self._backbone_maps:
                available.remove(index)
                index = append(index, *design.tap(shapes[index].channels), shapes[index].cells)
            if shapes[index].cells != cells:
                index = append(index, *design.derive(shapes[index], cells, depth), cells)
                depth += 1
            self.levels.append(index)
        self.map_shapes = list(map_shapes)
        self.output_cells = [shape.cells for shape in shapes[self._backbone_maps :]]
        self.channels = [shapes[index].channels for index in self.levels]
        self.taps = {source for source in self.sources if source < self._backbone_maps}
        self.neck = design.neck(self.channels)

    def origins(self) -> list[int]:
        """Returns, for each grid, the index of the backbone's feature map that its level is made from."""
        origins = list(range(self._backbone_maps))
        for source in self.sources:
            origins.append(origins[source])
        return [origins[index] for index in self.levels]

    def forward(self, feature_maps: FeatureMaps) -> list[Tensor]:
        feature_maps = dict(feature_maps)
        for index, (source, layer) in enumerate(zip(self.sources, self.layers, strict=True), self._backbone_maps):
            feature_maps[index] = layer(feature_maps[source])
        return self.neck([feature_maps[index] for index in self.levels])


class Resize(nn.Module):
    """Adaptive average pooling to fewer cells, or bilinear interpolation to more.

    Both are products with a matrix for each axis. torch's own kernels have gradients that differ from run to run on
    CUDA, and its pooling fails on Apple's GPUs and in ONNX unless the sizes divide.
    """

    def __init__(self, cells: Cells) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, feature_map: Tensor) -> Tensor:
        source = [int(side) for side in feature_map.shape[2:]]
        weights = _pooling if source[0] >= self.cells[0] and source[1] >= self.cells[1] else _interpolation
        precise = torch.promote_types(feature_map.dtype, torch.float32)
        down, across = (
            weights(
                torch.arange(new, device=feature_map.device)[:, None],
                torch.arange(old, device=feature_map.device),
                new,
                old,
            )
            for old, new in zip(source, self.cells, strict=True)
        )
        with full_precision(feature_map):
            channels_last = feature_map.permute(0, 2, 3, 1).to(precise)
            resized = across.to(precise) @ channels_last  # [B, rows, new columns, channels]
            resized = down.to(precise) @ resized.flatten(2)
        return resized.reshape(-1, *self.cells, int(feature_map.shape[1])).permute(0, 3, 1, 2).to(feature_map.dtype)


def _pooling(cell: Tensor, source_cell: Tensor, cells: int, source_cells: int) -> Tensor:
    """Returns the weights that make each cell the mean of the source cells that it overlaps."""
    overlaps = (cell * source_cells < (source_cell + 1) * cells) & (source_cell * cells < (cell + 1) * source_cells)
    return overlaps.float() / overlaps.float().sum(dim=1, keepdim=True)


def _interpolation(cell: Tensor, source_cell: Tensor, cells: int, source_cells: int) -> Tensor:
    """Returns the weights of linear interpolation at each cell's centre."""
    centre = ((cell.float() + 0.5) * (source_cells / cells) - 0.5).clamp(0, source_cells - 1)
    return (1 - (centre - source_cell.float()).abs()).clamp(min=0)


def resize_and_stride(source: Cells, cells: Cells) -> tuple[nn.Module, int]:
    """Returns a resize, if one is needed, and the stride at which a padded 3x3 convolution then gives `cells`."""
    if tuple((side + 1) // 2 for side in source) == cells:
        return nn.Identity(), 2
    return Resize(cells), 1


def _distance(a: Cells, b: Cells) -> float:
    return sum(abs(math.log(one / other)) for one, other in zip(a, b, strict=True))
