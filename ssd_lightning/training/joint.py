"""Joint training: the heads of a group train on one backbone, which learns from all of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ssd_lightning.randomness import seeded
from ssd_lightning.structures import Batch, FeatureMaps
from ssd_lightning.training.steps import BackboneFeatures, EagerSteps, StepSeed, targets_for_matching


class JointSteps(EagerSteps):
    """Runs the backbone once in each step, forward and backward, for all the heads."""

    shared: BackboneFeatures

    def training_step(self, batch: Batch, seed: StepSeed) -> list[Tensor]:
        with seeded(*seed, 2, device=batch.targets.boxes.device):
            feature_maps = self.shared(batch)
        networks, targets = self.active, targets_for_matching(batch.targets)
        losses = []
        for network, own_maps in zip(networks, share_among_heads(feature_maps, len(networks)), strict=True):
            losses += self.train_one(network, Batch(None, targets, own_maps), seed)
        return losses

    def weights_to_clip(self) -> list[list[nn.Parameter]]:
        return [*super().weights_to_clip(), list(self.shared.parameters())]


def share_among_heads(feature_maps: FeatureMaps, heads: int) -> list[FeatureMaps]:
    """Returns the same feature maps for each head. In the backward pass they get `balance_gradients` of the heads'."""
    copies = iter(_Share.apply(heads, *feature_maps.values()))
    return [{tap: next(copies) for tap in feature_maps} for _ in range(heads)]


def balance_gradients(by_head: Sequence[Sequence[Tensor | None]]) -> list[Tensor | None]:
    """Returns the mean of the heads' gradients for each feature map, after scaling each head's to the median norm.

    So no head's loss scale dominates, and the number of heads does not change the backbone's rate. A head whose
    gradient is not finite is left out. A gradient is None where the head does not read that feature map.
    """
    by_head = [gradients for gradients in by_head if any(gradient is not None for gradient in gradients)]
    norms = torch.stack([_norm([each for each in gradients if each is not None]) for gradients in by_head])
    usable = norms.isfinite() & (norms > 0)
    median = norms.where(usable, torch.nan).nanmedian(dim=0).values
    factors = (median / norms / usable.sum()).where(usable, 0)
    balanced: list[Tensor | None] = []
    for gradients in zip(*by_head, strict=True):
        total = None
        for gradient, factor in zip(gradients, factors.unbind(), strict=True):
            if gradient is not None:
                scaled = (gradient.float() * factor).nan_to_num_(0)  # a factor of 0 does not remove a NaN
                total = scaled if total is None else total.add_(scaled)
        balanced.append(total)
    return balanced


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]).norm()


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: int, *feature_maps: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.count = len(feature_maps)
        return tuple(feature_map.view_as(feature_map) for _ in range(heads) for feature_map in feature_maps)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        by_head = [gradients[start : start + ctx.count] for start in range(0, len(gradients), ctx.count)]
        return None, *balance_gradients(by_head)
