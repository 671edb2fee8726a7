import copy

import pytest
import torch
from torch import nn

from ssd_lightning.training.depthwise import speed_up_depthwise


@pytest.mark.parametrize("cells", [(1, 1), (2, 3), (10, 10), (19, 12)])
@pytest.mark.parametrize(("kernel", "stride", "bias"), [(3, 2, False), (5, 1, False), (5, 2, True), (7, (1, 2), True)])
def test_outputs_and_gradients_are_torchs(kernel, stride, bias, cells):
    torch.manual_seed(0)
    plain = nn.Conv2d(24, 24, kernel, stride, kernel // 2, groups=24, bias=bias)
    speed_up_depthwise(quick := copy.deepcopy(plain))
    maps = torch.randn(3, 24, *cells).contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = quick(maps)
        assert "_Convolution" in output.grad_fn.name()
        assert output.equal(plain(maps))
    gradient = torch.randn_like(output)
    ours = torch.autograd.grad(output, [maps, *quick.parameters()], gradient)
    exact = torch.autograd.grad(plain(maps), [maps, *plain.parameters()], gradient.float())
    for found, expected in zip(ours, exact, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()
