"""A member is one of the detectors that train together in an `SSDModule`: one variant of a sweep."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ssd_lightning.data.tiling import Tiles
from ssd_lightning.errors import UserError
from ssd_lightning.evaluation.metric import MeanLoss
from ssd_lightning.model import (
    NMS,
    Anchors,
    Coder,
    FusedHead,
    HeadDesign,
    MapShape,
    MultiScaleHead,
    Predictions,
    SSDCoder,
)
from ssd_lightning.model.precision import full_precision
from ssd_lightning.settings import BelowOne, component
from ssd_lightning.structures import PADDING, Detections, FeatureMaps, Targets, joined
from ssd_lightning.training.ema import EMA
from ssd_lightning.training.losses import Loss, LossTerms, MultiBoxLoss
from ssd_lightning.training.match import Match, Matcher
from ssd_lightning.training.matchers import SSDMatcher
from ssd_lightning.training.optimizers import AdamW, Optimizer
from ssd_lightning.training.tiled_scorer import scorer_for
from ssd_lightning.training.totals import EpochTotals, StepTotals


@component
class Recipe:
    """A recipe holds everything that may differ between the members of a group.

    Attributes:
        ema: The decay of a moving average of the weights, which is then what gets scored and saved.
    """

    anchors: Anchors = Anchors()
    head: HeadDesign = FusedHead()
    coder: Coder = SSDCoder()
    matcher: Matcher = SSDMatcher()
    loss: Loss = MultiBoxLoss()
    optimizer: Optimizer = AdamW()
    ema: BelowOne | None = None


class StopReason(NamedTuple):
    """Says why a member trains no more. `status` becomes that of its runs."""

    status: Literal["finished", "diverged", "failed", "stopped"]
    error: str = ""


FINISHED = StopReason("finished")
DIVERGED = StopReason(
    "diverged", "The loss stopped being finite: lower optimizer.lr, or set trainer.gradient_clip_val."
)


class BatchResult(NamedTuple):
    """Holds a member's losses and detections for one batch of an evaluation."""

    losses: Tensor  # [B, 2], each image's summed loss and its weight
    detections: list[Detections]  # for each NMS config, in fractions of the image

    def clone(self) -> "BatchResult":
        return BatchResult(self.losses.clone(), [each.with_columns(torch.clone) for each in self.detections])


