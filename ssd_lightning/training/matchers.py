"""The choices of the `matcher` group. None loops over images or waits for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssd_lightning.boxes import centres, iou
from ssd_lightning.errors import UserError
from ssd_lightning.model import DefaultBoxes, Predictions
from ssd_lightning.settings import Count, Fraction, NonNegative, component
from ssd_lightning.structures import PADDING, Targets
from ssd_lightning.training.match import Match, Piece, StrongestClaims, computed_once, row_slices, strongest_claims
from ssd_lightning.training.neighbourhoods import neighbourhoods

_QUALITY_SCALE = 2**40  # match qualities that differ by less than one over this are tied
_MAX_COLUMNS = 2**20  # more than there can be default boxes
_BLOCK_SIZE = 64
_UNAVAILABLE = -_QUALITY_SCALE / 2  # the quality of a box that cannot be matched lies below this, and any other above
_CROWD = 64  # objects in an image
_CHOICES_IN_A_CROWD = 8  # the best default boxes that are ranked for each object in advance


@component
class SSDMatcher:
    """The paper's matcher: every object gets its best default box, one to one, and every box above `threshold`.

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
        overlap, index, forced = computed_once(_overlaps_and_forced, anchors, targets, self.second_choice)
        index = index.where(overlap > self.threshold, -1)
        only_forced = (forced >= 0) & (forced != index)
        ignored = None if self.ignore_above is None else overlap > self.ignore_above
        return Match(targets, forced.where(only_forced, index), ignored, forced=only_forced)


@component
class ATSSMatcher:
    """Adaptive training sample selection (Zhang et al., 2020).

    An object's candidates are the boxes of the `cells` nearest cells in each grid. Those with their centre
    in the object are positive, if their IoU reaches the candidates' mean plus one standard deviation.
    """

    cells: Count = 9

    def __call__(self, anchors: DefaultBoxes, targets: Targets, predictions: Predictions | None = None) -> Match:
        index, forced = computed_once(_adaptive_samples, anchors, targets, self.cells)
        return Match(targets, index.clone(), forced=forced.clone())


@component
class TaskAlignedMatcher:
    """Task-aligned assignment (Feng et al., 2021).

    Of the boxes with their centre in an object, the `top` by score ** alpha * IoU ** beta of their current
    prediction are positive. That product, scaled so that an object's best equals its best IoU, is their quality.
    """

    top: Count = 10
    alpha: NonNegative = 1.0
    beta: NonNegative = 6.0

    def __call__(self, anchors: DefaultBoxes, targets: Targets, predictions: Predictions) -> Match:
        def claim(rows: slice) -> Tensor:
            boxes, image = targets.boxes[rows], targets.image[rows]
            overlap = iou(boxes[:, None], predictions.boxes[image])
            alignment = self._alignment(predictions.scores[image, :, targets.labels[rows]], overlap)
            inside = _with_fallback(_inside(boxes, anchors), boxes, anchors)
            return overlap.where(_topk_mask(alignment.where(inside, -1), self.top) & inside, -1)

        overlap, index = strongest_claims(claim, anchors, targets)
        match = Match(targets, index)
        overlap = overlap.clamp(min=0)
        score = predictions.scores.gather(2, match.labels.clamp(min=0)[..., None])[..., 0]
        alignment = self._alignment(score, overlap)

        def max_per_object(values: Tensor) -> Tensor:
            best = values.new_zeros(len(targets.labels) + 1)
            return best.scatter_reduce_(0, index.flatten() + 1, values.flatten(), "amax")[index + 1]

        match.quality = alignment / max_per_object(alignment).clamp(min=1e-30) * max_per_object(overlap)
        return match

    def _alignment(self, score: Tensor, overlap: Tensor) -> Tensor:
        return score**self.alpha * overlap**self.beta


