"""The result of matching, and the steps that all matchers share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from ssd_lightning.model import DefaultBoxes, Predictions
from ssd_lightning.model.cached import cached_property
from ssd_lightning.structures import PADDING, Targets

T = TypeVar("T")

# Pairs of an object and a default box. These bound the memory that crowded images take.
_PAIRS_AT_ONCE = 2**20
_PAIRS_AT_ONCE_ON_A_GPU = 2**23


@dataclass
class Match:
    """The object that each default box of each image is assigned to. Every tensor is [B, A]."""

    targets: Targets
    index: Tensor  # its object's row in `targets`, or -1 for none
    ignored: Tensor | None = None  # where a box with no object is no negative either
    quality: Tensor | None = None  # the score that a positive should get, if the matcher says so
    forced: Tensor | None = None  # where a positive is one only so that its object has a box

    @cached_property
    def positive(self) -> Tensor:
        """Whether each default box has an object."""
        return self.index >= 0

    @cached_property
    def labels(self) -> Tensor:
        """The label of each default box's object, or -1 where there is none."""
        return torch.cat([self.targets.labels, self.targets.labels.new_full((1,), -1)])[self.index]

    @cached_property
    def boxes(self) -> Tensor:
        """The box of each default box's object, [B, A, 4]. With no object it is the whole image, to stay finite."""
        whole = self.targets.boxes.new_ones(1, 4)
        whole[:, :2] = 0
        return torch.cat([self.targets.boxes, whole])[self.index]

    def at(self, image_idxs: Tensor, anchor_idxs: Tensor) -> "Match":
        """Returns the match for N pairs of an image and a default box, as `Predictions.at` selects them."""
        return Match(self.targets, self.index[image_idxs, anchor_idxs])


@runtime_checkable
class Matcher(Protocol):
    """A choice of the `matcher` group, which assigns objects to default boxes."""

    def __call__(self, anchors: DefaultBoxes, targets: Targets, predictions: Predictions) -> Match:
        """Returns the match for a batch. It is called without gradients, and with boxes in fractions of the image."""


def strongest_claims(
    claim: Callable[[slice], Tensor], anchors: DefaultBoxes, targets: Targets
) -> tuple[Tensor, Tensor]:
    """Assigns each default box to the object of its image with the highest match quality, or the first in a tie.

    A claim is an object's match quality with a default box, such as their IoU. Padding rows get no box.

    Args:
        claim: Returns the match quality for some rows of `targets`, [rows, A], with -1 where a pair cannot match.

    Returns:
        The highest match quality and the row of its object, each [B, A], with -1 where no object can match.
    """
    claims = StrongestClaims(anchors, targets)
    for rows in row_slices(anchors, len(targets.labels)):
        claims.add(Piece(rows), anchors.masked(claim(rows), -1))
    return claims.result()


def row_slices(anchors: DefaultBoxes, objects: int) -> list[slice]:
    """Divides the objects into runs that are short enough to be compared with all the default boxes at once."""
    step = max(1, (_PAIRS_AT_ONCE if anchors.usable.is_cpu else _PAIRS_AT_ONCE_ON_A_GPU) // len(anchors))
    return [slice(start, min(start + step, objects)) for start in range(0, objects, step)]


class Piece(NamedTuple):
    """Some of a batch's objects, and the default boxes that they are compared with."""

    rows: slice | Tensor
    anchor_idxs: slice | Tensor = slice(None)


class StrongestClaims:
    """Keeps the result of `strongest_claims` while the claims are added piece by piece, in any order."""

    def __init__(self, anchors: DefaultBoxes, targets: Targets) -> None:
        # The claims of padding rows go to a dummy image, which is dropped at the end.
        self._image_of_row = targets.image.masked_fill(targets.labels == PADDING, len(targets))
        self._strongest = anchors.boxes.new_full((len(targets) + 1, len(anchors)), -1)
        self._winner = torch.full_like(self._strongest, -1)
        self._rows = torch.arange(len(targets.labels), device=self._winner.device, dtype=self._winner.dtype)

    def add(self, piece: Piece, claims: Tensor) -> None:
        """Adds the match quality of the piece's objects with its default boxes, with -1 where a pair cannot match."""
        objects = len(self._rows)
        image = self._image_of_row[piece.rows]
        into = image[:, None].expand_as(claims)
        before, winner = self._strongest[:, piece.anchor_idxs], self._winner[:, piece.anchor_idxs]
        strongest = before.scatter_reduce(0, into, claims, "amax")
        # This is the row where its claim is the strongest, and a number beyond every row elsewhere.
        row_if_strongest = strongest.index_select(0, image).ne_(claims).mul_(objects).add_(self._rows[piece.rows, None])
        unbeaten = winner.masked_fill(strongest > before, objects)
        self._winner[:, piece.anchor_idxs] = unbeaten.scatter_reduce_(0, into, row_if_strongest, "amin")
        self._strongest[:, piece.anchor_idxs] = strongest

    def result(self) -> tuple[Tensor, Tensor]:
        return self._strongest[:-1], self._winner[:-1].long()


@dataclass
class SharedTargets(Targets):
    """The targets of one step of a group. They remember what `computed_once` has computed from them."""

    results: dict[Hashable, tuple[Any, torch.cuda.Event | None]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, targets: Targets) -> "SharedTargets":
        return cls(*(getattr(targets, each.name) for each in fields(Targets)))


def computed_once(function: Callable[..., T], anchors: DefaultBoxes, targets: Targets, *options: Hashable) -> T:
    """Returns `function(anchors, targets, *options)`, computed once for all members with the same default boxes.

    The caller must not change the result in place.
    """
    if not isinstance(targets, SharedTargets):
        return function(anchors, targets, *options)
    key = (function.__name__, anchors.key, options)
    if key not in targets.results:
        result = function(anchors, targets, *options)
        targets.results[key] = result, torch.cuda.current_stream().record_event() if anchors.usable.is_cuda else None
    result, computed = targets.results[key]
    if computed is not None:
        computed.wait()  # each member runs on a CUDA stream of its own
    return result
