"""The choices of the `matcher` group. None loops over images or waits for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssd_lightning.boxes import centres, iou
from ssd_lightning.errors import UserError
from ssd_lightning.model import DefaultBoxes, Predictions
from ssd_lightning.settings import Count, Fraction, NonNegative, component
from ssd_lightning.structures import Targets
from ssd_lightning.training.match import Match, strongest_claims

_FINENESS, _PLACES = 2**40, 2**20  # an IoU and a default box's number, packed into one integer
_NEVER = -_FINENESS * _PLACES // 2  # an object likes a box that it may not have less than this
_BLOCK = 64


@component
class SSDMatcher:
    """The paper's: every object gets its best default box, one to one, and every box above `threshold`.

    Attributes:
        ignore_above: Boxes whose best IoU lies between this and `threshold` are neither positive nor negative.
        second_choice: Where two objects have the same best box, the one that fits it better keeps it. With this
            the other gets its best free box, and without it none.
    """

    threshold: Fraction = 0.5
    ignore_above: Fraction | None = None
    second_choice: bool = True

    def __post_init__(self) -> None:
        if self.ignore_above is not None and self.ignore_above > self.threshold:
            raise UserError(
                f"should be at most the threshold, {self.threshold}, not {self.ignore_above}.", "ignore_above"
            )

    def __call__(self, anchors: DefaultBoxes, targets: Targets, predictions: Predictions | None = None) -> Match:
        objects, choices = len(targets.labels), min(targets.most, len(anchors)) if self.second_choice else 1
        # A spare last object and a spare last box, which it and those who get none wish for.
        wishes = targets.labels.new_full((objects + 1, choices + 1), len(anchors), dtype=torch.int32)
        liking = targets.labels.new_empty(objects)

        def claim(rows: slice) -> Tensor:
            overlap = iou(targets.boxes[rows, None], anchors.boxes)
            ranks, best = _wishes(targets.boxes[rows], overlap, anchors, choices)
            wishes[rows, :choices], liking[rows] = best.where(ranks > _NEVER, len(anchors)), ranks[:, 0]
            return overlap

        overlap, index = strongest_claims(claim, anchors, targets)
        match = Match(targets, index.where(overlap > self.threshold, -1))
        match.ignored = None if self.ignore_above is None else overlap > self.ignore_above
        if objects:
            forced = _one_to_one(liking, wishes, targets, len(anchors))
            match.forced = (forced >= 0) & (forced != match.index)
            match.index = forced.where(match.forced, match.index)
        return match


@component
class ATSSMatcher:
    """Adaptive training sample selection (Zhang et al., 2020).

    An object's candidates are the boxes of the `cells` nearest cells in each grid. Those with their centre
    in the object are positive, if their IoU reaches the candidates' mean plus one standard deviation.
    """

    cells: Count = 9

    def __call__(self, anchors: DefaultBoxes, targets: Targets, predictions: Predictions | None = None) -> Match:
        left_out = anchors.usable.new_zeros(len(targets.labels) + 1)

        def claim(rows: slice) -> Tensor:
            boxes = targets.boxes[rows]
            overlap, near = iou(boxes[:, None], anchors.boxes), []
            for grid, k in zip(_distance(boxes, anchors).split(anchors.spec.counts, 1), anchors.spec.ks, strict=True):
                near.append(_top(-grid[:, k // 2 :: k], self.cells).repeat_interleave(k, dim=1))
            candidate = torch.cat(near, dim=1) & anchors.usable
            count = candidate.sum(dim=1, keepdim=True)
            mean = (overlap * candidate).sum(dim=1, keepdim=True) / count
            variance = ((overlap - mean) * candidate).square().sum(dim=1, keepdim=True) / (count - 1).clamp(min=1)
            chosen = candidate & (overlap >= mean + variance.sqrt()) & _inside(boxes, anchors)
            left_out[rows] = ~chosen.any(dim=1)
            return overlap.where(_or_best(chosen, boxes, anchors, overlap), -1)

        _, index = strongest_claims(claim, anchors, targets)
        return Match(targets, index, forced=left_out[index])


@component
class TaskAlignedMatcher:
    """Task-aligned assignment (Feng et al., 2021).

    Of the boxes with their centre in an object, the `top` by score ** alpha * IoU ** beta of their current
    prediction are positive. That figure, scaled so that an object's best equals its best IoU, is their quality.
    """

    top: Count = 10
    alpha: NonNegative = 1.0
    beta: NonNegative = 6.0

    def __call__(self, anchors: DefaultBoxes, targets: Targets, predictions: Predictions) -> Match:
        def claim(rows: slice) -> Tensor:
            boxes, image = targets.boxes[rows], targets.image[rows]
            overlap = iou(boxes[:, None], predictions.boxes[image])
            alignment = self._alignment(predictions.scores[image, :, targets.labels[rows]], overlap)
            inside = _or_best(_inside(boxes, anchors), boxes, anchors)
            return overlap.where(_top(alignment.where(inside, -1), self.top) & inside, -1)

        overlap, index = strongest_claims(claim, anchors, targets)
        match, overlap = Match(targets, index), overlap.clamp(min=0)
        score = predictions.scores.gather(2, match.labels.clamp(min=0)[..., None])[..., 0]
        alignment = self._alignment(score, overlap)

        def objects_best(values: Tensor) -> Tensor:
            best = values.new_zeros(len(targets.labels) + 1)
            return best.scatter_reduce_(0, index.flatten() + 1, values.flatten(), "amax")[index + 1]

        match.quality = alignment / objects_best(alignment).clamp(min=1e-30) * objects_best(overlap)
        return match

    def _alignment(self, score: Tensor, overlap: Tensor) -> Tensor:
        return score**self.alpha * overlap**self.beta


def _one_to_one(liking: Tensor, wishes: Tensor, targets: Targets, boxes: int) -> Tensor:
    """[B, A], the object that each box is forced on. In order of their best IoU, objects take their best free box.

    `wishes` are each object's best boxes, and `liking` rates its first. Turn n serves the nth object of every image.
    """
    objects, device = len(liking), wishes.device
    order = liking.argsort(descending=True, stable=True)
    order = order[targets.image[order].argsort(stable=True)]
    turn = torch.arange(objects, device=device) - torch.searchsorted(targets.image, targets.image)
    # The spare object fills the turns of emptier images.
    queue = torch.full((targets.most, len(targets)), objects, device=device).index_put_((turn, targets.image), order)
    forced = torch.full((len(targets), boxes + 1), -1, device=device)
    for served, rows in enumerate(queue):
        wished = wishes[rows, : served + 1].long()
        free, first = (forced.gather(1, wished) < 0).max(dim=1, keepdim=True)
        forced.scatter_(1, wished.gather(1, first).where(free, boxes), rows[:, None])
    return forced[:, :boxes]


def _wishes(boxes: Tensor, overlap: Tensor, anchors: DefaultBoxes, count: int) -> tuple[Tensor, Tensor]:
    """Each object's best default boxes and how much it likes them, both [rows, count]: by IoU, then by nearness.

    Ties are common: all the boxes of one area inside a large object, or around a small one. An arbitrary
    choice among them is one that the head cannot learn, and one that would change with the batch.
    """
    fit = anchors.masked(_distance(boxes, anchors).mul_(-1e-4).add_(overlap), -1)
    # The best boxes lie in the blocks whose own best are best, which are far fewer to sort.
    blocks = F.pad(fit, (0, -len(anchors) % _BLOCK), value=-1).unflatten(1, (-1, _BLOCK))
    _, chosen = _best(blocks.amax(dim=2), torch.arange(blocks.shape[1], device=fit.device), count)
    places = chosen[..., None] * _BLOCK + torch.arange(_BLOCK, device=fit.device)
    return _best(blocks.flatten(1).gather(1, places.flatten(1)), places.flatten(1), count)


def _best(values: Tensor, places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's largest values, as whole numbers in which the earlier place breaks a tie, and their places."""
    ranks = ((values * _FINENESS).long() * _PLACES - places).topk(min(count, values.shape[1])).values
    return ranks, -ranks % _PLACES


def _or_best(chosen: Tensor, boxes: Tensor, anchors: DefaultBoxes, overlap: Tensor | None = None) -> Tensor:
    """On a coarse grid a small object may hold no centre. It gets its best default box, so that it is learnt."""
    _, best = _wishes(boxes, iou(boxes[:, None], anchors.boxes) if overlap is None else overlap, anchors, 1)
    return chosen.scatter(1, best, chosen.gather(1, best) | ~chosen.any(dim=1, keepdim=True))


def _distance(boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
    (x, y), (anchor_x, anchor_y) = centres(boxes).T[..., None], centres(anchors.boxes).T.contiguous()
    return (x - anchor_x).square_().add_((y - anchor_y).square_())


def _inside(boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
    (x1, y1, x2, y2), (x, y) = boxes.T[..., None], centres(anchors.boxes).T.contiguous()
    return (x1 < x) & (x < x2) & (y1 < y) & (y < y2) & anchors.usable


def _top(values: Tensor, count: int) -> Tensor:
    """A mask of each row's largest values."""
    index = values.topk(min(count, values.shape[1]), dim=1).indices
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, index, True)
