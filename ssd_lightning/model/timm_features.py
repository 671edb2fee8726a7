"""The feature maps of any timm model, whichever kind of feature extractor timm builds for it."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.models import EfficientNetFeatures, FeatureHookNet, FeatureListNet, MobileNetV3Features
from timm.models._features import FeatureGetterNet
from timm.models.hiera import Hiera
from timm.models.hieradet_sam2 import HieraDet
from timm.models.hrnet import HighResolutionNetFeatures
from torch import Tensor, nn

from ssd_lightning.errors import UserError, suggest

_PIXELS_AT_ONCE = 5 * 224 * 224  # through a transformer on a CPU, whose caches more would overflow

# What models raise when they cannot be built as they are asked to, or cannot take an image's size.
BUILD_ERRORS = (RuntimeError, AssertionError, ValueError, IndexError, TypeError)


class TimmFeatures(nn.Module):
    """Runs a timm model as far as the feature maps that are asked for, and joins its outputs of one size.

    Attributes:
        published: timm's description of the weights, with their mean and standard deviation.
        size: What the model is given. Images of another size are resized to it.
    """

    def __init__(self, name: str, pretrained: bool, layers: Sequence[int] | None, size: tuple[int, int]) -> None:
        super().__init__()
        outline = outline_of(name, layers)
        options: dict[str, Any] = {"features_only": True} | ({"out_indices": tuple(layers)} if layers else {})
        self.published = outline.pretrained_cfg
        self._coarsest_stride = max(stage["reduction"] for stage in outline.feature_info.info)
        self.size = size
        self.transformer = bool(self.published.get("fixed_input_size"))
        if not layers and len(set(outline.feature_info.reduction())) == 1 and (depth := len(outline.feature_info)) > 2:
            options["out_indices"] = (2 * depth // 3 - 1, depth - 1)
        if self.transformer:
            # A transformer would drop the pixels beyond its last whole patch, so its features would not span the image.
            self.size = options["img_size"] = _rounded(size, max(outline.feature_info.reduction()))
        if isinstance(outline, FeatureGetterNet) and not isinstance(outline.model, Hiera | HieraDet):
            # Raw tokens have no fixed scale, and `features_only` would remove the model's final normalisation.
            # Hiera has none for its stages.
            del options["features_only"]
            indices = options.pop("out_indices", outline.out_indices)
            self.model: Any = FeatureGetterNet(create_timm_model(name, pretrained, **options), indices, norm=True)
        else:
            self.model = create_timm_model(name, pretrained, **options)
        self.channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        self.attentions: list[Any] = [layer for layer in self.modules() if getattr(layer, "fused_attn", False)]
        self._outputs_of_map: list[list[int]] = []

    def forward(self, images: Tensor, count: int | None = None) -> list[Tensor]:
        """Returns the first `count` feature maps, or all. The first call must ask for all."""
        cpu_inference = self.transformer and images.is_cpu and not self.training and not torch.jit.is_tracing()
        # Without AMX, torch's fused bfloat16 attention takes over twice as long as two matrix products.
        unfused = cpu_inference and torch.is_autocast_enabled("cpu") and not torch.cpu._is_amx_tile_supported()
        for attention in self.attentions:
            attention.fused_attn = not unfused
        if not cpu_inference:
            return self._feature_maps(images, count)
        parts = (
            self._feature_maps(part, count) for part in images.split(max(1, _PIXELS_AT_ONCE // math.prod(self.size)))
        )
        return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]

    def round_size(self) -> None:
        """From now on, resizes images to a multiple of the model's stride. Some, such as HRNet, take no other size."""
        self.size = _rounded(self.size, self._coarsest_stride)

    def _feature_maps(self, images: Tensor, count: int | None) -> list[Tensor]:
        if tuple(map(int, images.shape[2:])) != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        if count is None or count == len(self._outputs_of_map):
            outputs = self.model(images)
        else:
            outputs = _first_outputs(self.model, images, 1 + max(map(max, self._outputs_of_map[:count])))
        outputs = [output.permute(0, 3, 1, 2) if self.channels_last else output for output in outputs]
        if not self._outputs_of_map:
            sizes = [output.shape[2:] for output in outputs]
            self._outputs_of_map = [[i for i in range(len(sizes)) if sizes[i] == size] for size in dict.fromkeys(sizes)]
        same_size = ([outputs[index] for index in indices] for indices in self._outputs_of_map[:count])
        return [torch.cat(parts, dim=1) if len(parts) > 1 else parts[0] for parts in same_size]


def _rounded(size: tuple[int, int], stride: int) -> tuple[int, int]:
    rows, columns = (max(1, round(side / stride)) * stride for side in size)
    return rows, columns


