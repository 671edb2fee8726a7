"""A group's training and evaluation steps, run operation by operation."""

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
from ssd_lightning.training.match import SharedTargets
from ssd_lightning.training.member import Member, Stop


class Features(nn.Module):
    """From a batch to the feature maps that some heads read, in the precision and memory format that they use."""

    def __init__(self, backbone: Backbone, taps: Collection[int], memory_format: torch.memory_format) -> None:
        super().__init__()
        self.backbone, self.taps, self.memory_format = backbone, sorted(taps), memory_format

    def forward(self, batch: Batch) -> FeatureMaps:
        maps = (batch.maps or {}) if batch.images is None else self.extract(batch.images)
        if batch.views is not None:
            maps = {place: warp(map_, batch.views) for place, map_ in maps.items()}
        return {place: map_.contiguous(memory_format=self.memory_format) for place, map_ in maps.items()}

    def extract(self, images: Tensor) -> FeatureMaps:
        maps = self.backbone(images.contiguous(memory_format=self.memory_format), self.taps)
        device = images.device.type
        mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else self.backbone.mean.dtype
        return {place: maps[place].to(dtype) for place in self.taps}


class Network(nn.Module):
    """All that one member trains: its head, and its own backbone unless the group shares a frozen one."""

    def __init__(self, member: Member, features: Features | None) -> None:
        super().__init__()
        self.member, self.features = member, features
        parts = [member.head, *([features] if features else [])]
        # Listed once: walking the modules of a large group would take longer than its step.
        self.weights = [parameter for part in parts for parameter in part.parameters()]
        buffers = [buffer for part in parts for buffer in part.buffers() if buffer.is_floating_point()]
        self.averaged: list[Tensor] = [*(weight for weight in self.weights if weight.requires_grad), *buffers]

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns what `Member.training_loss` does. The batch's boxes are fractions of the image."""
        return self.member.training_loss(self.maps(batch), batch.targets)

    def maps(self, batch: Batch) -> FeatureMaps:
        return self.features(batch) if self.features else batch.maps or {}


class StepSeed(NamedTuple):
    """All that a training step's random numbers depend on. A member's place in its group is no part of it."""

    seed: int
    epoch: int
    batch: int
    rank: int


class EagerSteps:
    """Runs the steps of a group's members one after another.

    Args:
        shared: The frozen backbone that all of them read, if there is one.
    """

    def __init__(self, networks: Sequence[Network], shared: Features | None) -> None:
        self.networks, self.shared = networks, shared

    @property
    def active(self) -> list[Network]:
        return [network for network in self.networks if network.member.stop is None]

    def with_shared_maps(self, batch: Batch) -> Batch:
        return Batch(None, batch.targets, self.shared(batch)) if self.shared else batch

    def train(self, networks: Sequence[Network], batch: Batch, seed: StepSeed) -> list[Tensor]:
        """Returns losses whose sum is the group's, and adds the step to each member's `totals`."""
        losses, batch = [], batch._replace(targets=as_matchers_see(batch.targets))
        for network in networks:
            with self.isolating(network), seeded(*seed, 1, device=batch.targets.boxes.device):
                loss, totals = network(batch)
                network.member.totals += totals
                losses.append(loss)
        return losses

    def evaluate(self, networks: Sequence[Network], batch: Batch) -> None:
        """Adds the batch to each member's evaluation."""
        learnable = as_matchers_see(batch.targets.learnable())
        for network in networks:
            with self.isolating(network):
                network.member.add_to_evaluation(network.member.evaluate(network.maps(batch), learnable))

    @contextmanager
    def isolating(self, network: Network) -> Iterator[None]:
        """An error in one member of a group stops that member alone. Running out of memory is the whole group's."""
        try:
            yield
        except Exception as error:
            if len(self.networks) == 1 or is_out_of_memory(error):
                raise
            traceback.print_exc()
            network.member.stop = Stop("failed", describe(error))


def as_matchers_see(targets: Targets) -> Targets:
    """With boxes in fractions of the image, and a place for the matches that members share."""
    return SharedTargets.of(targets.normalized())
