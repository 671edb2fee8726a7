"""Backbones turn images into maps. This file has their base class, and the one that wraps any timm model."""

import hashlib
import logging
import math
from collections.abc import Sequence
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models._features import FeatureGetterNet
from torch import Tensor, nn

from ssd_lightning.errors import UserError, suggest
from ssd_lightning.model.pyramid import MapShape
from ssd_lightning.settings import Size, checked, pair
from ssd_lightning.structures import Maps

_PIXELS_AT_ONCE = 5 * 224 * 224  # through a transformer on a CPU, whose caches more would overflow


class Backbone(nn.Module):
    """Normalises uint8 RGB images of one size and gives `body`'s maps of them, finest first.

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
        if frozen:
            self.requires_grad_(False)
        try:
            with torch.no_grad():
                maps = self.eval()(torch.zeros(1, 3, *self.size))
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"data.size={size} does not suit this backbone ({error}): try another size.") from None
        self.maps = [MapShape(map_.shape[1], (map_.shape[2], map_.shape[3])) for map_ in maps.values()]
        self.train()

    def forward(self, images: Tensor) -> Maps:
        return dict(enumerate(self.body(images.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.std))))

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def checksum(self) -> str:
        """Of the weights as float32, whatever their device and memory format."""
        total = hashlib.sha256()
        for tensor in self.state_dict().values():
            total.update(tensor.detach().cpu().float().contiguous().numpy().data)
        return total.hexdigest()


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
        body = _TimmMaps(name, pretrained, layers, pair(size))
        published = body.published
        super().__init__(body, size, frozen, pretrained, published["mean"], published["std"])
        self.name = name


class _TimmMaps(nn.Module):
    def __init__(self, name: str, pretrained: bool, layers: Sequence[int] | None, size: tuple[int, int]) -> None:
        super().__init__()
        options: dict[str, Any] = {"features_only": True} | ({"out_indices": tuple(layers)} if layers else {})
        with torch.device("meta"):
            outline = create_timm_model(name, False, **options)
        self.published = outline.pretrained_cfg
        self.size, self.transformer = size, bool(self.published.get("fixed_input_size"))
        if not layers and len(set(outline.feature_info.reduction())) == 1 and (depth := len(outline.feature_info)) > 2:
            options["out_indices"] = (2 * depth // 3 - 1, depth - 1)
        if self.transformer:
            # A transformer would drop the pixels beyond its last whole patch, and its map would not span the image.
            stride = max(outline.feature_info.reduction())
            rows, columns = (max(1, round(side / stride)) * stride for side in size)
            self.size = options["img_size"] = (rows, columns)
        if isinstance(outline, FeatureGetterNet):
            # Raw tokens have no fixed scale, and `features_only` would remove the model's final normalisation.
            del options["features_only"]
            indices = options.pop("out_indices", outline.out_indices)
            self.model: Any = FeatureGetterNet(create_timm_model(name, pretrained, **options), indices, norm=True)
        else:
            self.model = create_timm_model(name, pretrained, **options)
        self.channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        self.attentions: list[Any] = [layer for layer in self.modules() if getattr(layer, "fused_attn", False)]

    def forward(self, images: Tensor) -> list[Tensor]:
        lean = self.transformer and images.is_cpu and not self.training and not torch.jit.is_tracing()
        # Without AMX, torch's fused bfloat16 attention takes over twice as long as two matrix products.
        unfused = lean and torch.is_autocast_enabled("cpu") and not torch.cpu._is_amx_tile_supported()
        for attention in self.attentions:
            attention.fused_attn = not unfused
        if not lean:
            return self._maps(images)
        parts = map(self._maps, images.split(max(1, _PIXELS_AT_ONCE // math.prod(self.size))))
        return [torch.cat(maps) for maps in zip(*parts, strict=True)]

    def _maps(self, images: Tensor) -> list[Tensor]:
        if tuple(map(int, images.shape[2:])) != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        by_size: dict[tuple[int, ...], list[Tensor]] = {}
        for map_ in self.model(images):
            map_ = map_.permute(0, 3, 1, 2) if self.channels_last else map_
            by_size.setdefault(tuple(map(int, map_.shape[2:])), []).append(map_)
        return [torch.cat(maps, dim=1) if len(maps) > 1 else maps[0] for maps in by_size.values()]


def _is_of_use(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Unexpected keys")


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    if ":" not in name and not timm.is_model(name):
        raise UserError(f"{name!r} is not a timm model: {suggest(name.split('.')[0], timm.list_models())}", "name")
    # It would warn of the classifier's weights, which a backbone has no use for.
    logging.getLogger("timm.models._builder").addFilter(_is_of_use)
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise UserError(
            f"The weights of backbone.name={name} cannot be fetched ({type(error).__name__}): "
            "check the connection to huggingface.co, or set backbone.pretrained=false."
        ) from None
    except (RuntimeError, AssertionError, IndexError, TypeError) as error:
        remedy = "choose another model, size or layers"
        raise UserError(f"{name!r} cannot be built as a backbone ({error}): {remedy}.", "name") from None
