"""How long a detector takes for one image, in torch, at its run's precision and on its device."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pytorch_lightning as pl
import torch
from filelock import FileLock

from ssd_lightning.data.dataset import EvaluationSet
from ssd_lightning.data.resize import resize
from ssd_lightning.model import NMS, Backbone
from ssd_lightning.training import Member
from ssd_lightning.training.hardware import best_memory_format

_TRIES, _PATIENCE = 5, 0.25  # seconds


def device_to_itself() -> AbstractContextManager[Any]:
    """Inside, the other groups on this GPU wait before their next batch. A sweep's executor names the lock's file."""
    path = os.environ.get("SSD_TIMING_LOCK")
    return FileLock(path).acquire(poll_interval=0.001) if path else nullcontext()


class WaitForTiming(pl.Callback):
    """Holds each batch back while another group on the same GPU measures its latency."""

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        with device_to_itself():
            pass

    on_validation_batch_start = on_train_batch_start


class Stopwatch:
    """Times detectors on a data set's first image.

    Members that read the same stages of one backbone share its time, so that noise does not blur their differences.
    """

    def __init__(self, trainer: pl.Trainer, dataset: EvaluationSet) -> None:
        self._context, self._device = trainer.precision_plugin.forward_context, trainer.strategy.root_device
        image = torch.from_numpy(resize(dataset.image(0), dataset.size))[None].permute(0, 3, 1, 2)
        memory_format = best_memory_format(self._device.type, str(trainer.precision))
        self._image = image.to(self._device).contiguous(memory_format=memory_format)
        self._backbone_seconds: dict[tuple[Backbone, int], float] = {}

    def milliseconds(self, backbone: Backbone, member: Member, nms: NMS) -> tuple[float, float]:
        """Returns the time of the backbone's stages that the member reads, and that of its head with NMS."""
        taps = member.head.pyramid.taps
        if (stages := (backbone, max(taps))) not in self._backbone_seconds:
            self._backbone_seconds[stages] = self._least(lambda: backbone(self._image, taps))
        with torch.no_grad(), self._context():
            maps = backbone(self._image, taps)
        head_seconds = self._least(lambda: nms.detect(member.head(maps)))
        return round(1000 * self._backbone_seconds[stages], 2), round(1000 * head_seconds, 2)

    def _least(self, work: Callable[[], object]) -> float:
        times: list[float] = []
        while len(times) < 2 or (len(times) < _TRIES and sum(times) < _PATIENCE):
            start = time.perf_counter()
            with torch.no_grad(), self._context():
                work()
            if self._device.type != "cpu":
                torch.accelerator.synchronize(self._device)
            times.append(time.perf_counter() - start)
        return min(times)
