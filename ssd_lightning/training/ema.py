"""An exponential moving average of weights."""

from collections.abc import Sequence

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
    def update(self, weights: list[Tensor], step: int) -> None:
        # A short memory at first, so that the initial weights are soon forgotten.
        decay = min(self.decay, step / (step + 9))
        torch._foreach_lerp_(list(self.buffers()), weights, 1 - decay)

    @torch.no_grad()
    def swap(self, weights: Sequence[Tensor]) -> None:
        for average, weight in zip(self.buffers(), weights, strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)
