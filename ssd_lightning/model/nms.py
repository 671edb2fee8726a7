"""Class-wise non-maximum suppression for a batch."""

import torch
from torch import Tensor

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
    def __call__(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Detections, best first in each image, from boxes [B, A, 4] in fractions of it and scores [B, A, C]."""
        classes = scores.shape[2]
        scores = scores.float().flatten(1).nan_to_num(0)
        passing = (scores > self.score).sum(dim=1).clamp(max=self.candidates).tolist()
        scores, index = scores.topk(max(passing), dim=1)
        labels, anchor = index % classes, index // classes
        boxes = boxes.float().clamp(0, 1).gather(1, anchor[..., None].expand(-1, -1, 4))
        apart = boxes + 2 * labels[..., None]  # boxes of different classes never touch
        kept = [self._survivors(apart[i, :count], scores[i, :count]) for i, count in enumerate(passing)]
        image = torch.repeat_interleave(torch.tensor([len(rows) for rows in kept], device=boxes.device))
        rows = image, torch.cat(kept)
        return Detections(boxes[rows], scores[rows], labels[rows], image, anchor=anchor[rows])

    def _survivors(self, boxes: Tensor, scores: Tensor) -> Tensor:
        # A box's fate depends only on better ones. So once the best few give `top` survivors the rest cannot
        # matter, and a generous number of candidates costs time only in the images that need them.
        from torchvision.ops import nms  # takes a second to import, which an exported detector is spared

        count = 2 * self.top
        while len(kept := nms(boxes[:count], scores[:count], self.iou)) < self.top and count < len(boxes):
            count *= 2
        return kept[: self.top]
