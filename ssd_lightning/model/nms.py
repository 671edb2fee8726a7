"""Class-wise non-maximum suppression for a batch."""

import math
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssd_lightning.model.greedy import greedy
from ssd_lightning.model.head import Predictions
from ssd_lightning.settings import Count, Fraction, component
from ssd_lightning.structures import PADDING, Detections


@component
class NMS:
    """Turns scored boxes into detections. A subclass changes how, on every device, by overriding `__call__`.

    Attributes:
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
    def __call__(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Detections, best first in each image, from boxes [B, A, 4] in fractions of it and scores [B, A, C]."""
        return self.padded(boxes, scores).without_padding()

    @torch.no_grad()
    def padded(self, boxes: Tensor, scores: Tensor) -> Detections:
        """The same with padding rows, up to `top` for each image. On CUDA nothing in it waits for the device."""
        classes, scores = scores.shape[2], scores.float().flatten(1).nan_to_num(0)
        passing = int((scores > self.score).sum(dim=1).max()) if scores.is_cpu else scores.shape[1]
        # Equal scores are common in bfloat16. On every device the earlier pair goes first.
        pairs = scores.topk(min(self.candidates, passing), dim=1, sorted=False).indices.sort(dim=1).values
        scores, order = scores.gather(1, pairs).sort(dim=1, descending=True, stable=True)
        pairs = pairs.gather(1, order)
        anchor = pairs // classes
        boxes = boxes.float().gather(1, anchor[..., None].expand(-1, -1, 4))
        return self._suppress(boxes, scores.where(scores > self.score, 0), pairs % classes, anchor)

    @property
    def is_standard(self) -> bool:
        """Whether it is this class's algorithm, so that a quicker way to the same result may take its place."""
        return type(self).__call__ is NMS.__call__

    @torch.no_grad()
    def detect(self, predictions: Predictions) -> Detections:
        """What calling it gives for a head's outputs. A CPU decodes only the few boxes that may pass `score`."""
        logits, background = predictions.logits, predictions.background
        if not (logits.is_cpu and self.is_standard):
            return self(predictions.boxes, predictions.scores)
        # A score is at most the exponential of its logit, less the background's if there is one.
        least = (logits[..., :1] if background else 0) + math.log(max(self.score, 1e-45)) - 1e-3
        image, anchor = (logits - least).relu_()[..., background:].sum(dim=2).nonzero(as_tuple=True)
        likely = predictions.at(image, anchor)
        scores, classes = likely.scores.flatten(), likely.scores.shape[1]
        pairs, entering = self._candidates(scores.numpy(), np.bincount(image, minlength=len(logits)) * classes)
        rows = pairs // classes
        boxes, scores = F.embedding(rows, likely.boxes), scores[pairs].where(entering, 0)
        return self._suppress(boxes, scores, pairs % classes, anchor[rows]).without_padding()

    def _candidates(self, scores: np.ndarray, counts: np.ndarray) -> tuple[Tensor, Tensor]:
        """Of packed scores, so many `counts` for each image: the candidates' places [B, N], and which are real."""
        chosen = []
        for start, end in pairwise(np.cumsum([0, *counts])):
            places = start + np.flatnonzero(scores[start:end] > self.score)
            # Positive floats order as their bits do, so one sort of integers ranks by score and then by place.
            keys = places - (scores[places].view(np.int32).astype(np.int64) << 32)
            if len(keys) > self.candidates:
                keys = np.partition(keys, self.candidates)[: self.candidates]
            chosen.append(np.sort(keys) & 0xFFFFFFFF)  # the kernel is quicker on sorted boxes
        lengths = np.array([len(places) for places in chosen])
        entering = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(entering.shape, np.int64)
        padded[entering] = np.concatenate(chosen)
        return torch.from_numpy(padded), torch.from_numpy(entering)

    def _suppress(self, boxes: Tensor, scores: Tensor, labels: Tensor, anchor: Tensor) -> Detections:
        """Padded detections from each image's candidates, [B, N], best first and padded with scores of 0."""
        boxes = boxes.clamp(0, 1)
        apart = boxes + 2.0 * labels[..., None]  # boxes of different classes never touch
        kept = greedy(apart, scores, self.iou, min(self.top, scores.shape[1]))
        image = torch.arange(len(kept), device=kept.device)[:, None].expand_as(kept).flatten()
        kept = kept.flatten()
        rows = image, kept
        labels = labels[rows].masked_fill(kept < 0, PADDING)
        return Detections(boxes[rows], scores[rows], labels, image, anchor=anchor[rows])
