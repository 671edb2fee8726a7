"""The LightningModule, which trains and scores one detector or a group of them."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.cache.features import Extractor
from ssd_lightning.errors import UserError
from ssd_lightning.hardware import best_memory_format
from ssd_lightning.inference.checkpoint import Checkpoint, ModelMetadata
from ssd_lightning.model import NMS, Backbone, Predictions
from ssd_lightning.randomness import seeded
from ssd_lightning.structures import Batch, Detections, FeatureMaps, Targets
from ssd_lightning.training.batchnorm import restore_fused_activations, tolerating_single_values
from ssd_lightning.training.callbacks.early_stopping import early_stopping_by_member
from ssd_lightning.training.clipping import clip_by_norm
from ssd_lightning.training.depthwise import speed_up_depthwise
from ssd_lightning.training.ema import EMA, averaged_tensors, averages_applied, update_averages
from ssd_lightning.training.graphed_steps import GraphedSteps
from ssd_lightning.training.joint import JointSteps
from ssd_lightning.training.member import Member, Recipe
from ssd_lightning.training.saving import metadata_of
from ssd_lightning.training.schedules import Cosine, Schedule
from ssd_lightning.training.scoring import finish_evaluations, in_image_pixels
from ssd_lightning.training.steps import BackboneFeatures, EagerSteps, Network, StepSeed


class SSDModule(pl.LightningModule):
    """Trains a backbone and one or more members, each a multi-scale head with its matcher and loss.

    Several members share their batches, and the forward passes of a frozen backbone. If the backbone trains, each gets
    a copy of it. Each ends with the weights that it would have had alone. One member logs `val/map` and the like;
    several log `0/val/map`, `1/val/map` and so on.

    Args:
        classes: The class names, by label.
        recipes: One for each member.
        scoring: "voc" for VOC's metrics and COCO's, "coco" for COCO's alone.
        nms: The NMS of evaluation and prediction.
        seed: Decides the members' initial weights and dropout.
        cuda_graphs: On a CUDA device, replay each step as a graph, which launches far fewer operations.
        joint: Let the members train one backbone together, which is far cheaper and only approximates training alone.

    Attributes:
        members: One for each recipe.
        last_scored: The members that the latest evaluation scored.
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
        cuda_graphs: bool = False,
        joint: bool = False,
    ) -> None:
        super().__init__()
        recipes = [recipes] if isinstance(recipes, Recipe) else recipes
        if len({replace(recipe.optimizer, lr=1, weight_decay=0) for recipe in recipes}) > 1:
            raise UserError("The recipes' optimizers may differ only in lr and weight_decay: train them one by one.")
        self.joint = joint and not backbone.frozen
        if self.joint and len({(recipe.optimizer, recipe.ema) for recipe in recipes}) > 1:
            raise UserError("Recipes that train one backbone jointly need the same optimizer and ema.")
        self.backbone = backbone
        self.schedule = schedule
        self.seed = seed
        self.cuda_graphs = cuda_graphs
        self.members: list[Member] = []
        for recipe in recipes:
            sized = replace(recipe, anchors=recipe.anchors.for_input(backbone.size))
            with seeded(seed):
                member = Member(sized, backbone.map_shapes, classes, scoring)
            member.use_nms([nms])
            self.members.append(member)
        self.group = nn.ModuleList(self.members)
        self.backbone_copies = self._copy_backbone()
        self.joint_ema: EMA | None = None  # of a jointly trained backbone
        self.last_scored: list[Member] = []
        self._memory_format = torch.contiguous_format
        self._precision = "32-true"
        self._training_data: list[DetectionDataModule] = []
        self.restart_averages()

    @property
    def active(self) -> list[Member]:
        """The members that still train."""
        return [member for member in self.members if member.is_active]

    @property
    def scorable(self) -> list[Member]:
        """The members that `trainer.validate` and `trainer.test` score, including those that finished early."""
        return [member for member in self.members if member.is_healthy and member.nms_configs]

    @property
    def shares_backbone(self) -> bool:
        return self.backbone.frozen or self.joint

    def backbone_of(self, member: Member) -> Backbone:
        """Returns the backbone that all the members share, or the member's own."""
        backbones: list[Any] = [self.backbone, *self.backbone_copies]
        return self.backbone if self.shares_backbone else backbones[self.members.index(member)]

    def forward(self, images: Tensor) -> list[Predictions]:
        """Returns each member's predictions for uint8 images of the backbone's size."""
        shared = self.extract(images) if self.shares_backbone else None
        return [member.head(shared or self.extract(images, member)) for member in self.members]

    def extract(self, images: Tensor, member: Member | None = None) -> FeatureMaps:
        """Returns the feature maps that this member reads, or that any member reads."""
        return self._features(member).extract(images)

    def extractor(self) -> Extractor | None:
        """Returns what a data module needs to cache the feature maps, or None if the backbone trains."""

        def extract(images: Tensor) -> FeatureMaps:
            with torch.no_grad(), self.trainer.precision_plugin.forward_context():
                return self.extract(images.to(self.device))

        backbone = self.backbone
        return Extractor(extract, backbone.name, backbone.checksum()) if backbone.frozen else None

    def restart_averages(self) -> None:
        """Starts each member's moving average again, from the weights as they are now."""
        for member in self.members:
            member.start_averaging(self._network(member).averaged)
        if self.joint and (decay := self.members[0].recipe.ema):
            self.joint_ema = EMA(averaged_tensors([self.backbone]), decay)

    # Saving and loading one member

    def save_detector(self, path: str | Path, member: int = 0, data: DetectionDataModule | None = None) -> None:
        """Saves one member as a checkpoint like a run's `best.ckpt`, with its averaged weights if it has an EMA.

        Args:
            member: Its index in `members`.
            data: The data module that it was trained on. Unset: that of the latest `fit` in this process.
        """
        if not 0 <= member < len(self.members):
            raise UserError(f"There is no member {member}: choose one from 0 to {len(self.members) - 1}.")
        if self.global_rank > 0:
            return
        training_data = [*self._training_data, data] if data else self._training_data
        metadata = metadata_of(self.members[member], self.backbone, training_data, self.seed, self._precision)
        self.save_member(self.members[member], Path(path), metadata, self.current_epoch)

    def save_member(self, member: Member, path: Path, metadata: ModelMetadata, epoch: int) -> None:
        """Saves the weights that the member is scored with, under this metadata."""
        with averages_applied(self._averages([self._network(member)])):
            backbone = self._hub_checksum or self.backbone_of(member).state_dict()
            Checkpoint(**vars(metadata), epoch=epoch, head=member.head.state_dict(), backbone=backbone).save(path)

    def load_member(self, member: Member, checkpoint: Checkpoint) -> None:
        """Gives the member the weights that `save_member` saved, to be scored."""
        if self.joint:  # each member's best epoch has its own backbone
            self.joint, self.joint_ema = False, None
            self.backbone_copies = self._copy_backbone()
        member.load_head(checkpoint.head)
        if not isinstance(checkpoint.backbone, str):
            self.backbone_of(member).load_state_dict(checkpoint.backbone)

    # Setting up

    def configure_callbacks(self) -> list[pl.Callback]:
        return early_stopping_by_member(self.trainer, len(self.members))

    def setup(self, stage: str) -> None:
        precision = self._precision = str(self.trainer.precision)
        if precision in ("16-true", "bf16-true"):
            raise UserError(f"trainer.precision={precision} would round the boxes: use bf16-mixed or 16-mixed.")
        if precision == "16-mixed" and len(self.members) > 1 and stage == "fit":
            raise UserError("Under 16-mixed several recipes would share one loss scale: use bf16-mixed or 32-true.")
        self._repair_batchnorm()  # an interrupted fit does not reach `on_fit_end`
        device_type = self.trainer.strategy.root_device.type
        if device_type == "cpu":
            speed_up_depthwise(self)
        self._memory_format = best_memory_format(device_type, precision)
        self.to(memory_format=self._memory_format)
        # cuDNN's fastest gradients differ from run to run. Without them, groups and resumes change no weight.
        self._cudnn_was_deterministic = torch.backends.cudnn.deterministic
        torch.backends.cudnn.deterministic = True
        self.__dict__.pop("steps", None)

    def teardown(self, stage: str) -> None:
        torch.backends.cudnn.deterministic = self._cudnn_was_deterministic
        self.__dict__.pop("steps", None)

    @cached_property
    def steps(self) -> EagerSteps:
        """The runner of the steps. It is made at the first step, when the module is on its device."""
        networks = [self._network(member) for member in self.members]
        shared = self._features() if self.shares_backbone else None
        if self.joint:
            return JointSteps(networks, shared)
        # A loss scaler must scale the loss before the backward pass, but a graph runs both passes in one replay.
        if self.cuda_graphs and self.device.type == "cuda" and self.trainer.precision != "16-mixed":
            return GraphedSteps(networks, shared, self.trainer)
        return EagerSteps(networks, shared)

    def configure_optimizers(self) -> Any:
        groups = [group for member in self.members for group in member.recipe.optimizer.groups(member.head)]
        if not self.backbone.frozen:
            for member in self.members[:1] if self.joint else self.members:
                groups += member.recipe.optimizer.groups(self.backbone_of(member), self.backbone.pretrained)
        # Under a loss scaler a fused optimizer unscales the gradients itself, too late for clipping.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        optimizer = self.members[0].recipe.optimizer.build(groups, fused)
        steps = max(1, int(self.trainer.estimated_stepping_batches))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.schedule(min(step, steps), steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    # Training

    def on_fit_start(self) -> None:
        self._repair_batchnorm()
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, DetectionDataModule):
            self._training_data.append(data)

    def on_fit_end(self) -> None:
        self._repair_batchnorm()

    def on_train_start(self) -> None:
        self.on_train_epoch_start()  # which a resume in the middle of an epoch skips
        loop = self.trainer.fit_loop
        if loop.restarted_on_epoch_end:  # under `max_steps` Lightning would go on inside the epoch that has ended
            loop.reset_restart_stage()
            loop.epoch_progress.increment_completed()
            loop.epoch_loop.restarting = False
            loop.epoch_loop.update_restart_stage()
        self._agree_on_stops()

    def on_train_epoch_start(self) -> None:
        for member in self.members:
            member.start_epoch(self.device)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        seed = StepSeed(self.seed, self.current_epoch, batch_idx, self.global_rank)
        images = len(batch.targets)
        with tolerating_single_values(self) if images == 1 else nullcontext():
            losses = self.steps.training_step(batch, seed)
        if self.trainer.world_size > 1:  # DDP waits for a gradient of every parameter
            losses += [0 * weight.sum() for weight in self.steps.stopped_weights()]
        loss = sum(losses[1:], losses[0]) if losses else torch.zeros((), device=self.device, requires_grad=True)
        # Lightning reads the progress bar's values at every step, which would wait for a GPU.
        self.log("train/loss", loss, prog_bar=loss.is_cpu, batch_size=images)
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.global_step == 0:
            for network in self.steps.active:
                with self.steps.isolating(network):
                    network.member.check_gradients()
        # Even with a gradient of zero, momentum and weight decay would move a stopped member's weights.
        for weight in self.steps.stopped_weights():
            weight.grad = None

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if not gradient_clip_val:
            return
        by_member = self.steps.weights_to_clip()
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_([weight for weights in by_member for weight in weights], gradient_clip_val)
        else:
            gradients = [[grad for weight in weights if (grad := weight.grad) is not None] for weights in by_member]
            clip_by_norm(gradients, gradient_clip_val)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        update_averages(self._averages(self.steps.active), self.global_step)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        # Looking at a loss waits for the device, so it is done once an epoch. Until then a member that
        # has diverged harms no other: their gradients do not depend on its loss.
        if self.trainer.is_last_batch:
            for member in self.active:
                member.stop_if_diverged()
        if self.trainer.is_last_batch or self.trainer.world_size == 1:
            self._agree_on_stops()

    def on_train_epoch_end(self) -> None:
        self._agree_on_stops()
        for member in self.members:
            if member.is_healthy:
                member.finish_epoch(partial(self.trainer.strategy.reduce, reduce_op="sum"))
                metrics = dict(member.training_metrics)
                if len(self.members) == 1:
                    metrics.pop("loss", None)  # `train/loss` is logged at each step
                self._log_metrics(member, "train", metrics)

    # Evaluation

    def on_validation_start(self) -> None:
        self._apply_averages(True)
        self._agree_on_stops()
        self._targets: list[Targets] = []
        for member in self._members_to_score():
            member.start_evaluation()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._targets.append(batch.targets)
        members = self._members_to_score()
        networks = [network for network in self.steps.networks if network.member in members]
        self.steps.evaluate(networks, self.steps.with_shared_features(batch))

    def on_validation_epoch_end(self) -> None:
        self._apply_averages(False)  # before `on_validation_end`, where `ModelCheckpoint` may save the training state
        self._agree_on_stops()
        members = self.last_scored = self._members_to_score()
        finish_evaluations(members, self._targets, self.trainer)
        self._targets = []
        for member in members:
            self._log_metrics(member, "test" if self.trainer.testing else "val", member.figures[0])
        self._agree_on_stops()

    on_test_start = on_validation_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def on_predict_start(self) -> None:
        self._apply_averages(True)

    def predict_step(self, batch: Batch, batch_idx: int) -> list[Detections]:
        """Returns each member's detections, in the pixels of the original images."""
        batch = self.steps.with_shared_features(batch)
        return [
            in_image_pixels(member.head(network.feature_maps(batch)), member.nms_configs[0], batch, self.trainer)
            for member, network in zip(self.members, self.steps.networks, strict=True)
        ]

    def on_predict_end(self) -> None:
        self._apply_averages(False)

    # Lightning's checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.backbone.from_hub:
            for name in self.backbone.state_dict(prefix="backbone."):
                del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.backbone.state_dict(prefix="backbone.") | checkpoint["state_dict"]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("steps", None)
        return state | {"_training_data": []}  # a data module refers to its Trainer

    @cached_property
    def _hub_checksum(self) -> str | None:
        """What a checkpoint stores in place of a backbone whose weights are the published ones."""
        return self.backbone.checksum() if self.backbone.from_hub else None

    def _features(self, member: Member | None = None) -> BackboneFeatures:
        """Returns the features that this member reads from its backbone, or that all read from the first."""
        readers = [member] if member else self.members
        taps = {tap for reader in readers for tap in reader.head.pyramid.taps}
        return BackboneFeatures(self.backbone_of(readers[0]), taps, self._memory_format)

    def _network(self, member: Member) -> Network:
        return Network(member, None if self.shares_backbone else self._features(member))

    def _members_to_score(self) -> list[Member]:
        """Returns the members that this evaluation scores. During a fit, one that has stopped has nothing new."""
        return [member for member in self.scorable if member.is_active or self.trainer.state.fn != "fit"]

    def _log_metrics(self, member: Member, split: str, metrics: dict[str, float]) -> None:
        """Logs a member's metrics. In a group they start with its index, and those of single classes are left out."""
        if len(self.members) == 1:
            self.log_dict({f"{split}/{name}": value for name, value in metrics.items()})
        else:
            prefix = f"{self.members.index(member)}/{split}"
            self.log_dict({f"{prefix}/{name}": value for name, value in metrics.items() if "/" not in name})

    def _copy_backbone(self) -> nn.ModuleList:
        """Returns a backbone for each member after the first, unless they share one."""
        return nn.ModuleList([] if self.shares_backbone else [copy.deepcopy(self.backbone) for _ in self.members[1:]])

    def _averages(self, networks: Sequence[Network]) -> list[tuple[EMA, list[Tensor]]]:
        """Returns the moving averages that these networks compute with, each with the weights that it follows."""
        averages = [(network.member.ema, network.averaged) for network in networks if network.member.ema]
        return [*averages, (self.joint_ema, averaged_tensors([self.backbone]))] if self.joint_ema else averages

    def _apply_averages(self, applied: bool) -> None:
        for ema, weights in self._averages([self._network(member) for member in self.members if member.ema]):
            ema.set_applied(weights, applied)

    def _repair_batchnorm(self) -> None:
        restore_fused_activations(self)
        for member in self.members:  # the layers that Lightning puts back after `sync_batchnorm` are in training mode
            self.backbone_of(member).set_frozen_layers_to_eval()

    def _agree_on_stops(self) -> None:
        """Stops on all ranks each member that has stopped on one, and ends the training with the last member."""
        if self.trainer.world_size > 1:
            by_rank: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(by_rank, [member.stop_reason for member in self.members])
            for reasons in by_rank:
                for member, reason in zip(self.members, reasons, strict=True):
                    if reason:
                        member.stop(reason)
        if not self.active:
            self.trainer.should_stop = True
