"""BatchNorm has no statistics for one image on a 1x1 map, as in a last batch of one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


@contextmanager
def tolerating_single_values(model: nn.Module) -> Iterator[None]:
    """Inside, a layer that gets one value per channel uses its running statistics."""

    def decide(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.training:
                undo.enter_context(layer.register_forward_pre_hook(decide))
                undo.callback(layer.train)
        yield
