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
from ssd_lightning.settings import BelowOne, component
from ssd_lightning.structures import Detections, Maps, Targets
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

    def training_loss(self, maps: Maps, targets: Targets) -> Tensor:
        terms, match = self._judge(self.head(maps), targets)
        parts = torch.stack([terms.classes.sum(), terms.boxes.sum()]) / terms.weight.sum().clamp(min=1)
        counts = match.positive.sum(), parts.new_full((), len(targets.labels)), parts.new_ones(())
        self.totals += torch.stack([*parts.detach(), *counts])
        return parts.sum()

    def start_evaluation(self) -> None:
        self._loss, self._scorers = MeanLoss(), [Scorer(self.classes, self.scoring) for _ in self.settings]
        self.scored = []

    def evaluate(self, maps: Maps, targets: Targets, learnable: Targets) -> None:
        """Add a batch. `targets` has all objects in pixels, and `learnable` is what the loss sees of them."""
        predictions = self.head(maps)
        terms, _ = self._judge(predictions, learnable)
        self._loss.update(targets.ids, terms.classes + terms.boxes, terms.weight)
        found = [nms.detect(predictions).scaled(targets.sizes) for nms in self.settings]
        for scorer, detections in zip(self._scorers, found, strict=True):
            scorer.update(detections, targets)

    def finish_evaluation(self) -> None:
        loss = float(self._loss.compute())
        self.figures = [
            {name: float(value) for name, value in scorer.compute().items()} | {"loss": loss}
            for scorer in self._scorers
        ]
        self.scored = [scorer.scored for scorer in self._scorers]
        del self._loss, self._scorers
        if not math.isfinite(loss):
            self.stop = DIVERGED

    def get_extra_state(self) -> Any:
        return self.stop and tuple(self.stop)

    def set_extra_state(self, state: Any) -> None:
        self.stop = state and Stop(*state)

    def _judge(self, predictions: Predictions, targets: Targets) -> tuple[LossTerms, Match]:
        with torch.autocast(predictions.logits.device.type, enabled=False):
            with torch.no_grad():
                match = self.recipe.matcher(predictions.anchors, targets, predictions.detached())
            return self.recipe.loss(predictions, match), match
