"""An exponential moving average (EMA) of weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


class EMA(nn.Module):
    """Holds the averages of some weights as its buffers. Every method must be given those same weights.

    Attributes:
        is_applied: The weights and their averages have changed places, so the model computes with the averages.
    """

    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.is_applied = False
        for number, weight in enumerate(weights):
            self.register_buffer(str(number), weight.detach().clone())

    @torch.no_grad()
    def set_applied(self, weights: Sequence[Tensor], applied: bool) -> None:
        """Puts the averages into the weights, or puts the trained values back."""
        if applied == self.is_applied:
            return
        for average, weight in zip(self.buffers(), weights, strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)
        self.is_applied = applied


def averaged_tensors(parts: Sequence[nn.Module]) -> list[Tensor]:
    """Returns the parameters and buffers of these modules that a moving average follows."""
    weights = [weight for part in parts for weight in part.parameters() if weight.requires_grad]
    return [*weights, *(buffer for part in parts for buffer in part.buffers() if buffer.is_floating_point())]


@contextmanager
def averages_applied(averaged: Iterable[tuple[EMA, list[Tensor]]]) -> Iterator[None]:
    """Gives the weights their averages for a while, unless they have them already."""
    with ExitStack() as undo:
        for ema, weights in averaged:
            if not ema.is_applied:
                ema.set_applied(weights, True)
                undo.callback(ema.set_applied, weights, False)
        yield


@torch.no_grad()
def update_averages(averaged: Iterable[tuple[EMA, list[Tensor]]], step: int) -> None:
    """Moves each average towards its weights, in one call for all that have the same decay."""
    by_decay: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
    for ema, weights in averaged:
        # A short memory at first, so that the initial weights are soon forgotten.
        decay = min(ema.decay, step / (step + 9))
        all_averages, all_weights = by_decay.setdefault(decay, ([], []))
        all_averages += ema.buffers()
        all_weights += weights
    for decay, (averages, weights) in by_decay.items():
        torch._foreach_lerp_(averages, weights, 1 - decay)
