"""The choices of the `loss` group."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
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
    extra: Mapping[str, Tensor] = {}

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

    def with_extra(self, extra: Mapping[str, Tensor]) -> "LossTerms":
        """Returns these terms together with further ones, such as those of a head's extra outputs."""
        if repeated := sorted(self.extra.keys() & extra.keys()):
            raise UserError(f"The loss and the head both give a term named {repeated[0]!r}: rename one of them.")
        return self._replace(extra={**self.extra, **extra})


@component
class Loss(ABC):
    """The base class of losses, which compare predictions with the objects that the matcher assigned.

    Attributes:
        box: The loss on the positives' boxes. The L1 losses are on the coder's error, GIoU on the decoded box.
        box_weight: The factor of the box loss.
        bias: The initial value of the classes' logits.
        background: Whether the head has a background column and a softmax, and not a sigmoid for each class.
    """

    box: BoxLoss = "smooth_l1"
    box_weight: NonNegative = 1.0
    bias: float = 0.0
    background: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, predictions: Predictions, match: Match) -> LossTerms:
        """Returns the terms of the loss for each image."""

    def box_loss(self, predictions: Predictions, match: Match, weight: Tensor) -> Tensor:
        """Returns each image's box loss, [B], as a sum over the default boxes with these weights, [B, A]."""
        return self.box_weight * _weighted_sum(self._box_term, predictions, match, weight)

    def _box_term(self, predictions: Predictions, match: Match) -> Tensor:
        if self.box == "giou":
            return 1 - generalized_iou(predictions.boxes, match.boxes)
        error = predictions.coder.error(predictions.offsets, match.boxes, predictions.anchors)
        beta = 1.0 if self.box == "smooth_l1" else 0.0
        return F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=beta).sum(dim=-1)


@component
class MultiBoxLoss(Loss):
    """The paper's loss: softmax cross-entropy on the positives, and on the hardest `negatives` for each of them.

    It is normalised by the number of positives. An image with no objects gives negatives as if it had one.
    """

    bias: float = -4.0
    negatives: Positive = 3.0
    background: ClassVar[bool] = True

    def __call__(self, predictions: Predictions, match: Match) -> LossTerms:
        positives = match.positive.sum(dim=1)
        negative = _in_class_loss(predictions, match) & ~match.positive
        negatives_wanted = self.negatives * positives.clamp(min=1)[:, None]
        topk = negative.shape[1]
        if negatives_wanted.is_cpu:  # on a GPU, reading the maximum would wait for the device
            topk = min(topk, math.ceil(negatives_wanted.max()))
        # One over the background's probability ranks negatives as their loss does, in a tenth of log_softmax's time.
        logits = predictions.logits.detach()
        hardness = (logits - logits[..., :1]).mul_(math.log2(math.e)).exp2_().sum(dim=2)
        hardest_idxs = hardness.where(negative, 0).topk(topk, dim=1).indices
        is_wanted = torch.arange(topk, device=negative.device) < negatives_wanted
        hard = torch.zeros_like(negative).scatter_(1, hardest_idxs, is_wanted)
        classes = _weighted_sum(_cross_entropy, predictions, match, match.positive | (hard & negative))
        return LossTerms(classes, self.box_loss(predictions, match, match.positive), positives.float())


@component
class BCELoss(Loss):
    """The tutorial's loss for each image: binary cross-entropy divided by C, plus the positives' mean box loss."""

    box: BoxLoss = "l1"
    bias: float = -3.0

    def __call__(self, predictions: Predictions, match: Match) -> LossTerms:
        losses = F.binary_cross_entropy_with_logits(predictions.logits, _one_hot(predictions, match), reduction="none")
        classes = (losses.mean(dim=2) * _in_class_loss(predictions, match)).sum(dim=1)
        coordinates = match.positive.sum(dim=1).clamp(min=1) * (1 if self.box == "giou" else 4)
        boxes = self.box_loss(predictions, match, match.positive) / coordinates
        return LossTerms(classes, boxes, torch.ones_like(classes))


@component
class FocalLoss(Loss):
    """Focal loss (Lin et al., 2017) on every default box, normalised by the number of positives."""

    bias: float = -4.6
    alpha: Fraction = 0.25
    gamma: NonNegative = 2.0

    def __call__(self, predictions: Predictions, match: Match) -> LossTerms:
        losses = sigmoid_focal_loss(predictions.logits, _one_hot(predictions, match), self.alpha, self.gamma)
        classes = (losses.sum(dim=2) * _in_class_loss(predictions, match)).sum(dim=1)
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
            quality = iou(predictions.boxes.detach(), match.boxes)
            weight = match.positive.float()
        else:
            quality = weight = match.quality
        target_scores = _one_hot(predictions, match) * quality[..., None]
        losses = F.binary_cross_entropy_with_logits(predictions.logits, target_scores, reduction="none")
        losses = losses * (predictions.logits.sigmoid() - target_scores).abs().clamp(min=1e-12) ** self.beta
        classes = (losses.sum(dim=2) * _in_class_loss(predictions, match)).sum(dim=1)
        return LossTerms(classes, self.box_loss(predictions, match, weight), weight.sum(dim=1))


def _weighted_sum(
    term: Callable[[Predictions, Match], Tensor], predictions: Predictions, match: Match, weight: Tensor
) -> Tensor:
    """Returns a term's weighted sum over the default boxes of each image, [B].

    Few boxes have any weight. A CPU computes only those. To find them a GPU would be waited for, so it computes all.
    """
    if not weight.is_cpu:
        return (term(predictions, match) * weight).sum(dim=1)
    image_idxs, anchor_idxs = weight.nonzero(as_tuple=True)
    losses = (
        term(predictions.at(image_idxs, anchor_idxs), match.at(image_idxs, anchor_idxs))
        * weight[image_idxs, anchor_idxs]
    )
    return losses.new_zeros(len(weight)).index_add(0, image_idxs, losses)


def _cross_entropy(predictions: Predictions, match: Match) -> Tensor:
    return -predictions.logits.log_softmax(dim=-1).gather(-1, match.labels[..., None] + 1)[..., 0]


def _in_class_loss(predictions: Predictions, match: Match) -> Tensor:
    """Returns whether each default box takes part in the class loss."""
    usable = predictions.anchors.usable
    return usable if match.ignored is None else usable & (match.positive | ~match.ignored)


def _one_hot(predictions: Predictions, match: Match) -> Tensor:
    index = match.labels.clamp(min=0)[..., None]
    value = match.positive[..., None].float()
    return torch.zeros_like(predictions.logits).scatter_(2, index, value)
