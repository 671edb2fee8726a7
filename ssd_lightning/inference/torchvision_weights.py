"""The weights of torchvision's SSD300 and SSDLite320, as a checkpoint of our own modules."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import torch
import yaml
from torch import Tensor
from torchvision.models.detection import SSD300_VGG16_Weights

from ssd_lightning.config import Config, build, without
from ssd_lightning.inference.checkpoint import ORDINARY_CAPS, head_of
from ssd_lightning.model import Anchors

# Their modules hold the same tensors as ours, in this order of their names' parts.
_ORDER = (
    *("backbone", "head", "scale_weight", "features", "extra", "classification_head", "regression_head"),
    *("module_list", "block", "fc1", "fc2", "weight", "bias", "running_mean", "running_var", "num_batches_tracked"),
)


def converted(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """A `Checkpoint`'s fields. It raises whatever it may if these are not the weights of either model."""
    vgg = "backbone.scale_weight" in state
    names = sorted(state, key=lambda name: [int(p) if p.isdigit() else _ORDER.index(p) for p in name.split(".")])
    config = _ssd300() if vgg else _ssdlite(reduced_tail=len(state["backbone.features.1.3.0.weight"]) == 480)
    for group, choice in (("matcher", "ssd"), ("coder", "ssd"), ("loss", "multibox")):
        config[group] = _choice(group, choice)
    config |= {"seed": 0, "trainer": {"precision": "auto"}}
    config["data"]["_target_"] = "ssd_lightning.data.DetectionDataModule"
    config["nms"] = {"_target_": "ssd_lightning.model.NMS"} | ORDINARY_CAPS | config["nms"]
    config["backbone"]["pretrained"] = False
    config["anchors"] |= _clipped(build(config["anchors"], "anchors"))
    last = [name for name in names if name.startswith("head.classification_head.module_list.0.")][-1]
    categories = _categories(len(state[last]) // config["anchors"]["k"][0])

    backbone = build(config["backbone"], "backbone", size=config["data"]["size"])
    head = head_of(config, backbone, len(categories))
    ours = [tensor for part in (backbone.body, head) for tensor in part.state_dict().values()]
    for tensor, name in zip(ours, names, strict=True):
        if tensor.shape != state[name].shape:
            raise ValueError(name)
        tensor.copy_(state[name])
    mean, std = ((0.48235, 0.45882, 0.40784), 1.0) if vgg else ((0.5, 0.5, 0.5), 127.5)
    backbone.mean.copy_(255 * torch.tensor(mean).view(1, 3, 1, 1))
    backbone.std.fill_(std)
    weights = {"head": head.state_dict(), "backbone": backbone.state_dict()}
    caps = {key: config["nms"][key] for key in ORDINARY_CAPS}
    return {"config": config, "categories": categories, "score": 0.5, "epoch": 0, "default_caps": caps} | weights


def _ssd300() -> Config:
    parts = {"backbone": _choice("backbone", "vgg16"), "head": _choice("head", "plain")}
    return parts | {"anchors": _choice("anchors", "ssd300_coco"), "data": {"size": 300}, "nms": {"iou": 0.45}}


def _ssdlite(reduced_tail: bool) -> Config:
    backbone = _choice("backbone", "mobilenet_v3") | {"reduced_tail": reduced_tail, "eps": 0.001}
    parts = {"backbone": backbone, "head": _choice("head", "depthwise"), "anchors": _choice("anchors", "ssdlite320")}
    return parts | {"data": {"size": 320}, "nms": {"iou": 0.55, "score": 0.001, "top": 300}}


def _choice(group: str, name: str) -> Config:
    node = yaml.safe_load(files("ssd_lightning.conf").joinpath(group, f"{name}.yaml").read_text(encoding="utf-8"))
    inherited = {key: value for base in node.get("defaults", []) for key, value in _choice(group, base).items()}
    return inherited | without(node, "defaults")


def _clipped(spec: Anchors) -> Config:
    """torchvision clips its boxes' widths and heights to the image's."""
    shapes = [spec.shapes(level).clamp(max=1).T for level in range(len(spec.grids))]
    return {
        "k": spec.ks,
        "scales": [(w * h).sqrt().tolist() for w, h in shapes],
        "ratios": [(w / h).tolist() for w, h in shapes],
    }


def _categories(columns: int) -> dict[str, int]:
    """COCO's ids have gaps, whose columns take part in the softmax all the same."""
    names = SSD300_VGG16_Weights.COCO_V1.meta["categories"]
    names = names if len(names) == columns else ["N/A"] * columns
    return {f"class {number}" if name == "N/A" else name: number for number, name in enumerate(names) if number}
