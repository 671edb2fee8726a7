"""Scores a detector with only some of its default boxes, from the NMS candidates of one forward pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ssd_lightning.analysis.prune import Shapes, box_mask
from ssd_lightning.data.dataset import EvaluationSet
from ssd_lightning.evaluation.bootstrap import bootstrap_scores
from ssd_lightning.inference.merging import merge_split
from ssd_lightning.model import NMS, Anchors
from ssd_lightning.model.nms import Candidates
from ssd_lightning.structures import Detections, Targets, joined


class SubsetScorer:
    """Runs NMS and the metric again without the candidates of the other shapes.

    Args:
        batches: The candidates of each batch of the data set, in order, on the CPU.
        targets: The objects of the whole images that those batches cover.
        metric: A name without its split, such as `voc07_map`.
    """

    def __init__(
        self,
        batches: Sequence[Candidates],
        spec: Anchors,
        nms: NMS,
        dataset: EvaluationSet,
        targets: Targets,
        metric: str,
    ) -> None:
        self._batches = batches
        self._spec = spec
        self._nms = nms
        self._dataset = dataset
        self._targets = targets
        self._metric = metric
        self._weights = np.column_stack([_halves(targets), np.ones(len(targets))])
        self._known_scores: dict[Shapes, list[float]] = {}

    def __call__(self, shapes: Shapes) -> tuple[float, float]:
        """Returns the score of these shapes on the half of the images for the search, and on that for confirmation."""
        search, confirmation, _ = self._scores(shapes)
        return search, confirmation

    def on_all_images(self, shapes: Shapes) -> float:
        return self._scores(shapes)[-1] if shapes else 0.0

    def _scores(self, shapes: Shapes) -> list[float]:
        if shapes not in self._known_scores:
            classes = list(self._dataset.labels)
            scores = bootstrap_scores(self._metric, self._detect(shapes), self._targets, classes, self._weights)
            self._known_scores[shapes] = scores.tolist()
        return self._known_scores[shapes]

    def _detect(self, shapes: Shapes) -> Detections:
        is_kept = box_mask(self._spec, shapes)
        found = [self._nms.survivors(batch.only(is_kept[batch.anchor_idxs])) for batch in self._batches]
        counts = [len(batch.scores) for batch in self._batches]
        image_sizes = torch.tensor(self._dataset.samples.sizes[: sum(counts)])
        detections = replace(joined(found, counts), anchor=None).without_padding().scaled(image_sizes)
        if tiles := self._dataset.tiles:
            detections, _ = merge_split(detections, torch.arange(sum(counts)), tiles, self._nms)
        return detections


def _halves(targets: Targets) -> np.ndarray:
    """Returns each image's half, one-hot [images, 2]. Images are dealt out by their rarest class, to balance them."""
    objects = targets.learnable()
    class_sizes = objects.labels.bincount()
    rarity = class_sizes[objects.labels] * len(class_sizes) + objects.labels
    rarest = torch.full((len(targets),), -1).scatter_reduce(0, objects.image, rarity, "amin", include_self=False)
    turn = rarest.argsort(stable=True).argsort()
    return np.eye(2)[turn.numpy() % 2]
