"""A repair of Lightning's SyncBatchNorm conversion, and a fallback for batches of one image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from timm.layers import BatchNormAct2d, SyncBatchNormAct
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def restore_fused_activations(model: nn.Module) -> None:
    """Makes timm's BatchNorm layers run their activations again, after Lightning has converted them.

    `sync_batchnorm=True` replaces each layer with a plain one before a fit, and again after it. The new layer keeps
    the old one's `drop` and `act` as children, but would never call them.
    """
    for layer in model.modules():
        was_fused = isinstance(layer, _BatchNorm) and hasattr(layer, "drop") and hasattr(layer, "act")
        if was_fused and not isinstance(layer, BatchNormAct2d | SyncBatchNormAct):
            layer.__class__ = SyncBatchNormAct if isinstance(layer, nn.SyncBatchNorm) else BatchNormAct2d


@contextmanager
def tolerating_single_values(model: nn.Module) -> Iterator[None]:
    """Lets a BatchNorm layer use its running statistics when it gets one value per channel.

    That happens to a batch of one image on a 1x1 feature map, which torch refuses in training mode.
    """

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.training:
                undo.enter_context(layer.register_forward_pre_hook(choose_mode))
                undo.callback(layer.train)
        yield
