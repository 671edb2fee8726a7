"""Runs the training and evaluation steps of a group's members, operation by operation."""

import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssd_lightning.errors import describe
from ssd_lightning.hardware import is_out_of_memory
from ssd_lightning.model import Backbone
from ssd_lightning.model.warp import warp
from ssd_lightning.randomness import seeded
from ssd_lightning.structures import Batch, FeatureMaps, Targets
from ssd_lightning.training.ema import averaged_tensors
from ssd_lightning.training.match import SharedTargets
from ssd_lightning.training.member import Member, StopReason
from ssd_lightning.training.totals import StepTotals, add_steps


class BackboneFeatures(nn.Module):
    """Turns a batch into the feature maps that some heads read, in the precision and memory format that they use."""

    def __init__(self, backbone: Backbone, taps: Collection[int], memory_format: torch.memory_format) -> None:
        super().__init__()
        self.backbone = backbone
        self.taps = sorted(taps)
        self.memory_format = memory_format

    def forward(self, batch: Batch) -> FeatureMaps:
        """Returns the batch's cached feature maps, or those of its images, after any augmentation of the maps."""
        maps = (batch.maps or {}) if batch.images is None else self.extract(batch.images)
        if batch.views is not None:
            maps = {tap: warp(map_, batch.views) for tap, map_ in maps.items()}
        return {tap: map_.contiguous(memory_format=self.memory_format) for tap, map_ in maps.items()}

    def extract(self, images: Tensor) -> FeatureMaps:
        maps = self.backbone(images.contiguous(memory_format=self.memory_format), self.taps)
        device = images.device.type
        mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else self.backbone.mean.dtype
        return {tap: maps[tap].to(dtype) for tap in self.taps}


class Network(nn.Module):
    """A network is all that one member trains: its head, and its own backbone unless the group shares one.

    Attributes:
        weights: Its parameters.
        averaged: The parameters and buffers that a moving average follows.
    """

    def __init__(self, member: Member, features: BackboneFeatures | None) -> None:
        super().__init__()
        self.member = member
        self.features = features
        parts = [member.head, features] if features else [member.head]
        # Listed once: walking the modules of a large group would take longer than its step.
        self.weights = [parameter for part in parts for parameter in part.parameters()]
        self.averaged = averaged_tensors(parts)

    def forward(self, batch: Batch) -> tuple[Tensor, StepTotals]:
        """Returns what `Member.training_loss` does. The batch's boxes are fractions of the image."""
        return self.member.training_loss(self.feature_maps(batch), batch.targets)

    def feature_maps(self, batch: Batch) -> FeatureMaps:
        return self.features(batch) if self.features else batch.maps or {}


class StepSeed(NamedTuple):
    """A training step's random numbers depend on these alone, and not on a member's position in its group."""

    seed: int
    epoch: int
    batch: int
    rank: int


class EagerSteps:
    """Runs the steps of a group's members one after another.

    Args:
        shared: The backbone that all of them read, if there is one.
    """

    def __init__(self, networks: Sequence[Network], shared: BackboneFeatures | None) -> None:
        self.networks = networks
        self.shared = shared

    @property
    def active(self) -> list[Network]:
        return [network for network in self.networks if network.member.is_active]

    def stopped_weights(self) -> list[nn.Parameter]:
        return [weight for network in self.networks if not network.member.is_active for weight in network.weights]

    def with_shared_features(self, batch: Batch) -> Batch:
        """Returns the batch with the shared backbone's feature maps in place of its images, if there is one."""
        return Batch(None, batch.targets, self.shared(batch)) if self.shared else batch

    def weights_to_clip(self) -> list[list[nn.Parameter]]:
        """Returns the sets of weights whose gradients are clipped by a norm of their own."""
        return [network.weights for network in self.active]

    def training_step(self, batch: Batch, seed: StepSeed) -> list[Tensor]:
        """Returns losses whose sum is the group's, and adds the step to each member's `totals`."""
        return self.train(self.active, self.with_shared_features(batch), seed)

    def train(self, networks: Sequence[Network], batch: Batch, seed: StepSeed) -> list[Tensor]:
        batch = batch._replace(targets=targets_for_matching(batch.targets))
        return [loss for network in networks for loss in self.train_one(network, batch, seed)]

    def train_one(self, network: Network, batch: Batch, seed: StepSeed) -> list[Tensor]:
        """Returns a list with one member's loss, or an empty one if the member fails."""
        with self.isolating(network), seeded(*seed, 1, device=batch.targets.boxes.device):
            loss, totals = network(batch)
            add_steps([(network.member.totals, totals)])
            return [loss]
        return []

    def evaluate(self, networks: Sequence[Network], batch: Batch) -> None:
        """Adds the batch to each member's evaluation."""
        targets = targets_for_matching(batch.targets.learnable())
        for network in networks:
            with self.isolating(network):
                network.member.add_to_evaluation(network.member.evaluate(network.feature_maps(batch), targets))

    @contextmanager
    def isolating(self, network: Network) -> Iterator[None]:
        """Stops only this member if it raises an error. Running out of memory still ends the whole group."""
        try:
            yield
        except Exception as error:
            if len(self.networks) == 1 or is_out_of_memory(error):
                raise
            traceback.print_exc()
            network.member.stop(StopReason("failed", describe(error)))


def targets_for_matching(targets: Targets) -> Targets:
    """Returns the targets in fractions of the image, with a cache for the matches that members share."""
    return SharedTargets.of(targets.normalized())
