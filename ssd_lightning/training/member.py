"""One of the detectors that train together on a backbone."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ssd_lightning.evaluation import Scorer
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


@component
class Recipe:
    """All that may differ between the members of a group.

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


class Stop(NamedTuple):
    """Why a member trains no more."""

    status: Literal["diverged", "failed", "stopped"]
    error: str


DIVERGED = Stop("diverged", "The loss stopped being finite: lower optimizer.lr, or set trainer.gradient_clip_val.")


class Evaluated(NamedTuple):
    """What a member makes of one batch in an evaluation."""

    losses: Tensor  # [B, 2], each image's summed loss and its weight
    detections: list[Detections]  # for each NMS setting, in fractions of the image

    def copied(self) -> "Evaluated":
        return Evaluated(self.losses.clone(), [each.with_columns(torch.clone) for each in self.detections])


class Member(nn.Module):
    """A head with its matcher, loss and metrics. It sees only the backbone's maps.

    Attributes:
        settings: The NMS settings that an evaluation scores, all from one forward pass.
        figures: The last evaluation's figures, for each of those.
        scored: The detections and objects behind each of those.
        totals: Sums over this epoch's steps of the class loss, box loss, positives, objects and 1.
    """

    def __init__(self, recipe: Recipe, maps: Sequence[MapShape], classes: Sequence[str], scoring: str) -> None:
        super().__init__()
        self.recipe, self.classes, self.scoring = recipe, classes, scoring
        loss = recipe.loss
        self.head = MultiScaleHead(
            maps, len(classes), recipe.anchors, recipe.head, recipe.coder, loss.background, loss.bias
        )
        self.ema: EMA | None = None
        self.stop: Stop | None = None
        self.settings: Sequence[NMS] = [NMS()]
        self.figures: list[dict[str, float]] = []
        self.scored: list[tuple[Detections, Targets]] = []
        self.totals = torch.zeros(5)

    def training_loss(self, maps: FeatureMaps, targets: Targets) -> tuple[Tensor, Tensor]:
        """Returns the loss, and what the step adds to `totals`."""
        terms, match = self._compute_loss(self.head(maps), targets)
        parts = torch.stack([terms.classes.sum(), terms.boxes.sum()]) / terms.weight.sum().clamp(min=1)
        counts = match.positive.sum(), (targets.labels != PADDING).sum(), parts.new_ones(())
        return parts.sum(), torch.stack([*parts.detach(), *counts])

    def evaluate(self, maps: FeatureMaps, learnable: Targets, padded: bool = False) -> Evaluated:
        """Returns a batch's losses and detections. `padded` gives the detections a fixed shape."""
        predictions = self.head(maps)
        terms, _ = self._compute_loss(predictions, learnable)
        detections = [
            nms.padded(predictions.boxes, predictions.scores) if padded else nms.detect(predictions)
            for nms in self.settings
        ]
        return Evaluated(torch.stack([terms.classes + terms.boxes, terms.weight], dim=1), detections)

    def start_evaluation(self) -> None:
        self._batches: list[Evaluated] = []
        self.scored = []

    def add_to_evaluation(self, batch: Evaluated) -> None:
        self._batches.append(batch)

    def finish_evaluation(self, targets: Targets) -> None:
        """Scores the batches that were added. `targets` has all their objects, in pixels."""
        batches, self._batches = self._batches, []
        mean_loss, image_counts = MeanLoss(), [len(batch.losses) for batch in batches]
        mean_loss.update(targets.ids, *torch.cat([batch.losses for batch in batches]).unbind(1))
        loss = float(mean_loss.compute())
        self.figures = []
        for parts in zip(*(batch.detections for batch in batches), strict=True):
            scorer = Scorer(self.classes, self.scoring)
            scorer.update(joined(parts, image_counts).without_padding().scaled(targets.sizes), targets)
            self.figures.append({name: float(value) for name, value in scorer.compute().items()} | {"loss": loss})
            self.scored.append(scorer.scored)
        if not math.isfinite(loss):
            self.stop = DIVERGED

    def get_extra_state(self) -> Any:
        return self.stop and tuple(self.stop)

    def set_extra_state(self, state: Any) -> None:
        self.stop = state and Stop(*state)

    def _compute_loss(self, predictions: Predictions, targets: Targets) -> tuple[LossTerms, Match]:
        with full_precision(predictions.logits):
            with torch.no_grad():
                match = self.recipe.matcher(predictions.anchors, targets, predictions.detached())
            terms = self.recipe.loss(predictions, match)
            return terms.with_extra(self.recipe.head.extra_losses(predictions, match)), match
