"""The base class of backbones, which turn images into feature maps, and the one that wraps any timm model."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Self, cast

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from ssd_lightning.errors import UserError
from ssd_lightning.model.pyramid import MapShape
from ssd_lightning.model.timm_features import BUILD_ERRORS, TimmFeatures, outline_of
from ssd_lightning.settings import RemembersArguments, Size, Whole, checked, pair
from ssd_lightning.structures import FeatureMaps


class Backbone(nn.Module, RemembersArguments):
    """Normalises uint8 RGB images of one size and gives `body`'s feature maps of them, finest first.

    `body` returns a list of feature maps, or yields them one by one. A body that yields them is run only as far as
    the last one that is asked for.

    Attributes:
        map_shapes: The shapes of the feature maps, measured by running the body once.
        name: The name that is shown in messages and reports.
        from_hub: Whether its weights are the published ones and never change, so that a checkpoint need not hold them.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        body: nn.Module,
        size: int | tuple[int, int],
        frozen: bool,
        pretrained: bool = False,
        mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        std: Sequence[float] = IMAGENET_DEFAULT_STD,
    ) -> None:
        super().__init__()
        self.body = body
        self.size = pair(size)
        self.frozen = frozen
        self._frozen_norms: list[str] = []
        self.pretrained = pretrained
        self.from_hub = frozen and pretrained
        self.name = type(self).__name__
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))
        try:
            self.map_shapes, self._parameter_names = self._measure()
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(f"data.size={size} does not suit this backbone ({error}): try another size.") from error
        if frozen:
            self.requires_grad_(False)
        self.body.train()  # which clears what some models cache of their weights in eval mode
        self.train()

    def forward(self, images: Tensor, taps: Collection[int] | None = None) -> FeatureMaps:
        """Returns the feature maps whose indices are in `taps`, or all. The stages after the last one are not run."""
        images = images.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.std)
        feature_maps = self._first_feature_maps(images, None if taps is None else max(taps) + 1)
        return {index: each for index, each in enumerate(feature_maps) if taps is None or index in taps}

    def parameters_for(self, taps: Collection[int]) -> list[nn.Parameter]:
        """Returns the parameters that the feature maps in `taps` depend on, frozen or not."""
        names = set[str]().union(*(self._parameter_names[index] for index in taps))
        return [parameter for name, parameter in self.named_parameters() if name in names]

    def freeze_first(self, stages: int) -> None:
        """Freezes the layers that the first `stages` feature maps depend on, with their BatchNorm statistics."""
        if stages >= (count := len(self.map_shapes)) and not self.frozen:
            raise UserError(f"would freeze all {count} of the backbone's feature maps: set it lower.", "freeze_at")
        names = set[str]().union(*self._parameter_names[:stages])
        for name in names:
            self.get_parameter(name).requires_grad_(False)
        layers = {name.rpartition(".")[0] for name in names}
        self._frozen_norms = [name for name in layers if isinstance(self.get_submodule(name), nn.BatchNorm2d)]
        self.set_frozen_layers_to_eval()

    def set_frozen_layers_to_eval(self) -> None:
        """Puts the frozen layers in evaluation mode, where training leaves their BatchNorm statistics alone."""
        for layer in self.children() if self.frozen else map(self.get_submodule, self._frozen_norms):
            layer.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self.frozen)
        self.set_frozen_layers_to_eval()
        return self

    def checksum(self) -> str:
        """Returns a hash of the weights as float32, whatever their device and memory format."""
        total = hashlib.sha256()
        for tensor in self.state_dict().values():
            total.update(tensor.detach().cpu().float().contiguous().numpy().data)
        return total.hexdigest()

    def _first_feature_maps(self, images: Tensor, count: int | None) -> Iterable[Tensor]:
        return islice(self.body(images), count)

    def _measure(self) -> tuple[list[MapShape], list[set[str]]]:
        """Runs the body once. Returns each feature map's shape, and the names of the parameters that it depends on."""
        weights = {
            name: weight.detach().requires_grad_(weight.is_floating_point()) for name, weight in self.named_parameters()
        }
        # Only the structure of the graph is needed, so no activation is kept for a backward pass.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            feature_maps = torch.func.functional_call(self.eval(), weights, torch.zeros(1, 3, *self.size)).values()
        shapes = [MapShape(each.shape[1], (each.shape[2], each.shape[3])) for each in feature_maps]
        names = []
        for feature_map in feature_maps:
            leaves = _leaves(feature_map)
            names.append({name for name, weight in weights.items() if weight in leaves})
        return shapes, names


class TimmBackbone(Backbone):
    """Any timm model that gives feature maps, convolutional or ViT.

    Args:
        name: timm's name for it.
        pretrained: Start from the published weights.
        frozen: Never train it. The variants of a sweep share a frozen backbone.
        layers: The stages, or a ViT's blocks, to take feature maps from. Those of one size are concatenated.
            The default is every stage, or the last block and the one at two thirds of the depth.
        freeze_at: How many of the first stages stay frozen in a backbone that trains, as detectron2's FREEZE_AT.
        size: The input's size.
    """

    @checked
    def __init__(
        self,
        name: str = "vit_small_patch14_dinov2.lvd142m",
        pretrained: bool = True,
        frozen: bool = True,
        layers: Sequence[int] | None = None,
        freeze_at: Whole = 0,
        *,
        size: Size = 280,
    ) -> None:
        try:
            body = TimmFeatures(name, pretrained, layers, pair(size))
        except BUILD_ERRORS as error:
            raise _build_error(name, layers, size, error) from None
        try:
            super().__init__(body, size, frozen, pretrained, body.published["mean"], body.published["std"])
        except UserError as error:
            raise _build_error(name, layers, size, error.__cause__ or error) from None
        self.name = name
        self.freeze_first(freeze_at)

    def _measure(self) -> tuple[list[MapShape], list[set[str]]]:
        try:
            return super()._measure()
        except BUILD_ERRORS:
            cast(TimmFeatures, self.body).round_size()
            return super()._measure()

    def _first_feature_maps(self, images: Tensor, count: int | None) -> Iterable[Tensor]:
        return self.body(images, count)


def _build_error(name: str, layers: Sequence[int] | None, size: Size, error: BaseException) -> UserError:
    """Returns the error for a timm model that has failed. It blames the size only if the published size works."""
    _, height, width = outline_of(name, layers).pretrained_cfg["input_size"]
    reason = " ".join(str(error).split())[:200]
    if pair(size) != (height, width):
        with suppress(*BUILD_ERRORS), torch.no_grad():
            TimmFeatures(name, False, layers, (height, width)).eval()(torch.zeros(1, 3, height, width))
            published = height if height == width else [height, width]
            return UserError(f"data.size={size} does not suit {name} ({reason}): it was made for {published}.")
    return UserError(f"{name!r} fails as a backbone even at its own size ({reason}): choose another.", "name")


def _leaves(output: Tensor) -> set[Tensor]:
    """Returns the tensors that a backward pass from `output` would give a gradient."""
    seen, stack = set(), [output.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
