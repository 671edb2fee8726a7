import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ssd_lightning.model.warp import warp


def test_a_flip_moves_whole_cells_and_nothing_else_changes_them():
    map_ = torch.rand(2, 5, 4, 8)
    views = torch.tensor([[[-1.0, 0, 1], [0, 1, 0]], [[1, 0, 0], [0, 1, 0]]])
    assert warp(map_, views).equal(torch.stack([map_[0].flip(-1), map_[1]]))


@given(st.integers(0, 10_000))
def test_it_samples_as_grid_sample_does_and_leaves_zeros_beyond_the_image(seed):
    torch.manual_seed(seed)
    map_, views = torch.rand(3, 2, 5, 7), torch.eye(2, 3) + 0.3 * torch.randn(3, 2, 3)
    # affine_grid's coordinates run from -1 to 1, and ours from 0 to 1.
    theta = torch.cat([views[..., :2], views[..., :2].sum(2, keepdim=True) + 2 * views[..., 2:] - 1], dim=2)
    grid = F.affine_grid(theta, map_.shape, align_corners=False)
    expected = (
        F.grid_sample(map_, grid, padding_mode="border", align_corners=False) * (grid.abs().amax(3) <= 1)[:, None]
    )
    torch.testing.assert_close(warp(map_, views), expected)
