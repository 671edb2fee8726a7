"""Clips the gradients of a whole group, each member by its own norm."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor


@torch.no_grad()
def clip_by_norm(members: Sequence[list[Tensor]], max_norm: float) -> None:
    """Does what `clip_grad_norm_` does to each list of gradients, in a few calls for all of them."""
    if not (members := [gradients for gradients in members if gradients]):
        return
    norms = iter(torch._foreach_norm([gradient for gradients in members for gradient in gradients]))
    totals = torch._foreach_norm([torch.stack(list(islice(norms, len(gradients)))) for gradients in members])
    factors = (max_norm / (torch.stack(totals) + 1e-6)).clamp(max=1)
    for gradients, factor in zip(members, factors.unbind(), strict=True):
        torch._foreach_mul_(gradients, factor)
