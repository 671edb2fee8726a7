"""The LightningModule."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchSyncBatchNorm
from torch import Tensor, nn

from ssd_lightning.data.cache.features import Extractor
from ssd_lightning.errors import UserError
from ssd_lightning.hardware import best_memory_format, keep_freed_memory
from ssd_lightning.model import NMS, Backbone, Predictions
from ssd_lightning.randomness import seeded
from ssd_lightning.structures import Batch, Detections, FeatureMaps, Targets, joined
from ssd_lightning.training.batchnorm import SyncBatchNorm, tolerating_single_values
from ssd_lightning.training.clipping import clip_by_norm
from ssd_lightning.training.depthwise import quicken_depthwise
from ssd_lightning.training.ema import EMA, update_averages
from ssd_lightning.training.graphed_steps import GraphedSteps
from ssd_lightning.training.member import DIVERGED, Member, Recipe
from ssd_lightning.training.schedules import Cosine, Schedule
from ssd_lightning.training.steps import EagerSteps, Features, Network, StepSeed

_SCORING_THREADS = 8


class SSDModule(pl.LightningModule):
    """A backbone and one or more members, each a multi-scale head with its matcher and loss.

    Several members share their batches, and the passes of a frozen backbone. Of a backbone that trains, each gets a
    copy. Each ends with the weights that it would have had alone. One member logs `val/map` and the like; several log
    `0/val/map`, `1/val/map` and so on.

    Args:
        classes: The class names, by label.
        recipes: One for each member.
        scoring: "voc" for VOC's figures and COCO's, "coco" for COCO's alone.
        nms: For evaluation and prediction.
        seed: Decides the members' initial weights and dropout.
        cuda_graphs: On a CUDA device, replay each step as a graph. Without that a debugger reaches every step.
    """

    def __init__(
        self,
        backbone: Backbone,
        classes: Sequence[str],
        recipes: Recipe | Sequence[Recipe] = Recipe(),
        schedule: Schedule = Cosine(),
        scoring: str = "voc",
        nms: NMS = NMS(),
        seed: int = 0,
        cuda_graphs: bool = True,
    ) -> None:
        super().__init__()
        recipes = [recipes] if isinstance(recipes, Recipe) else recipes
        if len({replace(recipe.optimizer, lr=1, weight_decay=0) for recipe in recipes}) > 1:
            raise UserError("The recipes' optimizers may differ only in lr and weight_decay: train them one by one.")
        self.backbone, self.schedule, self.seed, self.cuda_graphs = backbone, schedule, seed, cuda_graphs
        self.members: list[Member] = []
        for recipe in recipes:
            with seeded(seed):
                member = Member(recipe, backbone.map_shapes, classes, scoring)
            member.settings = [nms]
            self.members.append(member)
        self.group = nn.ModuleList(self.members)
        self.backbone_copies = nn.ModuleList([] if backbone.frozen else [copy.deepcopy(backbone) for _ in recipes[1:]])
        self._format = torch.contiguous_format
        self.restart_averages()

    @property
    def active(self) -> list[Member]:
        return [member for member in self.members if member.stop is None]

    def backbone_of(self, member: Member) -> Backbone:
        """The frozen backbone that all the members share, or the member's own."""
        backbones: list[Any] = [self.backbone, *self.backbone_copies]
        return self.backbone if self.backbone.frozen else backbones[self.members.index(member)]

    def forward(self, images: Tensor) -> list[Predictions]:
        """Each member's predictions for uint8 images of the backbone's size."""
        shared = self.extract(images) if self.backbone.frozen else None
        return [member.head(shared or self.extract(images, member)) for member in self.members]

    def extract(self, images: Tensor, member: Member | None = None) -> FeatureMaps:
        """The maps that a member reads, or that any does, in the precision that it computes in."""
        return self._features(member).extract(images)

    def extractor(self) -> Extractor | None:
        """What a data module needs to cache the backbone's maps, if they never change."""

        def extract(images: Tensor) -> FeatureMaps:
            with torch.no_grad(), self.trainer.precision_plugin.forward_context():
                return self.extract(images.to(self.device))

        backbone = self.backbone
        return Extractor(extract, backbone.name, backbone.checksum()) if backbone.frozen else None

    def restart_averages(self) -> None:
        """From the weights as they are now."""
        for member in self.members:
            member.ema = EMA(self._network(member).averaged, member.recipe.ema) if member.recipe.ema else None

    def setup(self, stage: str) -> None:
        precision = str(self.trainer.precision)
        if precision in ("16-true", "bf16-true"):
            raise UserError(f"trainer.precision={precision} would round the boxes: use bf16-mixed or 16-mixed.")
        if precision == "16-mixed" and len(self.members) > 1 and stage == "fit":
            raise UserError("Under 16-mixed several recipes would share one loss scale: use bf16-mixed or 32-true.")
        if isinstance(getattr(self.trainer.strategy, "_layer_sync", None), TorchSyncBatchNorm):
            self.trainer.strategy._layer_sync = SyncBatchNorm()  # type: ignore[attr-defined]
        if self.trainer.strategy.root_device.type == "cpu":
            keep_freed_memory(unlimited=True)
            quicken_depthwise(self)
        self._format = best_memory_format(self.trainer.strategy.root_device.type, precision)
        self.to(memory_format=self._format)
        # cuDNN's quickest gradients differ from run to run. Without them, groups and resumes change no weight.
        self._cudnn_was_deterministic, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
        self.__dict__.pop("steps", None)

    @cached_property
    def steps(self) -> EagerSteps:
        """What runs the steps. It is made at the first one, when the module is on its device, and ends with the run."""
        networks = [self._network(member) for member in self.members]
        shared = self._features() if self.backbone.frozen else None
        # A loss scaler must scale the loss before the backward pass, which a graph has behind it by then.
        if self.cuda_graphs and self.device.type == "cuda" and self.trainer.precision != "16-mixed":
            return GraphedSteps(networks, shared, self.trainer)
        return EagerSteps(networks, shared)

    def teardown(self, stage: str) -> None:
        torch.backends.cudnn.deterministic = self._cudnn_was_deterministic
        self.__dict__.pop("steps", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "steps"}

    def configure_optimizers(self) -> Any:
        groups = [group for member in self.members for group in member.recipe.optimizer.groups(member.head)]
        if not self.backbone.frozen:
            for member in self.members:
                groups += member.recipe.optimizer.groups(self.backbone_of(member), self.backbone.pretrained)
        # Under a loss scaler a fused optimizer unscales the gradients itself, too late for clipping.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        optimizer = self.members[0].recipe.optimizer.build(groups, fused)
        steps = max(1, int(self.trainer.estimated_stepping_batches))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.schedule(min(step, steps), steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    # Training

    def on_train_start(self) -> None:
        self.on_train_epoch_start()  # which a resume in the middle of an epoch skips
        loop = self.trainer.fit_loop
        if loop.restarted_on_epoch_end:  # under `max_steps` Lightning would go on inside the epoch that has ended
            loop.reset_restart_stage()
            loop.epoch_progress.increment_completed()
            loop.epoch_loop.restarting = False
            loop.epoch_loop.update_restart_stage()

    def on_train_epoch_start(self) -> None:
        for member in self.members:
            member.totals = torch.zeros(5, device=self.device)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        seed, images = StepSeed(self.seed, self.current_epoch, batch_idx, self.global_rank), len(batch.targets)
        with tolerating_single_values(self) if images == 1 else nullcontext():
            losses = self.steps.train(self.steps.active, self.steps.with_shared_maps(batch), seed)
        if self.trainer.world_size > 1:  # DDP waits for a gradient of every parameter
            stopped = [network for network in self.steps.networks if network.member.stop]
            losses += [0 * weight.sum() for network in stopped for weight in network.weights]
        loss = sum(losses[1:], losses[0]) if losses else torch.zeros((), device=self.device, requires_grad=True)
        # Lightning reads a figure for the progress bar at every step, which would wait for a GPU.
        self.log("train/loss", loss, prog_bar=loss.is_cpu, batch_size=images)
        return loss

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if not gradient_clip_val:
            return
        weights = [network.weights for network in self.steps.active]
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_([weight for own in weights for weight in own], gradient_clip_val)
        else:
            gradients = [[each for weight in own if (each := weight.grad) is not None] for own in weights]
            clip_by_norm(gradients, gradient_clip_val)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        averaged = [(each.member.ema, each.averaged) for each in self.steps.active if each.member.ema]
        update_averages(averaged, self.global_step)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        # Looking at a loss waits for the device, so it is done once an epoch. Until then a member that
        # has diverged harms no other: their gradients do not depend on its loss.
        if self.trainer.is_last_batch:
            for member in self.active:
                if not member.totals.isfinite().all():
                    member.stop = DIVERGED
            self._agree_on_stops()

    # Evaluation

    def on_validation_start(self) -> None:
        self._swap_averages()
        self._agree_on_stops()
        self._evaluated: list[Targets] = []
        for member in self.active:
            member.start_evaluation()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluated.append(batch.targets)
        self.steps.evaluate(self.steps.active, self.steps.with_shared_maps(batch))

    def on_validation_epoch_end(self) -> None:
        self._agree_on_stops()
        split = "test" if self.trainer.testing else "val"
        targets, self._evaluated = joined(self._evaluated, [len(each) for each in self._evaluated]), []
        scored = self.active
        if self.device.type == "cpu" or self.trainer.world_size > 1:  # ranks must gather their results in one order
            for member in scored:
                member.finish_evaluation(targets)
        else:  # the cores are idle, and scoring a group one by one would take longer than its epoch
            with ThreadPoolExecutor(_SCORING_THREADS) as threads:
                list(threads.map(lambda member: member.finish_evaluation(targets), scored))
        for member in scored:
            prefix = f"{self.members.index(member)}/" if len(self.members) > 1 else ""
            figures = {name: value for name, value in member.figures[0].items() if "/" not in name or not prefix}
            self.log_dict({f"{prefix}{split}/{name}": value for name, value in figures.items()})
        self._agree_on_stops()

    def on_validation_end(self) -> None:
        self._swap_averages()

    on_test_start, test_step = on_validation_start, validation_step
    on_test_epoch_end, on_test_end = on_validation_epoch_end, on_validation_end
    on_predict_start = on_predict_end = on_validation_end

    def predict_step(self, batch: Batch, batch_idx: int) -> list[Detections]:
        """Each member's detections, in the pixels of the original images."""
        batch = self.steps.with_shared_maps(batch)
        return [
            member.settings[0].detect(member.head(network.maps(batch))).scaled(batch.targets.sizes)
            for member, network in zip(self.members, self.steps.networks, strict=True)
        ]

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.backbone.from_hub:
            for name in self.backbone.state_dict(prefix="backbone."):
                del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.backbone.state_dict(prefix="backbone.") | checkpoint["state_dict"]

    def _features(self, member: Member | None = None) -> Features:
        """Of one member's backbone for that member, or of the first backbone for all."""
        taps = {place for reader in ([member] if member else self.members) for place in reader.head.pyramid.taps}
        return Features(self.backbone_of(member or self.members[0]), taps, self._format)

    def _network(self, member: Member) -> Network:
        return Network(member, None if self.backbone.frozen else self._features(member))

    def _swap_averages(self) -> None:
        for member in self.members:
            if member.ema:
                member.ema.swap(self._network(member).averaged)

    def _agree_on_stops(self) -> None:
        """A member that has stopped on any rank stops on all, and the training ends with the last of them."""
        if self.trainer.world_size > 1:
            ranks: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(ranks, [member.stop for member in self.members])
            for member, stops in zip(self.members, zip(*ranks, strict=True), strict=True):
                member.stop = next(filter(None, stops), None)
        if not self.active:
            self.trainer.should_stop = True
