"""The paper's VGG-16."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.vgg import cfgs, make_layers

from ssd_lightning.errors import UserError
from ssd_lightning.model.backbone import Backbone
from ssd_lightning.model.timm_features import create_timm_model
from ssd_lightning.settings import Size, checked

_POOL3, _POOL4, _POOL5 = 16, 23, 30  # their indices among VGG-16's layers


class SSDVGG16(Backbone):
    """VGG-16 with fc6 and fc7 as convolutions. Its feature maps are conv4_3, L2-normalised, and fc7.

    Args:
        name: The timm weights to start from.
    """

    @checked
    def __init__(
        self,
        name: str = "vgg16.tv_in1k",
        pretrained: bool = True,
        frozen: bool = False,
        *,
        size: Size = 300,
    ) -> None:
        if name.split(".")[0] != "vgg16":
            raise UserError(f"should be vgg16 weights, not {name!r}; for another model add backbone=timm.", "name")
        body = _Body()
        if pretrained:
            body.load_classifier(create_timm_model(name, pretrained=True))
        super().__init__(body, size, frozen, pretrained)


class _Body(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((512,), 20.0))
        self.features = make_layers(cfgs["D"])
        self.features[_POOL3].ceil_mode = True  # 75 cells become 38, not 37
        self.features[_POOL5] = nn.MaxPool2d(3, stride=1, padding=1)
        self.fc6 = nn.Conv2d(512, 1024, 3, padding=6, dilation=6)
        self.fc7 = nn.Conv2d(1024, 1024, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def load_classifier(self, vgg: nn.Module) -> None:
        """Takes the convolutions as they are, and every fourth unit and third tap of the fully connected layers."""
        self.features.load_state_dict(vgg.get_submodule("features").state_dict())
        fc = vgg.get_submodule("pre_logits").state_dict()
        self.fc6.load_state_dict({"weight": fc["fc1.weight"][::4, :, ::3, ::3], "bias": fc["fc1.bias"][::4]})
        self.fc7.load_state_dict({"weight": fc["fc2.weight"][::4, ::4], "bias": fc["fc2.bias"][::4]})

    def forward(self, images: Tensor) -> Iterator[Tensor]:
        conv4_3 = self.features[:_POOL4](images)
        yield F.normalize(conv4_3, dim=1) * self.scale[:, None, None]
        yield self.fc7(self.fc6(self.features[_POOL4:](conv4_3)).relu()).relu()
