"""Backbone, pyramid, heads, default boxes, coder and NMS: plain torch, with no Lightning or Hydra."""

from ssd_lightning.model.anchors import Anchors, DefaultBoxes
from ssd_lightning.model.backbone import Backbone, MapShape, TimmBackbone
from ssd_lightning.model.coder import Coder, SSDCoder, TanhCoder
from ssd_lightning.model.designs import DepthwiseHead, FusedHead, PlainHead, TutorialHead
from ssd_lightning.model.head import MultiScaleHead, Predictions
from ssd_lightning.model.mobilenet import SSDLiteMobileNet
from ssd_lightning.model.nms import NMS
from ssd_lightning.model.pyramid import HeadDesign
from ssd_lightning.model.vgg import SSDVGG16

__all__ = [
    "NMS",
    "SSDVGG16",
    "Anchors",
    "Backbone",
    "Coder",
    "DefaultBoxes",
    "DepthwiseHead",
    "FusedHead",
    "HeadDesign",
    "MapShape",
    "MultiScaleHead",
    "PlainHead",
    "Predictions",
    "SSDCoder",
    "SSDLiteMobileNet",
    "TanhCoder",
    "TimmBackbone",
    "TutorialHead",
]