def _overlaps_and_forced(anchors: DefaultBoxes, targets: Targets, second_choice: bool) -> tuple[Tensor, ...]:
    """Computes the part of the paper's matching that needs no threshold.

    Returns:
        For each default box, [B, A] each: its best IoU, the object that has it, and the object that it is forced on.
    """
    objects = len(targets.labels)
    # A CPU skips the pairs of a crowded batch that do not overlap. To find them a GPU would be waited for.
    nearby_only = targets.boxes.is_cpu and targets.most > _CROWD and objects > 0
    choices = min(_CHOICES_IN_A_CROWD if nearby_only else targets.most, len(anchors)) if second_choice else 1
    topk_anchor_idxs = targets.labels.new_full((objects + 1, choices), -1, dtype=torch.int32)  # the last row is a dummy
    best_quality = anchors.boxes.new_zeros(objects)
    claims = StrongestClaims(anchors, targets)
    all_idxs = torch.arange(len(anchors), device=best_quality.device, dtype=torch.int32)

    def compare(piece: Piece, compared: DefaultBoxes, least_quality: float) -> None:
        boxes = targets.boxes[piece.rows]
        overlap = iou(boxes[:, None], compared.boxes)
        claims.add(piece, compared.masked(overlap, -1))
        quality, best = _best_default_boxes(boxes, overlap, compared, choices)
        best_idxs = all_idxs[piece.anchor_idxs][best.clamp(max=len(compared) - 1)]
        topk_anchor_idxs[piece.rows] = best_idxs.where(quality > least_quality, -1)
        best_quality[piece.rows] = quality[:, 0]

    if nearby_only:
        # A box that is not overlapped has a quality of at most 0, so any choice above that is certain.
        for rows, near in neighbourhoods(anchors, targets.boxes):
            if len(near):
                compare(Piece(rows, near), anchors.at(near), 0)
        uncertain = (best_quality <= 0).nonzero()[:, 0]
        pieces = [Piece(uncertain[rows]) for rows in row_slices(anchors, len(uncertain))]
    else:
        pieces = [Piece(rows) for rows in row_slices(anchors, objects)]
    for piece in pieces:
        compare(piece, anchors, _UNAVAILABLE)

    overlap, index = claims.result()
    forced = (
        _one_to_one(best_quality, topk_anchor_idxs, targets, anchors, nearby_only and second_choice)
        if objects
        else index
    )
    return overlap, index, forced


def _one_to_one(
    best_quality: Tensor, topk_anchor_idxs: Tensor, targets: Targets, anchors: DefaultBoxes, search_further: bool
) -> Tensor:
    """Returns the object that each default box is forced on, [B, A], or -1.

    The objects of an image take turns, best fit first, and each takes its best default box that is still free.

    Args:
        best_quality: [G], how well each object fits its best default box.
        topk_anchor_idxs: [G + 1, choices], each object's best default boxes, with -1 for none.
        search_further: Whether those may be too few, so that an object which finds them taken looks at all the boxes.
    """
    objects, boxes = len(best_quality), len(anchors)
    turns = targets.most
    device = topk_anchor_idxs.device
    # Turn n serves the nth object of every image. Padding rows go to a dummy image, which is dropped.
    order = best_quality.argsort(descending=True, stable=True)
    image, by_image = targets.image.masked_fill(targets.labels == PADDING, len(targets))[order].sort(stable=True)
    turn = (torch.arange(objects, device=device) - torch.searchsorted(image, image)).clamp(max=turns - 1)
    queue = torch.full((turns, len(targets) + 1), objects, device=device)  # the dummy object fills the empty turns
    queue = queue.index_put_((turn, image), order[by_image])[:, :-1]
    # Each turn has a dummy box of its own, which an object takes if it has no free one.
    dummy_boxes = torch.arange(boxes, boxes + turns, device=device, dtype=topk_anchor_idxs.dtype).view(-1, 1, 1)
    candidates = F.pad(topk_anchor_idxs, (0, 1), value=-1)[queue]
    candidates = candidates.where(candidates >= 0, dummy_boxes).long()
    owner = torch.full((len(targets), boxes + turns), -1, device=device)
    for served in range(turns):
        choices = candidates[served, :, : served + 1]  # earlier turns have taken at most `served` boxes
        first_free = owner.gather(1, choices).argmin(dim=1, keepdim=True)
        taken = choices.gather(1, first_free)
        if search_further and (left_out := (taken[:, 0] >= boxes) & (queue[served] < objects)).any():
            best = _best_free_boxes(targets.boxes[queue[served, left_out]], anchors, owner[left_out, :boxes] < 0)
            taken[left_out] = best.where(best >= 0, boxes + served)
        owner.scatter_(1, taken, queue[served, :, None])
    return owner[:, :boxes]


def _best_free_boxes(boxes: Tensor, anchors: DefaultBoxes, free: Tensor) -> Tensor:
    """Returns each object's best default box among those that are `free` for it, [rows, 1], or -1 if there is none."""
    quality, best = _best_default_boxes(boxes, iou(boxes[:, None], anchors.boxes).where(free, -1), anchors, 1)
    return best.where(quality > _UNAVAILABLE, -1)


