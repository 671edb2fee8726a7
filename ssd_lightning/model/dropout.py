"""Dropout that is quick on a CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """Dropout that draws four elements of its mask from each random 64-bit number, so `p` is met to 1/65,536.

    On a CPU torch draws one number for each element, which can cost a small head a third of its step.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu and input.ndim == 4):
            return super().forward(input)
        images, channels, rows, columns = input.shape
        noise = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        keep = noise[: input.numel()].view(images, rows, columns, channels) >= int(self.p * 2**16) - 2**15
        return input * keep.permute(0, 3, 1, 2).to(input.dtype) * (1 / (1 - self.p))
