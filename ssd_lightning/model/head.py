"""The multi-scale head, which turns a backbone's feature maps into predictions for every default box."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from ssd_lightning.errors import UserError
from ssd_lightning.model.anchors import Anchors, DefaultBoxes
from ssd_lightning.model.coder import Coder, coder_width
from ssd_lightning.model.predictions import Predictions
from ssd_lightning.model.pyramid import HeadDesign, MapShape, Pyramid
from ssd_lightning.structures import FeatureMaps


class MultiScaleHead(nn.Module):
    """A feature pyramid, and a predictor for each output on each of its levels.

    The outputs are "class", "box", and any that the design adds.

    Args:
        map_shapes: The shapes of the backbone's feature maps.
        classes: The number of classes, without the background.
        background: Whether the classes compete in a softmax with a background column. Otherwise each has a sigmoid.
        bias: The initial value of the classes' logits.

    Attributes:
        widths: For each output, how many values it has for one default box.
    """

    def __init__(
        self,
        map_shapes: Sequence[MapShape],
        classes: int,
        anchors: Anchors,
        design: HeadDesign,
        coder: Coder,
        background: bool,
        bias: float = 0.0,
    ) -> None:
        super().__init__()
        self.design = design
        self.coder = coder
        self.background = background
        extra_widths = _checked_extra_outputs(design)
        self.widths = {"class": classes + background, "box": coder_width(coder), **extra_widths}
        self.anchors = DefaultBoxes(anchors)
        self.pyramid = Pyramid(map_shapes, anchors.cells, design)
        self.classify = self._build_predictors("class")
        self.locate = self._build_predictors("box")
        self.extra = nn.ModuleDict({name: self._build_predictors(name) for name in extra_widths})
        self._initialise_class_bias(bias)

    def forward(self, feature_maps: FeatureMaps) -> Predictions:
        levels = self.pyramid(feature_maps)
        logits = self._predict("class", levels)
        offsets = self._predict("box", levels)
        extra = {name: self._predict(name, levels) for name in self.extra}
        return Predictions(logits, offsets, self.anchors, self.coder, self.background, extra, self.design.rescore)

    @staticmethod
    def predictors_path(output: str) -> str:
        """Returns the name of the submodule that holds an output's predictors, as it appears in the state dict."""
        return {"class": "classify", "box": "locate"}.get(output, f"extra.{output}")

    def predictors(self, output: str) -> nn.ModuleList:
        """Returns an output's predictor for each level of the pyramid."""
        return cast(nn.ModuleList, self.get_submodule(self.predictors_path(output)))

    def _build_predictors(self, output: str) -> nn.ModuleList:
        levels = zip(self.pyramid.channels, self.anchors.spec.ks, strict=True)
        return nn.ModuleList(self.design.predictor(channels, k * self.widths[output]) for channels, k in levels)

    def _initialise_class_bias(self, bias: float) -> None:
        """Starts the logit of every class at `bias`, and that of the background at 0."""
        first_class = 1 if self.background else 0
        for predictor in self.classify:
            last_conv = [layer for layer in predictor.modules() if isinstance(layer, nn.Conv2d)][-1]
            assert last_conv.bias is not None
            bias_per_box = last_conv.bias.detach().view(-1, self.widths["class"])
            bias_per_box[:, :first_class] = 0
            bias_per_box[:, first_class:] = bias

    def _predict(self, output: str, levels: list[Tensor]) -> Tensor:
        """Returns one output for every default box, [B, A, its width], in float32."""
        per_level = []
        for predictor, level in zip(self.predictors(output), levels, strict=True):
            values = predictor(level).permute(0, 2, 3, 1)  # [B, rows, columns, k * width]
            per_level.append(values.reshape(values.shape[0], -1, self.widths[output]))
        return torch.cat(per_level, dim=1).float()


def _checked_extra_outputs(design: HeadDesign) -> dict[str, int]:
    widths = design.extra_outputs()
    for name, width in widths.items():
        if name in ("class", "box") or not name.isidentifier() or hasattr(nn.ModuleDict, name):
            raise UserError(f"{type(design).__name__} cannot call an extra output {name!r}: give it another name.")
        if not isinstance(width, int) or width < 1:
            raise UserError(f"The extra output {name!r} has the width {width!r}: give it a whole number above 0.")
    return widths
