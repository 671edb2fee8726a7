"""What a matcher gives, and the steps that all matchers share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from ssd_lightning.model import DefaultBoxes, Predictions
from ssd_lightning.model.cached import cached_property
from ssd_lightning.structures import PADDING, Targets

T = TypeVar("T")

# Pairs of an object and a default box. These bound the memory that crowded images take.
_PAIRS_AT_ONCE, _PAIRS_AT_ONCE_ON_A_GPU = 2**20, 2**23


@dataclass
class Match:
    """What each default box of each image is to learn. All are [B, A]."""

    targets: Targets
    index: Tensor  # its object's row in `targets`, or -1 for none
    ignored: Tensor | None = None  # where a box with no object is no negative either
    quality: Tensor | None = None  # the score that a positive should get, if the matcher has a view on it
    forced: Tensor | None = None  # where a positive is one only so that its object has a box

    @cached_property
    def positive(self) -> Tensor:
        return self.index >= 0

    @cached_property
    def labels(self) -> Tensor:
        """-1 where there is no object."""
        return torch.cat([self.targets.labels, self.targets.labels.new_full((1,), -1)])[self.index]

    @cached_property
    def boxes(self) -> Tensor:
        """[B, A, 4]. Where there is no object it is the whole image, which keeps the arithmetic finite."""
        whole = self.targets.boxes.new_ones(1, 4)
        whole[:, :2] = 0
        return torch.cat([self.targets.boxes, whole])[self.index]

    def at(self, image: Tensor, box: Tensor) -> "Match":
        """The objects of some default boxes in some images, as `Predictions.at` chooses them."""
        return Match(self.targets, self.index[image, box])


@runtime_checkable
class Matcher(Protocol):
    def __call__(self, anchors: DefaultBoxes, targets: Targets, predictions: Predictions) -> Match:
        """Called without gradients, with boxes in fractions of the image."""


def strongest_claims(
    claim: Callable[[slice], Tensor], anchors: DefaultBoxes, targets: Targets
) -> tuple[Tensor, Tensor]:
    """Gives each default box to the object of its image that claims it most strongly; the first, in a tie.

    Padding rows get no box.

    Args:
        claim: For some rows of `targets`, how strongly each claims each box, [rows, A]. -1 is no claim.

    Returns:
        The winning claims and the winners' rows, each [B, A], with -1 where nobody claims a box.
    """
    objects, images = len(targets.labels), len(targets)
    # The claims of padding rows go to a dummy image, which is dropped at the end.
    image_of_row = targets.image.masked_fill(targets.labels == PADDING, images)
    strongest = anchors.boxes.new_full((images + 1, len(anchors)), -1)
    winner = torch.full_like(strongest, -1)
    step = max(1, (_PAIRS_AT_ONCE if strongest.is_cpu else _PAIRS_AT_ONCE_ON_A_GPU) // len(anchors))
    for start in range(0, objects, step):
        rows = slice(start, min(start + step, objects))
        claims, image = anchors.masked(claim(rows), -1), image_of_row[rows]
        into = image[:, None].expand_as(claims)
        before, strongest = strongest, strongest.scatter_reduce(0, into, claims, "amax")
        row = torch.arange(rows.start, rows.stop, device=claims.device, dtype=claims.dtype)[:, None]
        turn = strongest[image].ne_(claims).mul_(objects).add_(row)  # beyond every row, unless the claim is strongest
        first = torch.full_like(winner, objects).scatter_reduce_(0, into, turn, "amin")
        winner = first.where(strongest > before, winner)
    return strongest[:images], winner[:images].long()


@dataclass
class SharedTargets(Targets):
    """The targets of one step of a group. They remember what `computed_once` has computed from them."""

    results: dict[Hashable, tuple[Any, torch.cuda.Event | None]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, targets: Targets) -> "SharedTargets":
        return cls(*(getattr(targets, each.name) for each in fields(Targets)))


def computed_once(function: Callable[..., T], anchors: DefaultBoxes, targets: Targets, *settings: Hashable) -> T:
    """`function(anchors, targets, *settings)`, shared by the members of a group that have the same default boxes.

    The caller must not change the result in place.
    """
    if not isinstance(targets, SharedTargets):
        return function(anchors, targets, *settings)
    key = (function.__name__, anchors.key, settings)
    if key not in targets.results:
        result = function(anchors, targets, *settings)
        targets.results[key] = result, torch.cuda.current_stream().record_event() if anchors.usable.is_cuda else None
    result, computed = targets.results[key]
    if computed is not None:
        computed.wait()  # each member runs on a CUDA stream of its own
    return result
