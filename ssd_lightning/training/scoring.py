"""Turns what a Trainer's evaluation and prediction loops give into results for whole images."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytorch_lightning as pl
import torch

from ssd_lightning.data.tiling import Tiles
from ssd_lightning.inference.merging import merge_split
from ssd_lightning.model import NMS, Predictions
from ssd_lightning.structures import Batch, Detections, Targets, joined
from ssd_lightning.training.member import Member

_SCORING_THREADS = 8


def finish_evaluations(members: Sequence[Member], batches: Sequence[Targets], trainer: pl.Trainer) -> None:
    """Scores each member on the evaluation that has just ended, given the targets of its batches."""
    targets = joined(batches, [len(batch) for batch in batches])
    tiles = _tiles_of(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
    if trainer.strategy.root_device.type == "cpu" or trainer.world_size > 1:  # ranks must gather in one order
        for member in members:
            member.finish_evaluation(targets, tiles)
    else:  # the cores are idle, and scoring a group one by one would take longer than its epoch
        with ThreadPoolExecutor(_SCORING_THREADS) as threads:
            list(threads.map(lambda member: member.finish_evaluation(targets, tiles), members))


def in_image_pixels(predictions: Predictions, nms: NMS, batch: Batch, trainer: pl.Trainer) -> Detections:
    """Returns the detections for a batch of `trainer.predict`, in the pixels of its whole images."""
    detections = nms.detect(predictions).scaled(batch.targets.sizes)
    if tiles := _tiles_of(trainer.predict_dataloaders):
        detections, _ = merge_split(detections.with_columns(torch.Tensor.cpu), batch.targets.ids.cpu(), tiles, nms)
    return detections


def _tiles_of(loaders: Any) -> Tiles | None:
    """Returns the tiles that a loader's batches hold, or None for whole images and for a loader that is not ours."""
    loader = loaders[0] if isinstance(loaders, list | tuple) else loaders
    return getattr(getattr(loader, "dataset", None), "tiles", None)