def _adaptive_samples(anchors: DefaultBoxes, targets: Targets, cells: int) -> tuple[Tensor, Tensor]:
    """Returns ATSS's object for each default box, and whether that match is forced. Both are [B, A]."""
    left_out = anchors.usable.new_zeros(len(targets.labels) + 1)

    def claim(rows: slice) -> Tensor:
        boxes = targets.boxes[rows]
        overlap = iou(boxes[:, None], anchors.boxes)
        near = []
        for grid, k in zip(_distance(boxes, anchors).split(anchors.spec.counts, 1), anchors.spec.ks, strict=True):
            near.append(_topk_mask(-grid[:, k // 2 :: k], cells).repeat_interleave(k, dim=1))
        candidate = torch.cat(near, dim=1) & anchors.usable
        count = candidate.sum(dim=1, keepdim=True)
        mean = (overlap * candidate).sum(dim=1, keepdim=True) / count
        variance = ((overlap - mean) * candidate).square().sum(dim=1, keepdim=True) / (count - 1).clamp(min=1)
        chosen = candidate & (overlap >= mean + variance.sqrt()) & _inside(boxes, anchors)
        left_out[rows] = ~chosen.any(dim=1)
        return overlap.where(_with_fallback(chosen, boxes, anchors, overlap), -1)

    _, index = strongest_claims(claim, anchors, targets)
    return index, left_out[index]


def _best_default_boxes(boxes: Tensor, overlap: Tensor, anchors: DefaultBoxes, count: int) -> tuple[Tensor, Tensor]:
    """Returns the match qualities and indices of each object's best default boxes, by IoU and then by distance.

    Both are [rows, count]. IoUs often tie: all boxes of one area inside a large object do, or around a small one.
    An arbitrary choice among them is one that the head cannot learn, and one that would change with the batch.
    """
    quality = anchors.masked(_distance(boxes, anchors).mul_(-1e-4).add_(overlap), -1)
    # The best boxes lie in the blocks whose own best are best, which are far fewer to sort.
    blocks = F.pad(quality, (0, -len(anchors) % _BLOCK_SIZE), value=-1).unflatten(1, (-1, _BLOCK_SIZE))
    chosen = _largest(blocks.amax(dim=2), count)[1].sort(dim=1).values
    searched_idxs = (chosen[..., None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE, device=quality.device)).flatten(1)
    best, best_among_searched = _largest(blocks.flatten(1).gather(1, searched_idxs), count)
    return best, searched_idxs.gather(1, best_among_searched)


def _largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns each row's largest values times `_QUALITY_SCALE`, and their columns. The earlier column wins a tie."""
    values = (values * _QUALITY_SCALE).trunc_()
    count = min(count, values.shape[1])
    if values.is_cpu:  # several times as fast as a sort there. Apple's GPUs would cut these keys to 32 bits
        columns = (values.long() * _MAX_COLUMNS - torch.arange(values.shape[1])).topk(count).indices
        return values.gather(1, columns), columns
    ranked = values.sort(dim=1, descending=True, stable=True)
    return ranked.values[:, :count], ranked.indices[:, :count]


def _with_fallback(chosen: Tensor, boxes: Tensor, anchors: DefaultBoxes, overlap: Tensor | None = None) -> Tensor:
    """Returns `chosen`, with its best default box added for any object that has none, as happens on coarse grids."""
    overlap = iou(boxes[:, None], anchors.boxes) if overlap is None else overlap
    _, best = _best_default_boxes(boxes, overlap, anchors, 1)
    return chosen.scatter(1, best, chosen.gather(1, best) | ~chosen.any(dim=1, keepdim=True))


def _distance(boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
    """Returns the squared distance between the centres of each object and each default box, [rows, A]."""
    x, y = centres(boxes).T[..., None]
    anchor_x, anchor_y = centres(anchors.boxes).T.contiguous()
    return (x - anchor_x).square_().add_((y - anchor_y).square_())


def _inside(boxes: Tensor, anchors: DefaultBoxes) -> Tensor:
    """Returns whether each usable default box has its centre in each object, [rows, A]."""
    x1, y1, x2, y2 = boxes.T[..., None]
    x, y = centres(anchors.boxes).T.contiguous()
    return (x1 < x) & (x < x2) & (y1 < y) & (y < y2) & anchors.usable


def _topk_mask(values: Tensor, count: int) -> Tensor:
    """Returns a mask of each row's largest values."""
    index = values.topk(min(count, values.shape[1]), dim=1).indices
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, index, True)
