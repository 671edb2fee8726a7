"""The choices of the `head` group."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation

from ssd_lightning.model.dropout import Dropout
from ssd_lightning.model.pyramid import Cells, HeadDesign, MapShape, resize_and_stride
from ssd_lightning.settings import BelowOne, Count, Whole, component

Widths = Annotated[Sequence[Annotated[int, Field(ge=2)]], Field(min_length=1)]


@component
class PlainHead(HeadDesign):
    """The paper's head: a 1x1 and a 3x3 convolution make each extra feature map, and one convolution predicts.

    Attributes:
        channels: The channels of each extra feature map. The last value repeats.
        batch_norm: Whether the extra layers have BatchNorm.
        unpadded: Go from 5 cells to 3, and from 3 to 1, by leaving out the padding and not by striding.
        kernel: The kernel size of the predictors.
    """

    channels: Widths = (512, 256)
    batch_norm: bool = False
    unpadded: bool = True
    kernel: Literal[1, 3, 5] = 3

    def derive(self, source: MapShape, cells: Cells, depth: int) -> tuple[nn.Module, int]:
        width = self.channels[min(depth, len(self.channels) - 1)]
        conv = partial(Conv2dNormActivation, norm_layer=nn.BatchNorm2d if self.batch_norm else None)
        resize, stride = resize_and_stride(source.cells, cells)
        padding = 1
        if self.unpadded and set(zip(source.cells, cells, strict=True)) <= {(5, 3), (3, 1)}:
            resize, stride, padding = nn.Identity(), 1, 0
        layers = resize, conv(source.channels, width // 2, 1), conv(width // 2, width, 3, stride, padding)
        return _xavier(nn.Sequential(*layers)), width

    def predictor(self, channels: int, outputs: int) -> nn.Module:
        return _xavier(nn.Conv2d(channels, outputs, self.kernel, padding=self.kernel // 2))


@component
class DepthwiseHead(HeadDesign):
    """SSDLite's head, in which every 3x3 convolution is depthwise.

    Attributes:
        channels: The channels of each extra feature map. The last value repeats.
    """

    channels: Widths = (512, 256, 256, 128)

    def derive(self, source: MapShape, cells: Cells, depth: int) -> tuple[nn.Module, int]:
        width = self.channels[min(depth, len(self.channels) - 1)]
        half = width // 2
        resize, stride = resize_and_stride(source.cells, cells)
        layers = _lite(source.channels, half, 1), _lite(half, half, 3, stride, groups=half), _lite(half, width, 1)
        return nn.Sequential(resize, *layers), width

    def predictor(self, channels: int, outputs: int) -> nn.Module:
        return nn.Sequential(_lite(channels, channels, 3, groups=channels), nn.Conv2d(channels, outputs, 1))


@component
class TutorialHead(HeadDesign):
    """The tutorial's head: blocks of convolution, ReLU, BatchNorm and dropout, on the backbone and for each level."""

    channels: Count = 256
    input_dropout: BelowOne = 0.25
    dropout: BelowOne = 0.1

    def tap(self, channels: int) -> tuple[nn.Module, int]:
        return nn.Sequential(nn.ReLU(), Dropout(self.input_dropout), self._block(channels, 1)), self.channels

    def derive(self, source: MapShape, cells: Cells, depth: int) -> tuple[nn.Module, int]:
        resize, stride = resize_and_stride(source.cells, cells)
        return nn.Sequential(resize, self._block(source.channels, stride)), self.channels

    def predictor(self, channels: int, outputs: int) -> nn.Module:
        return nn.Conv2d(channels, outputs, 3, padding=1)

    def _block(self, channels: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(channels, self.channels, 3, stride, padding=1)
        return nn.Sequential(conv, nn.ReLU(), nn.BatchNorm2d(self.channels), Dropout(self.dropout))


@component
class FusedHead(HeadDesign):
    """An FPN-style head: each level has the coarser ones added to it, so that fine grids see the deepest features.

    Attributes:
        channels: The channels of every level.
        dropout: The probability of dropping a whole channel of the backbone's feature maps.
        global_context: Whether every level also gets a projection of the coarsest one's mean over the image.
        residual_blocks: How many blocks of two 3x3 convolutions refine each level but the finest, before it is added to
            the next. They give depth where it is cheap.
    """

    channels: Count = 128
    dropout: BelowOne = 0.1
    global_context: bool = False
    residual_blocks: Whole = 0

    def tap(self, channels: int) -> tuple[nn.Module, int]:
        project = Conv2dNormActivation(channels, self.channels, 1)
        return nn.Sequential(nn.Dropout2d(self.dropout), project), self.channels

    def derive(self, source: MapShape, cells: Cells, depth: int) -> tuple[nn.Module, int]:
        resize, stride = resize_and_stride(source.cells, cells)
        return nn.Sequential(resize, Conv2dNormActivation(self.channels, self.channels, 3, stride)), self.channels

    def neck(self, channels: Sequence[int]) -> nn.Module:
        return _TopDown(channels, self.global_context, self.residual_blocks)

    def predictor(self, channels: int, outputs: int) -> nn.Module:
        return nn.Conv2d(channels, outputs, 1)


class _TopDown(nn.Module):
    """Adds the upsampled coarser levels to each level, and passes each sum through a 3x3 convolution."""

    def __init__(self, channels: Sequence[int], global_context: bool, residual_blocks: int) -> None:
        super().__init__()
        self.blend = nn.ModuleList(Conv2dNormActivation(width, width, 3) for width in channels)
        self.context = nn.Conv2d(channels[-1], channels[-1], 1) if global_context else None
        self.refine = nn.ModuleList(
            nn.Sequential(*(BasicBlock(width, width) for _ in range(residual_blocks if level else 0)))
            for level, width in enumerate(channels)
        )

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        coarsest = levels[-1]
        if self.context:
            coarsest = coarsest + self.context(coarsest.mean(dim=(2, 3), keepdim=True))
        fused = [self.refine[-1](coarsest)]
        for level, refine in zip(levels[-2::-1], self.refine[-2::-1], strict=True):
            fused.insert(0, refine(level + F.interpolate(fused[0], level.shape[2:], mode="nearest-exact")))
        return [blend(level) for blend, level in zip(self.blend, fused, strict=True)]


_lite = partial(
    Conv2dNormActivation, norm_layer=partial(nn.BatchNorm2d, eps=1e-3, momentum=0.03), activation_layer=nn.ReLU6
)


def _xavier(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return module
