"""Two things that BatchNorm needs help with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytorch_lightning.plugins import LayerSync
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn


@contextmanager
def tolerating_single_values(model: nn.Module) -> Iterator[None]:
    """Inside, a layer that gets one value per channel, from one image on a 1x1 map, uses its running statistics."""

    def decide(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.training:
                undo.enter_context(layer.register_forward_pre_hook(decide))
                undo.callback(layer.train)
        yield


class SyncBatchNorm(LayerSync):
    """Lightning's conversion would drop the activations that timm keeps inside its BatchNorm layers."""

    def apply(self, model: nn.Module) -> nn.Module:
        converted = convert_sync_batchnorm(model)
        return converted.train(model.training)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # in eval mode the layers work as they are
