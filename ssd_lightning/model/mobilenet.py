"""SSDLite's MobileNetV3."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor, nn
from torchvision.models import mobilenet_v3_large

from ssd_lightning.errors import UserError
from ssd_lightning.model.backbone import Backbone
from ssd_lightning.model.timm_features import create_timm_model
from ssd_lightning.settings import Positive, Size, checked

_C4 = 13  # the block that halves the resolution for the last time


class SSDLiteMobileNet(Backbone):
    """MobileNetV3-Large. Its feature maps are the expansion in the last strided block, and the final layer.

    Args:
        name: The timm weights to start from.
        reduced_tail: Halve the channels of the last stage, as the MobileNetV3 paper does for detection.
            There are no ImageNet weights of that shape.
        eps: The epsilon of BatchNorm, which must be the one that the weights were trained with.
    """

    @checked
    def __init__(
        self,
        name: str = "mobilenetv3_large_100.ra_in1k",
        pretrained: bool = True,
        frozen: bool = False,
        reduced_tail: bool = False,
        eps: Positive = 1e-5,
        *,
        size: Size = 320,
    ) -> None:
        if name.split(".")[0] != "mobilenetv3_large_100":
            remedy = "for another model add backbone=timm"
            raise UserError(f"should be mobilenetv3_large_100 weights, not {name!r}; {remedy}.", "name")
        if pretrained and reduced_tail:
            raise UserError("has no pretrained weights: add backbone.pretrained=false.", "reduced_tail")
        norm = partial(nn.BatchNorm2d, eps=eps, momentum=0.03)
        features = mobilenet_v3_large(reduced_tail=reduced_tail, norm_layer=norm).features
        if pretrained:
            # timm names the layers differently but has them in the same order, followed by its classifier.
            published = create_timm_model(name, pretrained=True).state_dict().values()
            features.load_state_dict(dict(zip(features.state_dict(), published, strict=False)))
        super().__init__(_Body(features), size, frozen, pretrained)


class _Body(nn.Module):
    def __init__(self, features: nn.Sequential) -> None:
        super().__init__()
        expansion, *rest = features[_C4].get_submodule("block").children()
        self.fine = nn.Sequential(*features[:_C4], expansion)
        self.coarse = nn.Sequential(*rest, *features[_C4 + 1 :])

    def forward(self, images: Tensor) -> Iterator[Tensor]:
        fine = self.fine(images)
        yield fine
        yield self.coarse(fine)
