"""The LightningModule."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchSyncBatchNorm
from torch import Tensor, nn

from ssd_lightning.data.features import Extractor
from ssd_lightning.errors import UserError, describe
from ssd_lightning.model import NMS, Backbone, Predictions
from ssd_lightning.model.warp import warp
from ssd_lightning.structures import Batch, Detections, Maps
from ssd_lightning.training.batchnorm import SyncBatchNorm, tolerating_single_values
from ssd_lightning.training.depthwise import quicken_depthwise
from ssd_lightning.training.ema import EMA
from ssd_lightning.training.hardware import best_memory_format, is_out_of_memory, keep_freed_memory
from ssd_lightning.training.member import DIVERGED, Member, Recipe, Stop
from ssd_lightning.training.randomness import own_stream
from ssd_lightning.training.schedules import Cosine, Schedule


class SSDModule(pl.LightningModule):
    """A backbone and one or more members, each a multi-scale head with its matcher and loss.

    Several members share the passes of a frozen backbone, and each ends with the weights that it would have
    had alone. One member logs `val/map` and the like; several log `0/val/map`, `1/val/map` and so on.

    Args:
        classes: The class names, by label.
        recipes: One for each member.
        scoring: "voc" for VOC's figures and COCO's, "coco" for COCO's alone.
        nms: For evaluation and prediction.
        seed: Decides the members' initial weights and dropout.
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
    ) -> None:
        super().__init__()
        recipes = [recipes] if isinstance(recipes, Recipe) else recipes
        if len(recipes) > 1 and not backbone.frozen:
            raise UserError("Several recipes can share only a frozen backbone: freeze it, or train them one by one.")
        if len({replace(recipe.optimizer, lr=1, weight_decay=0) for recipe in recipes}) > 1:
            raise UserError("The recipes' optimizers may differ only in lr and weight_decay: train them one by one.")
        self.backbone, self.schedule, self.seed = backbone, schedule, seed
        self.members: list[Member] = []
        for recipe in recipes:
            with own_stream(seed):
                member = Member(recipe, backbone.maps, classes, scoring)
            member.settings = [nms]
            self.members.append(member)
        self.group = nn.ModuleList(self.members)
        self.restart_averages()
        self._taps = sorted({place for member in self.members for place in member.head.pyramid.taps})
        self._format = torch.contiguous_format

    @property
    def active(self) -> list[Member]:
        return [member for member in self.members if member.stop is None]

    def forward(self, images: Tensor) -> list[Predictions]:
        """Each member's predictions for uint8 images of the backbone's size."""
        maps = self.extract(images)
        return [member.head(maps) for member in self.members]

    def extract(self, images: Tensor) -> Maps:
        """The maps that some member reads, in the precision that it computes in."""
        maps, device = self.backbone(images.contiguous(memory_format=self._format)), images.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.backbone.mean.dtype
        return {place: maps[place].to(dtype) for place in self._taps}

    def extractor(self) -> Extractor | None:
        """What a data module needs to cache the backbone's maps, if they never change."""

        def extract(images: Tensor) -> Maps:
            with torch.no_grad(), self.trainer.precision_plugin.forward_context():
                return self.extract(images.to(self.device))

        backbone = self.backbone
        return Extractor(extract, backbone.name, backbone.checksum()) if backbone.frozen else None

    def restart_averages(self) -> None:
        """From the weights as they are now."""
        for member in self.members:
            member.ema = EMA(self._averaged(member), member.recipe.ema) if member.recipe.ema else None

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

    def configure_optimizers(self) -> Any:
        groups = [group for member in self.members for group in member.recipe.optimizer.groups(member.head)]
        if not self.backbone.frozen:
            groups += self.members[0].recipe.optimizer.groups(self.backbone, self.backbone.pretrained)
        # Under a loss scaler a fused optimizer unscales the gradients itself, too late for clipping.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        optimizer = self.members[0].recipe.optimizer.build(groups, fused)
        steps = max(1, int(self.trainer.estimated_stepping_batches))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.schedule(min(step, steps), steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    # Training

    def on_train_epoch_start(self) -> None:
        for member in self.members:
            member.totals = torch.zeros(5, device=self.device)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        targets, moment = batch.targets.normalized(), (self.seed, self.current_epoch, batch_idx, self.global_rank)
        loss = torch.zeros((), device=self.device, requires_grad=True)
        with tolerating_single_values(self) if len(targets) == 1 else nullcontext():
            with own_stream(*moment, 0, device=self.device):
                maps = self._maps(batch)
            for member in self.active:
                with self._isolating(member), own_stream(*moment, 1, device=self.device):
                    loss = loss + member.training_loss(maps, targets)
        if self.trainer.world_size > 1:  # DDP waits for a gradient of every parameter
            for member in self.members:
                if member.stop:
                    loss = loss + 0 * sum(parameter.sum() for parameter in self._trained(member))
        # Lightning reads a figure for the progress bar at every step, which would wait for a GPU.
        self.log("train/loss", loss, prog_bar=loss.is_cpu, batch_size=len(targets))
        return loss

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        clip: Any = nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else nn.utils.clip_grad_norm_
        for member in self.active if gradient_clip_val else []:
            clip(self._trained(member), gradient_clip_val)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        for member in self.active:
            if member.ema:
                member.ema.update(self._averaged(member), self.global_step)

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
        for member in self.active:
            member.start_evaluation()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        maps, learnable = self._maps(batch), batch.targets.learnable().normalized()
        for member in self.active:
            with self._isolating(member):
                member.evaluate(maps, batch.targets, learnable)

    def on_validation_epoch_end(self) -> None:
        self._agree_on_stops()
        split = "test" if self.trainer.testing else "val"
        for member in self.active:
            member.finish_evaluation()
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
        maps = self._maps(batch)
        return [member.settings[0].detect(member.head(maps)).scaled(batch.targets.sizes) for member in self.members]

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.backbone.from_hub:
            for name in self.backbone.state_dict(prefix="backbone."):
                del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.backbone.state_dict(prefix="backbone.") | checkpoint["state_dict"]

    def _maps(self, batch: Batch) -> Maps:
        maps = (batch.maps or {}) if batch.images is None else self.extract(batch.images)
        return {
            place: (map_ if batch.views is None else warp(map_, batch.views)).contiguous(memory_format=self._format)
            for place, map_ in maps.items()
        }

    def _owned(self, member: Member) -> list[nn.Module]:
        return [member.head] if self.backbone.frozen else [member.head, self.backbone]

    def _trained(self, member: Member) -> list[nn.Parameter]:
        return [parameter for part in self._owned(member) for parameter in part.parameters() if parameter.requires_grad]

    def _averaged(self, member: Member) -> list[Tensor]:
        buffers = [buffer for part in self._owned(member) for buffer in part.buffers() if buffer.is_floating_point()]
        return [*self._trained(member), *buffers]

    def _swap_averages(self) -> None:
        for member in self.members:
            if member.ema:
                member.ema.swap(self._averaged(member))

    @contextmanager
    def _isolating(self, member: Member) -> Iterator[None]:
        """An error in one member of a group stops that member alone. Running out of memory is the whole group's."""
        try:
            yield
        except Exception as error:
            if len(self.members) == 1 or is_out_of_memory(error):
                raise
            traceback.print_exc()
            member.stop = Stop("failed", describe(error))

    def _agree_on_stops(self) -> None:
        """A member that has stopped on any rank stops on all, and the training ends with the last of them."""
        if self.trainer.world_size > 1:
            ranks: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(ranks, [member.stop for member in self.members])
            for member, stops in zip(self.members, zip(*ranks, strict=True), strict=True):
                member.stop = next(filter(None, stops), None)
        if not self.active:
            self.trainer.should_stop = True
