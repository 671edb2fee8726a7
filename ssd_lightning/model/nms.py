"""The choices of the `nms` group: non-maximum suppression for a batch of images."""

from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ssd_lightning.boxes import iou
from ssd_lightning.model.candidates import select_candidates
from ssd_lightning.model.greedy import greedy
from ssd_lightning.model.predictions import Predictions
from ssd_lightning.settings import Count, Fraction, Positive, component
from ssd_lightning.structures import PADDING, Detections


class Candidates(NamedTuple):
    """The (box, class) pairs of each image that compete in NMS, best first and padded with scores of 0."""

    boxes: Tensor  # [B, N, 4]
    scores: Tensor  # [B, N]
    labels: Tensor  # [B, N]
    anchor_idxs: Tensor  # [B, N]

    def only(self, kept: Tensor) -> "Candidates":
        """Returns those for which `kept` [B, N] is true."""
        kept = kept & (self.scores > 0)
        order = (~kept).argsort(dim=1, stable=True)[:, : int(kept.sum(dim=1).max())]
        columns = self.scores * kept, self.labels, self.anchor_idxs
        boxes = self.boxes.gather(1, order[..., None].expand(-1, -1, 4))
        return Candidates(boxes, *(column.gather(1, order) for column in columns))


@component
class NMS:
    """Greedy NMS within each class, which turns scored boxes into detections.

    A subclass overrides `suppress` to change how the candidates compete, or `__call__` to replace every step.

    Attributes:
        iou: A box is dropped if it overlaps a better one of its class by more than this.
        score: Only a (box, class) pair that scores above this is a candidate.
        candidates: An image has at most this many candidates, the best ones.
        top: An image keeps at most this many detections.
    """

    iou: Fraction = 0.45
    score: Fraction = 0.01
    candidates: Count = 3000
    top: Count = 200
    class_agnostic: ClassVar[bool] = False

    def __call__(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Returns each image's detections, best first, from boxes [B, A, 4] in fractions and scores [B, A, C]."""
        return self.padded(boxes, scores).without_padding()

    @torch.no_grad()
    def detect(self, predictions: Predictions) -> Detections:
        """Returns the detections for a head's outputs."""
        return self(predictions.boxes, predictions.scores)

    @torch.no_grad()
    def padded(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Returns the detections with padding rows, up to `top` rows for each image.

        With the standard `suppress`, nothing in it waits for a CUDA device.
        """
        return self.survivors(self.select(boxes, scores))

    def select(self, boxes: Tensor, scores: Tensor) -> Candidates:
        """Returns the best (box, class) pairs among boxes [B, A, 4] with scores [B, A, C]."""
        classes = scores.shape[2]
        scores, pair_idxs = select_candidates(scores.float().flatten(1), self.score, self.candidates)
        anchor_idxs = pair_idxs // classes
        boxes = boxes.float().gather(1, anchor_idxs[..., None].expand(-1, -1, 4)).clamp(0, 1)
        return Candidates(boxes, scores, pair_idxs % classes, anchor_idxs)

    def survivors(self, candidates: Candidates) -> Detections:
        """Returns the candidates that `suppress` keeps, with padding rows."""
        boxes, scores, labels, anchor_idxs = candidates
        kept_scores, kept_idxs = self.suppress(boxes, scores, labels)
        kept_idxs = kept_idxs[:, : self.top]
        kept_scores = kept_scores[:, : self.top].flatten()
        image_idxs = torch.arange(len(boxes), device=boxes.device)[:, None].expand_as(kept_idxs).flatten()
        kept = image_idxs, kept_idxs.flatten()
        kept_labels = labels[kept].masked_fill(kept_scores <= self.score, PADDING)
        return Detections(boxes[kept], kept_scores, kept_labels, image_idxs, anchor=anchor_idxs[kept])

    def suppress(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the final scores of each image's candidates, best first, and those candidates' indices.

        Both results are [B, K], as `torch.sort` gives them. Only the first `top` that score above `score` are kept.

        Args:
            boxes: [B, N, 4], each image's candidates, best first. N is 0 if no image has any.
            scores: [B, N]. An image with fewer than N candidates is padded with scores of 0.
            labels: [B, N].
        """
        kept_idxs = greedy(self._separate_classes(boxes, labels), scores, self.iou, min(self.top, scores.shape[1]))
        kept_scores = scores.gather(1, kept_idxs.clamp(min=0)).masked_fill(kept_idxs < 0, 0)
        return kept_scores, kept_idxs

    @property
    def is_standard(self) -> bool:
        """Whether it runs greedy NMS, which is the algorithm that a CUDA graph or an ONNX file can hold."""
        return type(self).__call__ is NMS.__call__ and type(self).suppress is NMS.suppress

    def _separate_classes(self, boxes: Tensor, labels: Tensor) -> Tensor:
        """Returns the boxes shifted so that those of different classes never overlap, unless classes are ignored."""
        return boxes if self.class_agnostic else boxes + 2.0 * labels[..., None]


@component
class ClassAgnosticNMS(NMS):
    """Greedy NMS over all classes together, so that an object gets one detection and one label."""

    class_agnostic: ClassVar[bool] = True


@component
class SoftNMS(NMS):
    """Soft-NMS (Bodla et al., 2017), which lowers the score of a box that overlaps a better one of its class.

    A box is dropped once its score is no longer above `score`.

    Attributes:
        method: "linear" multiplies the score by 1 - IoU where the IoU is above `iou`. "gaussian" multiplies it by
            exp(-IoU ** 2 / sigma), and does not read `iou`.
        sigma: The width of the Gaussian.
    """

    method: Literal["linear", "gaussian"] = "linear"
    sigma: Positive = 0.5

    def suppress(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images, steps = len(scores), min(self.top, scores.shape[1])
        image_idxs = torch.arange(images, device=scores.device)
        kept_scores = scores.new_zeros(images, steps)
        kept_idxs = labels.new_zeros(images, steps)
        for step in range(steps):
            best_scores, best_idxs = scores.max(dim=1)
            if not (best_scores > self.score).any():
                break
            kept_scores[:, step] = best_scores
            kept_idxs[:, step] = best_idxs
            overlaps = iou(boxes[image_idxs, best_idxs, None], boxes).nan_to_num(0)
            if not self.class_agnostic:
                overlaps = overlaps * (labels == labels[image_idxs, best_idxs, None])
            scores = scores * self._decay(overlaps)
            scores[image_idxs, best_idxs] = 0
        return kept_scores, kept_idxs

    def _decay(self, overlaps: Tensor) -> Tensor:
        if self.method == "gaussian":
            return torch.exp(-overlaps.square() / self.sigma)
        return torch.where(overlaps > self.iou, 1 - overlaps, 1)
