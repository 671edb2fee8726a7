"""An exponential moving average of weights."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


class EMA(nn.Module):
    """Averages the tensors that each call is given, which must be the same ones. The averages are its buffers."""

    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        super().__init__()
        self.decay = decay
        for number, weight in enumerate(weights):
            self.register_buffer(str(number), weight.detach().clone())

    @torch.no_grad()
    def swap(self, weights: Sequence[Tensor]) -> None:
        for average, weight in zip(self.buffers(), weights, strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)


@torch.no_grad()
def update_averages(averaged: Iterable[tuple[EMA, list[Tensor]]], step: int) -> None:
    """Moves each average towards its weights, in one call for all that have the same decay."""
    by_decay: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
    for ema, weights in averaged:
        # A short memory at first, so that the initial weights are soon forgotten.
        all_averages, all_weights = by_decay.setdefault(min(ema.decay, step / (step + 9)), ([], []))
        all_averages += ema.buffers()
        all_weights += weights
    for decay, (averages, weights) in by_decay.items():
        torch._foreach_lerp_(averages, weights, 1 - decay)
