import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from ssd_lightning.boxes import generalized_iou, iou
from ssd_lightning.model import SSDCoder, TanhCoder
from tests.helpers import cells, random_targets


def test_overlaps_equal_torchvisions():
    a, b = random_targets([30]).boxes, random_targets([20], seed=1).boxes
    torch.testing.assert_close(iou(a[:, None], b), torchvision.ops.box_iou(a, b))
    torch.testing.assert_close(generalized_iou(a[:, None], b), torchvision.ops.generalized_box_iou(a, b))


def test_the_papers_coder_by_hand():
    offsets = SSDCoder().encode(torch.tensor([[0.5, 0.0, 1.0, 0.25]]), cells(1))
    assert offsets[0].tolist() == pytest.approx([2.5, -3.75, 5 * math.log(0.5), 5 * math.log(0.25)])


@given(st.integers(0, 1000))
def test_decoding_undoes_encoding(seed):
    boxes, anchors, coder = random_targets([16], seed=seed).boxes, cells(4), SSDCoder()
    torch.testing.assert_close(coder.decode(coder.encode(boxes, anchors), anchors), boxes)


def test_the_tutorials_outputs_decode_as_published():
    yx = [1, 0, 3, 2]
    offsets = torch.zeros(16, 4)
    offsets[[8, 10]] = torch.tensor([[-0.1108, 0.7986, 3.0404, 0.6010], [-0.4398, -0.1604, 3.9836, 0.8317]])[:, yx]
    expected = torch.tensor([[0.4240, 0.0493, 0.7984, 0.3665], [0.3859, 0.4375, 0.7608, 0.7727]])[:, yx]
    torch.testing.assert_close(TanhCoder().decode(offsets, cells(4))[[8, 10]], expected, atol=1e-4, rtol=0)
