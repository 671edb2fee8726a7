"""A detector's network from its config, with no Lightning."""

from ssd_lightning.model import Backbone, MultiScaleHead
from ssd_lightning.runs.config import Config, build


def head_of(config: Config, backbone: Backbone, classes: int) -> MultiScaleHead:
    anchors, design, coder, loss = (build(config[key], key) for key in ("anchors", "head", "coder", "loss"))
    return MultiScaleHead(backbone.maps, classes, anchors, design, coder, loss.background, loss.bias)