class Member(nn.Module):
    """A member is a head with its matcher, loss and metrics. It sees only the backbone's feature maps.

    It trains until the Trainer ends or `stop` is called. After that it can still be scored and saved, unless it has
    diverged, failed or been cancelled.

    Attributes:
        stop_reason: None for as long as it trains.
        nms_configs: The NMS configs that an evaluation scores, all from one forward pass. See `use_nms`.
        figures: The latest evaluation's metrics, for each NMS config.
        scored: The detections and the objects that those metrics were computed from.
        training_metrics: The latest epoch's mean losses. Empty if the member took no step in it.
    """

    def __init__(self, recipe: Recipe, map_shapes: Sequence[MapShape], classes: Sequence[str], scoring: str) -> None:
        super().__init__()
        self.recipe = recipe
        self.classes = classes
        self.scoring = scoring
        loss = recipe.loss
        self.head = MultiScaleHead(
            map_shapes, len(classes), recipe.anchors, recipe.head, recipe.coder, loss.background, loss.bias
        )
        self.ema: EMA | None = None
        self.stop_reason: StopReason | None = None
        self.nms_configs: list[NMS] = [NMS()]
        self.figures: list[dict[str, float]] = []
        self.scored: list[tuple[Detections, Targets]] = []
        self.totals = EpochTotals()
        self.training_metrics: dict[str, float] = {}

    # Lifecycle

    @property
    def is_active(self) -> bool:
        """Whether it still takes training steps."""
        return self.stop_reason is None

    @property
    def is_healthy(self) -> bool:
        """Whether its weights are worth scoring: it still trains, or it has finished early."""
        return self.stop_reason in (None, FINISHED)

    def stop(self, reason: StopReason = FINISHED) -> None:
        """Ends its training, while the rest of its group trains on. Its weights stay as they are now.

        By default it counts as finished, so it keeps its scores and its best checkpoint. With several devices, call
        this on every rank. The first failure is the one that is kept.
        """
        if self.is_healthy:
            self.stop_reason = reason

    def use_nms(self, nms_configs: Sequence[NMS]) -> None:
        """Chooses the NMS configs that later evaluations score. With none, evaluations leave this member out."""
        self.nms_configs = list(nms_configs)

    def start_averaging(self, weights: Sequence[Tensor]) -> None:
        """Starts a moving average from these weights, if the recipe asks for one."""
        self.ema = EMA(weights, self.recipe.ema) if self.recipe.ema else None

    def load_head(self, weights: dict[str, Tensor]) -> None:
        """Loads a saved detector's head. That is what gets scored from now on, so the moving average is dropped."""
        self.head.load_state_dict(weights)
        self.ema = None

    def get_extra_state(self) -> Any:
        return tuple(self.stop_reason) if self.stop_reason else None

    def set_extra_state(self, state: Any) -> None:
        self.stop_reason = StopReason(*state) if state else None

    # Training

    def compute_loss(self, predictions: Predictions, targets: Targets) -> tuple[LossTerms, Match]:
        """Matches the objects to default boxes, and returns the loss terms of that match, both in float32."""
        with full_precision(predictions.logits):
            with torch.no_grad():
                match = self.recipe.matcher(predictions.anchors, targets, predictions.detached())
            terms = self.recipe.loss(predictions, match)
            return terms.with_extra(self.recipe.head.extra_losses(predictions, match)), match

    def training_loss(self, feature_maps: FeatureMaps, targets: Targets) -> tuple[Tensor, StepTotals]:
        """Returns a batch's loss, and what the step adds to the epoch's totals."""
        terms, match = self.compute_loss(self.head(feature_maps), targets)
        by_name = terms.by_name()
        losses = torch.stack([term.sum() for term in by_name.values()]) / terms.weight.sum().clamp(min=1)
        totals = {f"{name}_loss": loss for name, loss in zip(by_name, losses.detach(), strict=True)}
        totals["positives"] = match.positive.sum().float()
        totals["objects"] = (targets.labels != PADDING).sum().float()
        totals["steps"] = losses.new_ones(())
        return losses.sum(), totals

    def start_epoch(self, device: torch.device) -> None:
        self.totals.reset(device)
        self.training_metrics = {}

    def check_gradients(self) -> None:
        """Raises if the backward pass has not reached one of the head's extra outputs, which would never learn."""
        for name, predictors in self.head.extra.items():
            trainable = [weight for weight in predictors.parameters() if weight.requires_grad]
            if trainable and all(weight.grad is None for weight in trainable):
                raise UserError(f"No loss depends on the head's output {name!r}: use it in the method extra_losses.")

    def stop_if_diverged(self) -> None:
        """Stops if a loss of this epoch was not finite. Finding that out waits for the device."""
        if not self.totals.are_finite():
            self.stop(DIVERGED)

    def finish_epoch(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        self.training_metrics = self.totals.means(sum_over_ranks)

    # Evaluation

    def evaluate(self, feature_maps: FeatureMaps, targets: Targets, padded: bool = False) -> BatchResult:
        """Returns a batch's losses and detections. `padded` gives the detections a fixed shape."""
        predictions = self.head(feature_maps)
        terms, _ = self.compute_loss(predictions, targets)
        detections = [
            nms.padded(predictions.boxes, predictions.scores) if padded else nms.detect(predictions)
            for nms in self.nms_configs
        ]
        image_losses = reduce(operator.add, terms.by_name().values())
        return BatchResult(torch.stack([image_losses, terms.weight], dim=1), detections)

    def start_evaluation(self) -> None:
        self._batches: list[BatchResult] = []
        self.scored = []

    def add_to_evaluation(self, batch: BatchResult) -> None:
        self._batches.append(batch)

    def finish_evaluation(self, targets: Targets, tiles: Tiles | None = None) -> None:
        """Scores the batches that were added. `targets` has all their objects, in pixels.

        If the batches held `tiles`, the loss is that of the tiles, and all else is of the whole images.
        """
        batches = self._batches
        self._batches = []
        image_counts = [len(batch.losses) for batch in batches]
        mean_loss = MeanLoss()
        mean_loss.update(targets.ids, *torch.cat([batch.losses for batch in batches]).unbind(1))
        loss = float(mean_loss.compute())
        self.figures = []
        for index, nms in enumerate(self.nms_configs):
            detections = [batch.detections[index] for batch in batches]
            scorer = scorer_for(self.classes, self.scoring, tiles, nms)
            scorer.update(joined(detections, image_counts).without_padding().scaled(targets.sizes), targets)
            self.figures.append({name: float(value) for name, value in scorer.compute().items()} | {"loss": loss})
            self.scored.append(scorer.scored)
        if not math.isfinite(loss):
            self.stop(DIVERGED)
