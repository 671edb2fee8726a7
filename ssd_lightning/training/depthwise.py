"""Speeds up the gradients of depthwise convolutions in bfloat16 on a CPU.

torch has no vectorised kernel there for the input's gradient under a stride, or for the gradient of a filter wider
than three. Those take two thirds of a MobileNet's step, so each is rewritten as a convolution that has one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

Pair = tuple[int, int]


def speed_up_depthwise(module: nn.Module) -> None:
    """Gives the module's depthwise convolutions the faster backward pass. Their weights and outputs stay."""
    for layer in module.modules():
        if type(layer) is nn.Conv2d and 1 < layer.groups == layer.in_channels == layer.out_channels:
            plain = layer.dilation == (1, 1) and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
            if plain and (max(layer.stride) > 1 or max(layer.kernel_size) > 3):
                layer.__class__ = _Depthwise


class _Depthwise(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        half = input.is_cpu and torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
        if not (half and self.weight.requires_grad and torch.is_grad_enabled()):
            return super().forward(input)
        bias = None if self.bias is None else self.bias.bfloat16()
        return _Convolution.apply(input.bfloat16(), self.weight.bfloat16(), bias, self.stride, self.padding)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.stride = stride
        ctx.padding = padding
        return F.conv2d(input, weight, bias, stride, padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        for_input, _, for_bias, *_ = ctx.needs_input_grad
        return (
            _input_gradient(gradient, input, weight, ctx.stride, ctx.padding) if for_input else None,
            _weight_gradient(gradient, input, weight, ctx.stride, ctx.padding),
            gradient.sum(dim=(0, 2, 3)) if for_bias else None,
            None,
            None,
        )


def _input_gradient(gradient: Tensor, input: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """Returns the input's gradient, treating a stride as a convolution most of whose outputs go unused."""
    if max(stride) > 1:
        rows, columns = (input.shape[2 + axis] + 2 * padding[axis] - weight.shape[2 + axis] + 1 for axis in (0, 1))
        spread = input.new_zeros(len(input), rows, columns, len(weight)).permute(0, 3, 1, 2)
        spread[..., :: stride[0], :: stride[1]] = gradient
        gradient = spread
    return torch.ops.aten.convolution_backward(
        gradient, input, weight, None, (1, 1), padding, (1, 1), False, (0, 0), len(weight), (True, False, False)
    )[0]


def _weight_gradient(gradient: Tensor, input: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """Returns the filter's gradient. Convolving each image's channels with their own gradients gives its share."""
    images, channels, *cells = input.shape
    height, width = weight.shape[2:]
    if max(height, width) <= 3:
        return conv2d_weight(input, weight.shape, gradient, stride, padding, groups=channels)
    side_by_side = input.permute(2, 3, 0, 1).reshape(1, *cells, -1).permute(0, 3, 1, 2)
    filters = gradient.reshape(-1, 1, *gradient.shape[2:])
    shares = F.conv2d(side_by_side, filters, None, 1, padding, stride, images * channels)
    return shares[..., :height, :width].reshape(images, *weight.shape).sum(dim=0)
