"""Class-wise non-maximum suppression for a batch."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssd_lightning.model.greedy import greedy
from ssd_lightning.model.head import Predictions
from ssd_lightning.settings import Count, Fraction, component
from ssd_lightning.structures import Detections


@component
class NMS:
    """Attributes:
    iou: A box is dropped if it overlaps a better one of its class by more than this.
    score: Only scores above this enter.
    candidates: At most this many (box, class) pairs of an image enter, the best ones.
    top: At most this many detections of an image are kept.
    """

    iou: Fraction = 0.45
    score: Fraction = 0.01
    candidates: Count = 3000
    top: Count = 200

    @torch.no_grad()
    def detect(self, predictions: Predictions) -> Detections:
        """What calling it on their boxes and scores gives, but only the few that may pass `score` are decoded."""
        logits, background = predictions.logits, predictions.background
        # A score is at most the exponential of its logit, less the background's if there is one.
        least = (logits[..., :1] if background else 0) + math.log(max(self.score, 1e-45)) - 1e-3
        image, anchor = (logits - least).relu_()[..., background:].sum(dim=2).nonzero(as_tuple=True)
        some = predictions.at(image, anchor)
        return self._suppress(some.boxes, some.scores, anchor, image.bincount(minlength=len(logits)).tolist())

    @torch.no_grad()
    def __call__(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Detections, best first in each image, from boxes [B, A, 4] in fractions of it and scores [B, A, C]."""
        images, count, _ = boxes.shape
        anchor = torch.arange(count, device=boxes.device).repeat(images)
        return self._suppress(boxes.flatten(0, 1), scores.flatten(0, 1), anchor, [count] * images)

    def _suppress(self, boxes: Tensor, scores: Tensor, anchor: Tensor, counts: Sequence[int]) -> Detections:
        """The rows are packed, so many `counts` for each image. A GPU sends them over once, and not image by image."""
        device, classes, bounds = boxes.device, scores.shape[1], np.cumsum([0, *counts]) * scores.shape[1]
        boxes, scores = boxes.float().clamp(0, 1).cpu(), scores.float().flatten().cpu()
        flat = scores.numpy()
        entering = [start + self._entering(flat[start:end]) for start, end in pairwise(bounds)]
        lengths = np.array([len(each) for each in entering])
        filled = np.arange(lengths.max()) < lengths[:, None]
        pairs = np.zeros(filled.shape, np.int64)
        pairs[filled] = np.concatenate(entering)
        rows, labels = (torch.from_numpy(each) for each in np.divmod(pairs, classes))
        apart = F.embedding(rows, boxes) + 2.0 * labels[..., None]  # boxes of different classes never touch
        kept = greedy(apart.numpy(), np.where(filled, flat[pairs], 0), self.iou, self.top)
        image, place = torch.from_numpy(kept).T
        rows, labels = rows[image, place], labels[image, place]
        columns = boxes[rows], scores[rows * classes + labels], labels, image
        return Detections(*(column.to(device) for column in columns), anchor=anchor[rows])

    def _entering(self, scores: np.ndarray) -> np.ndarray:
        """The places of an image's candidates."""
        places = np.flatnonzero(scores > self.score)
        if len(places) > self.candidates:
            places = np.sort(places[np.argpartition(-scores[places], self.candidates)[: self.candidates]])
        return places
