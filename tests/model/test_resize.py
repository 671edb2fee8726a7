import pytest
import torch
import torch.nn.functional as F

from ssd_lightning.model.pyramid import Resize


@pytest.mark.parametrize("cells", [(7, 4), (1, 1), (10, 3), (20, 13), (4, 16)])
def test_resizing_equals_torchs_pooling_or_interpolation(cells):
    map_ = torch.randn(2, 3, 10, 9, generator=torch.Generator().manual_seed(0))
    shrinks = cells[0] <= 10 and cells[1] <= 9
    expected = F.adaptive_avg_pool2d(map_, cells) if shrinks else F.interpolate(map_, cells, mode="bilinear")
    torch.testing.assert_close(Resize(cells)(map_), expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(Resize(cells)(map_), expected)
