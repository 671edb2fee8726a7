"""What a head outputs for a batch, and the boxes and scores that those outputs stand for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from ssd_lightning.errors import UserError
from ssd_lightning.model.anchors import DefaultBoxes
from ssd_lightning.model.cached import cached_property
from ssd_lightning.model.coder import Coder


@dataclass
class Predictions:
    """A head's raw outputs for every default box, in float32.

    Attributes:
        logits: [B, A, C], or [B, A, 1 + C] with the background first.
        offsets: [B, A, the coder's width].
        background: Whether the classes compete in a softmax with a background column.
        extra: The outputs that `HeadDesign.extra_outputs` names, each [B, A, its width].
        rescore: `HeadDesign.rescore`, which turns the class probabilities into the final scores.
    """

    logits: Tensor
    offsets: Tensor
    anchors: DefaultBoxes
    coder: Coder
    background: bool
    extra: dict[str, Tensor] = field(default_factory=dict)
    rescore: Callable[[Tensor, "Predictions"], Tensor] | None = None

    @cached_property
    def boxes(self) -> Tensor:
        """The decoded boxes, [B, A, 4], in fractions of the image."""
        return self.coder.decode(self.offsets, self.anchors)

    @cached_property
    def scores(self) -> Tensor:
        """The score of each class for each box, [B, A, C], without gradients."""
        logits = self.logits.detach()
        probabilities = logits.softmax(dim=-1)[..., 1:] if self.background else logits.sigmoid()
        scores = self.rescore(probabilities, self).detach() if self.rescore else probabilities
        if scores.shape != probabilities.shape:
            raise UserError(
                f"The head's rescore returns the shape {list(scores.shape)}: "
                f"return a score for each class of each box, {list(probabilities.shape)}."
            )
        if self.anchors.spec.border == "ignore":
            return scores * self.anchors.usable[..., None]
        return scores

    def at(self, image_idxs: Tensor, anchor_idxs: Tensor) -> "Predictions":
        """Returns the predictions for N pairs of an image and a default box, with [N] in place of [B, A]."""
        rows = image_idxs * len(self.anchors) + anchor_idxs
        selected = self._with_outputs(lambda output: output.flatten(0, 1).index_select(0, rows))
        return replace(selected, anchors=self.anchors.at(anchor_idxs))

    def detached(self) -> "Predictions":
        """Returns the same predictions without gradients."""
        return self._with_outputs(Tensor.detach)

    def _with_outputs(self, change: Callable[[Tensor], Tensor]) -> "Predictions":
        extra = {name: change(output) for name, output in self.extra.items()}
        return replace(self, logits=change(self.logits), offsets=change(self.offsets), extra=extra)
