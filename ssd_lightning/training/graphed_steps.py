"""Runs a group's steps on a CUDA device as one replayed graph, in which the members run side by side."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from ssd_lightning.model.greedy import cuda_kernel
from ssd_lightning.randomness import drawing_from, seed_from
from ssd_lightning.structures import Batch
from ssd_lightning.training.cuda_graphs import CudaGraphs
from ssd_lightning.training.member import BatchResult
from ssd_lightning.training.steps import BackboneFeatures, EagerSteps, Network, StepSeed, targets_for_matching
from ssd_lightning.training.totals import StepTotals, add_steps

_CAPTURABLE_PACKAGES = ("ssd_lightning", "torch", "torchvision", "timm")


class GraphedSteps(EagerSteps):
    """Replays each step as a CUDA graph, with the same results as `EagerSteps`.

    A replay runs no Python, so a member with a user's own class or hook still runs operation by operation.
    A class whose calls depend on their tensors alone says so with `capturable = True`.
    """

    def __init__(self, networks: Sequence[Network], shared: BackboneFeatures | None, trainer: pl.Trainer) -> None:
        super().__init__(networks, shared)
        device = trainer.strategy.root_device
        if device.type == "cuda":
            cuda_kernel(device)  # its trial waits for the device, which would keep a step from being recorded
        self.graphs = CudaGraphs(device)
        self._trainer = weakref.proxy(trainer)
        self._generators = {network: torch.Generator(device) for network in networks}
        self._layers: dict[nn.Module, _Layers] = {shared: _Layers(shared)} if shared else {}
        for network in networks:
            recipe = network.member.recipe
            self._layers[network] = _Layers(network, [recipe.head, recipe.matcher, recipe.coder, recipe.loss])

    def with_shared_features(self, batch: Batch) -> Batch:
        shared = self.shared
        if shared is None or not self._layers[shared].capturable():
            return super().with_shared_features(batch)
        targets = batch.targets
        key = "maps", len(targets), batch.images is None, batch.views is None, self._layers[shared].state()
        inputs = batch.images, batch.maps, batch.views
        maps = self.graphs.run(key, lambda given: shared(Batch(given[0], targets, *given[1:])), inputs)
        return Batch(None, targets, {tap: map_.clone() for tap, map_ in maps.items()})

    def train(self, networks: Sequence[Network], batch: Batch, seed: StepSeed) -> list[Tensor]:
        replayed = [network for network in networks if self._layers[network].capturable()]
        others = [network for network in networks if network not in replayed]
        losses = super().train(others, batch, seed) if others else []
        if not replayed:
            return losses
        generators = [self._generators[network] for network in replayed]
        number = seed_from(*seed, 1)
        for generator in generators:
            generator.manual_seed(number)
        loss, totals, gradients = self.graphs.run(
            ("train", len(batch.targets), *(self._layers[network].state() for network in replayed)),
            lambda padded: self._forward_and_backward(replayed, padded),
            batch._replace(targets=batch.targets.padded()),
            generators,
        )
        if totals:
            add_steps((network.member.totals, step) for network, step in totals.items())
            if self._trainer.world_size > 1 or self._trainer.accumulate_grad_batches > 1:
                losses.append(_KnownGradients.apply(loss, list(gradients.values()), *gradients))
            else:
                losses.append(_handing_over(loss, gradients))
        return losses

    def evaluate(self, networks: Sequence[Network], batch: Batch) -> None:
        replayed = [
            network
            for network in networks
            if self._layers[network].capturable()
            and all(_is_capturable(nms) and nms.is_standard for nms in network.member.nms_configs)
        ]
        if others := [network for network in networks if network not in replayed]:
            super().evaluate(others, batch)
        if not replayed:
            return
        states = ((self._layers[network].state(), *network.member.nms_configs) for network in replayed)
        results = self.graphs.run(
            ("evaluate", len(batch.targets), *states),
            lambda padded: self._losses_and_detections(replayed, padded),
            batch._replace(targets=batch.targets.with_ignored_as_padding().padded()),
        )
        for network, result in results.items():
            network.member.add_to_evaluation(result.clone())

    def _isolating(self, network: Network) -> AbstractContextManager[None]:
        """Isolates a member's errors, except during a recording, where one spoils the whole graph."""
        return nullcontext() if self.graphs.is_recording else self.isolating(network)

    def _forward_and_backward(
        self, networks: Sequence[Network], batch: Batch
    ) -> tuple[Tensor, dict[Network, StepTotals], dict[Tensor, Tensor]]:
        """Returns the sum of the losses, each member's totals, and the gradient of each weight that has one."""
        batch = batch._replace(targets=targets_for_matching(batch.targets))
        losses = [batch.targets.boxes.new_zeros(())]
        totals: dict[Network, StepTotals] = {}
        gradients: dict[Tensor, Tensor] = {}
        for network in self.graphs.side_by_side(networks):
            with self._isolating(network), drawing_from(self._generators[network]):
                # Autograd ties a weight to the stream on which it was first used, so a graph needs stand-ins.
                weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
                stand_ins = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
                loss, step_totals = torch.func.functional_call(network, stand_ins, (batch,))
                with torch.autocast("cuda", enabled=False):
                    found = torch.autograd.grad(loss, list(stand_ins.values()), allow_unused=True)
                used = {weight: each for weight, each in zip(weights.values(), found, strict=True) if each is not None}
                own = [torch.empty_like(weight) for weight in used]  # an optimizer needs each in its weight's layout
                torch._foreach_copy_(own, list(used.values()))
                gradients.update(zip(used, own, strict=True))
                losses.append(loss.detach())
                totals[network] = step_totals
        return torch.stack(losses).sum(), totals, gradients

    def _losses_and_detections(self, networks: Sequence[Network], batch: Batch) -> dict[Network, BatchResult]:
        targets = targets_for_matching(batch.targets)
        results = {}
        for network in self.graphs.side_by_side(networks):
            with self._isolating(network):
                results[network] = network.member.evaluate(network.feature_maps(batch), targets, padded=True)
        return results


