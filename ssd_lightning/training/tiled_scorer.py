"""Scores a detector that runs on tiles by its merged detections on whole images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ssd_lightning.data.tiling import Tiles
from ssd_lightning.evaluation import Scorer
from ssd_lightning.inference.merging import merge_split
from ssd_lightning.model import NMS
from ssd_lightning.structures import Detections, Targets


class TiledScorer(Scorer):
    """Collects batches of tiles, and merges them once all processes have given theirs.

    `scored` then holds whole images in their pixels, and its ids are indices into the split's records.
    """

    def __init__(self, classes: Sequence[str], scoring: str, tiles: Tiles, nms: NMS) -> None:
        super().__init__(classes, scoring)
        self.tiles = tiles
        self.nms = nms

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        merged, image_idxs = merge_split(detections, targets.ids, self.tiles, self.nms)
        images = self.tiles.images
        objects = images.select_images(np.isin(np.arange(len(images)), image_idxs)).targets(self.classes, torch.float32)
        self.scored = merged, replace(objects, ids=torch.from_numpy(image_idxs))
        return super().score(*self.scored)


def scorer_for(classes: Sequence[str], scoring: str, tiles: Tiles | None, nms: NMS) -> Scorer:
    """Returns the scorer for batches of a data set with these tiles, or with none."""
    return Scorer(classes, scoring) if tiles is None else TiledScorer(classes, scoring, tiles, nms)