def _first_outputs(model: Any, images: Tensor, count: int) -> list[Tensor]:
    """Returns `model(images)[:count]`, and runs none of the later stages.

    timm fixes an extractor's outputs when it builds it, but each detector on one backbone reads outputs of its own.
    """
    if isinstance(model, FeatureGetterNet):
        return _first_intermediates(model, images, count)
    if isinstance(model, FeatureHookNet):
        return _first_hooked_outputs(model, images, count)
    if isinstance(model, FeatureListNet):
        return list(islice(_list_outputs(model, images), count))
    if isinstance(model, EfficientNetFeatures | MobileNetV3Features):
        return list(islice(_efficientnet_outputs(model, images), count))
    if isinstance(model, HighResolutionNetFeatures):
        return list(islice(_hrnet_outputs(model, images), count))
    return model(images)[:count]


def _first_intermediates(model: Any, images: Tensor, count: int) -> list[Tensor]:
    options = {"norm": model.norm, "output_fmt": model.output_fmt, "intermediates_only": True, "stop_early": True}
    return model.model.forward_intermediates(images, indices=sorted(set(model.out_indices))[:count], **options)


def _list_outputs(model: Any, x: Any) -> Iterator[Tensor]:
    for name, layer in model.items():
        x = layer(x)
        if name not in model.return_layers:
            continue
        if isinstance(x, Tensor):
            yield x
        else:
            yield torch.cat(x, dim=1) if model.concat else x[0]


def _efficientnet_outputs(model: Any, x: Tensor) -> Iterator[Tensor]:
    wanted = model.feature_info.get("stage")  # the stem is stage 0
    x = model.bn1(model.conv_stem(x))
    if isinstance(model, MobileNetV3Features):
        x = model.act1(x)
    if 0 in wanted:
        yield x
    for stage, blocks in enumerate(model.blocks, start=1):
        x = blocks(x)
        if stage in wanted:
            yield x


def _hrnet_outputs(model: Any, x: Tensor) -> Iterator[Tensor]:
    """Its branches exchange features, so each output but the stem's needs all the stages."""
    wanted = model.feature_info.get("index")
    x = model.act1(model.bn1(model.conv1(x)))
    if 0 in wanted:
        yield x
    branches = model.stages(model.act2(model.bn2(model.conv2(x))))
    for index, (branch, widen) in enumerate(zip(branches, model.incre_modules, strict=True), start=1):
        if index in wanted:
            yield widen(branch)


class _StopForward(Exception):
    """Ends a forward pass whose remaining outputs are not needed."""


def _first_hooked_outputs(model: Any, images: Tensor, count: int) -> list[Tensor]:
    """Such a model cannot be run stage by stage, so a hook stops it after the last layer that is needed."""

    def stop(*_: Any) -> None:
        raise _StopForward

    last = sorted(model.feature_info.get_dicts(), key=lambda output: output["index"])[count - 1]["module"]
    # The extractor has either wrapped the model, or flattened its first level of `Sequential`s.
    layers = dict(model.named_modules())
    layer = next(layers[name] for name in (f"body.{last}", last, last.replace(".", "_", 1)) if name in layers)
    with layer.register_forward_hook(stop), suppress(_StopForward):
        model(images)
    return list(model.hooks.get_output(images.device).values())


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Unexpected keys")


def outline_of(name: str, layers: Sequence[int] | None) -> Any:
    """Returns timm's feature extractor for this model, with no weights."""
    options = {"out_indices": tuple(layers)} if layers else {}
    with torch.device("meta"):
        try:
            return create_timm_model(name, False, features_only=True, **options)
        except BUILD_ERRORS as error:
            if not layers:
                raise UserError(f"{name!r} gives no feature maps in timm ({error}): choose another.", "name") from None
    count = len(outline_of(name, None).feature_info)
    raise UserError(f"should be among the {count} stages or blocks of {name}, counted from 0, not {layers}.", "layers")


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    if ":" not in name:
        _check_name(name, pretrained)
    # It would warn of the classifier's weights, which a backbone has no use for.
    logging.getLogger("timm.models._builder").addFilter(_is_worth_logging)
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except OSError as error:
        raise UserError(
            f"The weights of backbone.name={name} cannot be fetched ({type(error).__name__}): "
            "check the connection to huggingface.co, or set backbone.pretrained=false."
        ) from None


def _check_name(name: str, pretrained: bool) -> None:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(name):
        raise UserError(f"{name!r} is not a timm model: {suggest(architecture, timm.list_models())}", "name")
    try:
        published = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        choices = timm.list_pretrained(f"{architecture}.*")
        raise UserError(f"{architecture} has no weights called {tag!r}: {suggest(name, choices)}", "name") from None
    if pretrained and published and not published.has_weights:
        raise UserError(f"{name!r} has no published weights: set backbone.pretrained=false.", "name")
