"""The multi-scale head: from a backbone's maps to a score and a box for every default box."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ssd_lightning.model.anchors import Anchors, DefaultBoxes
from ssd_lightning.model.cached import cached_property
from ssd_lightning.model.coder import Coder
from ssd_lightning.model.pyramid import HeadDesign, MapShape, Pyramid
from ssd_lightning.structures import FeatureMaps


@dataclass
class Predictions:
    """A head's raw outputs, in float32, and what they stand for."""

    logits: Tensor  # [B, A, C], or [B, A, 1 + C] with the background first
    offsets: Tensor  # [B, A, 4]
    anchors: DefaultBoxes
    coder: Coder
    background: bool

    @cached_property
    def boxes(self) -> Tensor:
        """[B, A, 4], in fractions of the image."""
        return self.coder.decode(self.offsets, self.anchors)

    @cached_property
    def scores(self) -> Tensor:
        """[B, A, C], without gradients."""
        logits = self.logits.detach()
        scores = logits.softmax(dim=-1)[..., 1:] if self.background else logits.sigmoid()
        return scores * self.anchors.usable[..., None] if self.anchors.spec.border == "ignore" else scores

    def at(self, image: Tensor, box: Tensor) -> "Predictions":
        """Those of some default boxes in some images, with the shape of these two, [N], in place of [B, A]."""
        rows = image * len(self.anchors) + box
        logits, offsets = (each.flatten(0, 1).index_select(0, rows) for each in (self.logits, self.offsets))
        return replace(self, logits=logits, offsets=offsets, anchors=self.anchors.at(box))

    def detached(self) -> "Predictions":
        return replace(self, logits=self.logits.detach(), offsets=self.offsets.detach())


class MultiScaleHead(nn.Module):
    """A pyramid and its predictors, built to fit an anchor spec.

    Args:
        background: Classes compete in a softmax with a background column. Otherwise each has its own sigmoid.
        bias: Where the classes' logits start.
    """

    def __init__(
        self,
        maps: Sequence[MapShape],
        classes: int,
        anchors: Anchors,
        design: HeadDesign,
        coder: Coder,
        background: bool,
        bias: float = 0.0,
    ) -> None:
        super().__init__()
        self.coder, self.background, self.columns = coder, background, classes + background
        self.anchors = DefaultBoxes(anchors)
        self.pyramid = Pyramid(maps, anchors.cells, design)
        levels = list(zip(self.pyramid.channels, anchors.ks, strict=True))
        self.classify = nn.ModuleList(design.predictor(channels, k * self.columns) for channels, k in levels)
        self.locate = nn.ModuleList(design.predictor(channels, k * 4) for channels, k in levels)
        for predictor in self.classify:
            *_, last = (layer.bias for layer in predictor.modules() if isinstance(layer, nn.Conv2d))
            assert last is not None
            last.detach().view(-1, self.columns).zero_()[:, background:] = bias

    def forward(self, maps: FeatureMaps) -> Predictions:
        levels = self.pyramid(maps)
        logits, offsets = _per_box(self.classify, levels, self.columns), _per_box(self.locate, levels, 4)
        return Predictions(logits, offsets, self.anchors, self.coder, self.background)


def _per_box(predictors: nn.ModuleList, levels: list[Tensor], columns: int) -> Tensor:
    outputs = (predictor(level) for predictor, level in zip(predictors, levels, strict=True))
    return torch.cat(
        [output.permute(0, 2, 3, 1).reshape(output.shape[0], -1, columns) for output in outputs], 1
    ).float()
