"""The choices of the `loss` group."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from ssd_lightning.boxes import generalized_iou, iou
from ssd_lightning.errors import UserError
from ssd_lightning.model import Predictions
from ssd_lightning.settings import Fraction, NonNegative, Positive, component
from ssd_lightning.training.match import Match

BoxLoss = Literal["l1", "smooth_l1", "giou"]


class LossTerms(NamedTuple):
    """The terms of a loss for each image of a batch. Every tensor is [B].

    The loss of a set of images is the sum of all their terms, divided by max(1, the sum of their weights).

    Attributes:
        classes: The classification loss, which is logged as `train/class_loss`.
        boxes: The box regression loss, which is logged as `train/box_loss`.
        weight: Each image's share of the normaliser, which is usually its number of positives.
        extra: Further terms by name, each logged as `train/NAME_loss`. Every batch must give the same names.
    """

    classes: Tensor
    boxes: Tensor
    weight: Tensor
    extra: Mapping[str, Tensor] = MappingProxyType({})

    def by_name(self) -> dict[str, Tensor]:
        """Returns every term of the loss: "class", "box", and then the extra ones."""
        terms = {"class": self.classes, "box": self.boxes}
        for name, term in self.extra.items():
            if name in terms:
                raise UserError(f"An extra loss term is named {name!r}, as a built-in one is: give it another name.")
            if term.shape != self.weight.shape:
                raise UserError(
                    f"The loss term {name!r} has the shape {list(term.shape)}: "
                    f"sum it to one value for each image, {list(self.weight.shape)}."
                )
            terms[name] = term
        return terms


@component
class Loss(ABC):
    """Judges predictions against a match.

    Attributes:
        box: The loss on the positives' boxes. The L1 losses are on the coder's error, GIoU on the decoded box.
        box_weight: Its factor.
        bias: Where the classes' logits start.
        background: Whether the head has a background column and a softmax, and not a sigmoid for each class.
    """

    box: BoxLoss = "smooth_l1"
    box_weight: NonNegative = 1.0
    bias: float = 0.0
    background: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, predictions: Predictions, match: Match) -> LossTerms: ...

    def box_loss(self, predictions: Predictions, match: Match, weight: Tensor) -> Tensor:
        """[B], summed over the default boxes, each by its `weight`."""
        return self.box_weight * _summed(self._box_term, predictions, match, weight)

    def _box_term(self, predictions: Predictions, match: Match) -> Tensor:
        if self.box == "giou":
            return 1 - generalized_iou(predictions.boxes, match.boxes)
        error = predictions.coder.error(predictions.offsets, match.boxes, predictions.anchors)
        beta = 1.0 if self.box == "smooth_l1" else 0.0
        return F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=beta).sum(dim=-1)


@component
class MultiBoxLoss(Loss):
    """The paper's: softmax cross-entropy on the positives and on the hardest `negatives` for each, per positive.

    An image with no objects gives negatives as if it had one.
    """

    bias: float = -4.0
    negatives: Positive = 3.0
    background: ClassVar[bool] = True

    def __call__(self, predictions: Predictions, match: Match) -> LossTerms:
        positives = match.positive.sum(dim=1)
        negative = _counted(predictions, match) & ~match.positive
        wanted, boxes = self.negatives * positives.clamp(min=1)[:, None], negative.shape[1]
        most = min(boxes, math.ceil(wanted.max())) if wanted.is_cpu else boxes  # a GPU would be waited for
        # One over the background's probability ranks negatives as their loss does, in a tenth of log_softmax's time.
        logits = predictions.logits.detach()
        hardness = (logits - logits[..., :1]).mul_(math.log2(math.e)).exp2_().sum(dim=2)
        order = hardness.where(negative, 0).topk(most, dim=1).indices
        hard = torch.zeros_like(negative).scatter_(1, order, torch.arange(most, device=order.device) < wanted)
        classes = _summed(_cross_entropy, predictions, match, match.positive | (hard & negative))
        return LossTerms(classes, self.box_loss(predictions, match, match.positive), positives.float())


@component
class BCELoss(Loss):
    """The tutorial's, per image: binary cross-entropy summed and divided by C, plus the positives' mean box loss."""

    box: BoxLoss = "l1"
    bias: float = -3.0

    def __call__(self, predictions: Predictions, match: Match) -> LossTerms:
        each = F.binary_cross_entropy_with_logits(predictions.logits, _one_hot(predictions, match), reduction="none")
        classes = (each.mean(dim=2) * _counted(predictions, match)).sum(dim=1)
        terms = match.positive.sum(dim=1).clamp(min=1) * (1 if self.box == "giou" else 4)
        return LossTerms(classes, self.box_loss(predictions, match, match.positive) / terms, torch.ones_like(classes))


@component
class FocalLoss(Loss):
    """Focal loss (Lin et al., 2017) on every default box, per positive."""

    bias: float = -4.6
    alpha: Fraction = 0.25
    gamma: NonNegative = 2.0

    def __call__(self, predictions: Predictions, match: Match) -> LossTerms:
        each = sigmoid_focal_loss(predictions.logits, _one_hot(predictions, match), self.alpha, self.gamma)
        classes = (each.sum(dim=2) * _counted(predictions, match)).sum(dim=1)
        return LossTerms(classes, self.box_loss(predictions, match, match.positive), match.positive.sum(dim=1).float())


@component
class QualityFocalLoss(Loss):
    """Quality focal loss (Li et al., 2020): a positive's score should be its box's IoU.

    Where the matcher gives a quality, that takes the IoU's place and also weighs the positive.
    """

    box: BoxLoss = "giou"
    box_weight: NonNegative = 2.0
    bias: float = -4.6
    beta: Positive = 2.0

    def __call__(self, predictions: Predictions, match: Match) -> LossTerms:
        if match.quality is None:
            quality, weight = iou(predictions.boxes.detach(), match.boxes), match.positive.float()
        else:
            quality = weight = match.quality
        wanted = _one_hot(predictions, match) * quality[..., None]
        each = F.binary_cross_entropy_with_logits(predictions.logits, wanted, reduction="none")
        each = each * (predictions.logits.sigmoid() - wanted).abs().clamp(min=1e-12) ** self.beta
        classes = (each.sum(dim=2) * _counted(predictions, match)).sum(dim=1)
        return LossTerms(classes, self.box_loss(predictions, match, weight), weight.sum(dim=1))


def _summed(term: Callable[[Predictions, Match], Tensor], found: Predictions, match: Match, weight: Tensor) -> Tensor:
    """[B], a term's sum over the default boxes, each by its `weight`.

    Few boxes have any weight. A CPU computes only those. To find them a GPU would be waited for, so it computes all.
    """
    if not weight.is_cpu:
        return (term(found, match) * weight).sum(dim=1)
    image, box = weight.nonzero(as_tuple=True)
    each = term(found.at(image, box), match.at(image, box)) * weight[image, box]
    return each.new_zeros(len(weight)).index_add(0, image, each)


def _cross_entropy(predictions: Predictions, match: Match) -> Tensor:
    return -predictions.logits.log_softmax(dim=-1).gather(-1, match.labels[..., None] + 1)[..., 0]


def _counted(predictions: Predictions, match: Match) -> Tensor:
    """Whether a default box takes part in the class loss."""
    usable = predictions.anchors.usable
    return usable if match.ignored is None else usable & (match.positive | ~match.ignored)


def _one_hot(predictions: Predictions, match: Match) -> Tensor:
    index, value = match.labels.clamp(min=0)[..., None], match.positive[..., None].float()
    return torch.zeros_like(predictions.logits).scatter_(2, index, value)