class _KnownGradients(torch.autograd.Function):
    """Wraps a loss whose gradients are computed already, so that DDP and accumulation treat it as any other."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, factor.to(ctx.gradients[0].dtype))


def _handing_over(loss: Tensor, gradients: dict[Tensor, Tensor]) -> Tensor:
    """Returns a loss whose backward pass gives the weights these very tensors, which last until the next step.

    For a large group that is several times as fast as autograd's visit to each weight.
    """

    def hand_over(factor: Tensor) -> None:
        scaled = list(gradients.values())
        torch._foreach_mul_(scaled, factor.to(scaled[0].dtype))
        for weight, gradient in gradients.items():
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)

    for weight in gradients:
        weight.grad = None  # the last step's may be the same tensor
    loss = loss.clone().requires_grad_()
    loss.register_hook(hand_over)
    return loss


class _Layers:
    """Tells whether a module and the components that its step calls can be captured, and in which state."""

    def __init__(self, module: nn.Module, components: Iterable[object] = ()) -> None:
        self._layers = list(module.modules())
        self._weights = list(module.parameters())
        self._known = all(map(_is_capturable, [*self._layers, *components]))

    def capturable(self) -> bool:
        hooked = (each._forward_hooks or each._forward_pre_hooks or each._backward_hooks for each in self._layers)
        return self._known and not any(hooked) and not any(weight._backward_hooks for weight in self._weights)

    def state(self) -> Hashable:
        """Returns what a callback may change between steps, which would make a captured graph stale."""
        modes = tuple([layer.training for layer in self._layers])
        return modes, tuple([(weight.data_ptr(), weight.requires_grad) for weight in self._weights])


def _is_capturable(part: object) -> bool:
    kind = type(part)
    known = kind.__module__.partition(".")[0] in _CAPTURABLE_PACKAGES or vars(kind).get("capturable", False)
    return known and not isinstance(part, nn.SyncBatchNorm)
