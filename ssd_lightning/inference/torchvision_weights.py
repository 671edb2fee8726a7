"""Converting the weights of torchvision's SSD300 and SSDLite320 to a checkpoint of this package's modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import SSD300_VGG16_Weights

from ssd_lightning.config import Config, build
from ssd_lightning.inference.checkpoint import ORDINARY_CAPS, head_of
from ssd_lightning.inference.choices import read_choice
from ssd_lightning.model import Anchors

# Their modules hold the same tensors as ours, in this order of their names' parts.
_ORDER = (
    *("backbone", "head", "scale_weight", "features", "extra", "classification_head", "regression_head"),
    *("module_list", "block", "fc1", "fc2", "weight", "bias", "running_mean", "running_var", "num_batches_tracked"),
)


def convert_state_dict(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the fields of a `Checkpoint`. It may raise any exception if these are the weights of neither model."""
    vgg = "backbone.scale_weight" in state
    names = sorted(state, key=lambda name: [int(p) if p.isdigit() else _ORDER.index(p) for p in name.split(".")])
    config = _ssd300() if vgg else _ssdlite(reduced_tail=len(state["backbone.features.1.3.0.weight"]) == 480)
    for group, choice in (("matcher", "ssd"), ("coder", "ssd"), ("loss", "multibox")):
        config[group] = read_choice(group, choice)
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
    parts = {"backbone": read_choice("backbone", "vgg16"), "head": read_choice("head", "plain")}
    return parts | {"anchors": read_choice("anchors", "ssd300_coco"), "data": {"size": 300}, "nms": {"iou": 0.45}}


def _ssdlite(reduced_tail: bool) -> Config:
    backbone = read_choice("backbone", "mobilenet_v3") | {"reduced_tail": reduced_tail, "eps": 0.001}
    parts = {
        "backbone": backbone,
        "head": read_choice("head", "depthwise"),
        "anchors": read_choice("anchors", "ssdlite320"),
    }
    return parts | {"data": {"size": 320}, "nms": {"iou": 0.55, "score": 0.001, "top": 300}}


def _clipped(spec: Anchors) -> Config:
    """Returns the anchor keys that clip each box's width and height to the image's, as torchvision does."""
    shapes = [spec.shapes(level).clamp(max=1).T for level in range(len(spec.grids))]
    return {
        "k": spec.ks,
        "scales": [(w * h).sqrt().tolist() for w, h in shapes],
        "ratios": [(w / h).tolist() for w, h in shapes],
    }


def _categories(columns: int) -> dict[str, int]:
    """Returns the id of each class name. The gaps in COCO's ids are kept, since they take part in the softmax."""
    names = SSD300_VGG16_Weights.COCO_V1.meta["categories"]
    names = names if len(names) == columns else ["N/A"] * columns
    return {f"class {number}" if name == "N/A" else name: number for number, name in enumerate(names) if number}
