"""The choices of the `optimizer` group."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from ssd_lightning.settings import BelowOne, NonNegative, Positive, component

Groups = list[dict[str, Any]]


@component
class Optimizer(ABC):
    """The members of a group share one optimizer, in which each has its own `lr` and `weight_decay`.

    Attributes:
        backbone_rate: A pretrained backbone's learning rate, as a multiple of `lr`.
    """

    lr: Positive = 1e-3
    weight_decay: NonNegative = 0.0
    backbone_rate: Positive = 1.0

    @abstractmethod
    def build(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        """Returns torch's optimizer for these parameter groups. `fused` says whether it may use fused kernels."""

    def groups(self, part: nn.Module, pretrained: bool = False) -> Groups:
        """Returns the parameter groups of a head or a backbone. Biases and normalisation scales do not decay."""
        parameters = [parameter for parameter in part.parameters() if parameter.requires_grad]
        lr = self.lr * (self.backbone_rate if pretrained else 1)
        return [
            {"params": [p for p in parameters if p.ndim > 1], "lr": lr, "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "lr": lr, "weight_decay": 0.0},
        ]


@component
class SGD(Optimizer):
    weight_decay: NonNegative = 5e-4
    momentum: BelowOne = 0.9

    def build(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.SGD(groups, momentum=self.momentum)


@component
class Adam(Optimizer):
    lr: Positive = 3e-3
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)

    def build(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, betas=self.betas, fused=fused)


@component
class AdamW(Adam):
    weight_decay: NonNegative = 0.05
    backbone_rate: Positive = 0.01  # the rate that suits a new head would wipe out a pretrained transformer

    def build(self, groups: Groups, fused: bool) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=self.betas, fused=fused)
