"""Backbones turn images into maps. This file has their base class, and the one that wraps any timm model."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Self

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from ssd_lightning.errors import UserError
from ssd_lightning.model.pyramid import MapShape
from ssd_lightning.model.timm_features import TimmFeatures
from ssd_lightning.settings import Size, checked, pair
from ssd_lightning.structures import Maps


class Backbone(nn.Module):
    """Normalises uint8 RGB images of one size and gives `body`'s maps of them, finest first.

    `body` returns a list of feature maps, or yields them one by one. A body that yields them is run only as far as
    the last map that is asked for.

    Attributes:
        maps: The maps' shapes, measured by running the body once.
        name: For people.
        from_hub: Its weights are the published ones for good, so a checkpoint need not hold them.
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
        self.body, self.size, self.frozen, self.from_hub = body, pair(size), frozen, frozen and pretrained
        self.name, self.pretrained = type(self).__name__, pretrained
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))
        try:
            self.maps, self._parameter_names = self._measure()
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(f"data.size={size} does not suit this backbone ({error}): try another size.") from None
        if frozen:
            self.requires_grad_(False)
        self.body.train()  # which clears what some models cache of their weights in eval mode
        self.train()

    def forward(self, images: Tensor, taps: Collection[int] | None = None) -> Maps:
        """Returns the feature maps whose indices are in `taps`, or all. The stages after the last one are not run."""
        images = images.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.std)
        maps = self._first_maps(images, None if taps is None else max(taps) + 1)
        return {index: map_ for index, map_ in enumerate(maps) if taps is None or index in taps}

    def parameters_for(self, taps: Collection[int]) -> list[nn.Parameter]:
        """Returns the parameters that the feature maps in `taps` depend on, frozen or not."""
        names = set[str]().union(*(self._parameter_names[index] for index in taps))
        return [parameter for name, parameter in self.named_parameters() if name in names]

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def checksum(self) -> str:
        """Of the weights as float32, whatever their device and memory format."""
        total = hashlib.sha256()
        for tensor in self.state_dict().values():
            total.update(tensor.detach().cpu().float().contiguous().numpy().data)
        return total.hexdigest()

    def _first_maps(self, images: Tensor, count: int | None) -> Iterable[Tensor]:
        return islice(self.body(images), count)

    def _measure(self) -> tuple[list[MapShape], list[set[str]]]:
        """Runs the body once. Returns each map's shape, and the names of the parameters that it depends on."""
        weights = {
            name: weight.detach().requires_grad_(weight.is_floating_point()) for name, weight in self.named_parameters()
        }
        # Only the structure of the graph is needed, so no activation is kept for a backward pass.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            maps = torch.func.functional_call(self.eval(), weights, torch.zeros(1, 3, *self.size)).values()
        shapes = [MapShape(map_.shape[1], (map_.shape[2], map_.shape[3])) for map_ in maps]
        names = [{name for name, weight in weights.items() if weight in leaves} for leaves in map(_leaves, maps)]
        return shapes, names


class TimmBackbone(Backbone):
    """Any timm model that gives feature maps, convolutional or ViT.

    Args:
        name: timm's name for it.
        pretrained: Start from the published weights.
        frozen: Never train it. The variants of a sweep share a frozen backbone.
        layers: The stages, or a ViT's blocks, to take maps from. Maps of one size are joined. Unset: every stage, or
            the last block and the one at two thirds of the depth.
        size: The input's size.
    """

    @checked
    def __init__(
        self,
        name: str = "vit_small_patch14_dinov2.lvd142m",
        pretrained: bool = True,
        frozen: bool = True,
        layers: Sequence[int] | None = None,
        *,
        size: Size = 280,
    ) -> None:
        body = TimmFeatures(name, pretrained, layers, pair(size))
        published = body.published
        super().__init__(body, size, frozen, pretrained, published["mean"], published["std"])
        self.name = name

    def _first_maps(self, images: Tensor, count: int | None) -> Iterable[Tensor]:
        return self.body(images, count)


def _leaves(output: Tensor) -> set[Tensor]:
    """Returns the tensors that a backward pass from `output` would give a gradient."""
    seen, stack = set(), [output.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
