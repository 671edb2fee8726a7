"""Measures how long a detector takes for one image, in torch, at its run's precision and on its device."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pytorch_lightning as pl
import torch

from ssd_lightning.data.dataset import EvaluationSet
from ssd_lightning.data.resize import resize
from ssd_lightning.hardware import best_memory_format
from ssd_lightning.model import NMS, Backbone
from ssd_lightning.training import Member

_MOST_TRIES = 5
_TIME_BUDGET = 0.25  # seconds, after which a measurement makes no further try
_CHECK_INTERVAL = 0.02  # seconds between two looks at a lock
_LONGEST_WAIT = 10  # seconds, for a group that is between batches for long, such as one that fills the feature cache


@contextmanager
def exclusive_device() -> Iterator[None]:
    """Pauses the other groups on this GPU for a while. A sweep's executor names the files that they lock.

    This takes the lock `request`. Each other group then finishes its queued work and gives up its share of `busy`.
    """
    if not (path := os.environ.get("SSD_TIMING_LOCK")):
        yield
        return
    with Path(f"{path}.request").open("w") as request, Path(f"{path}.busy").open("w") as busy:
        _flock(request, "LOCK_EX")
        deadline = time.monotonic() + _LONGEST_WAIT
        while not _flock(busy, "LOCK_EX", wait=False) and time.monotonic() < deadline:
            time.sleep(_CHECK_INTERVAL)
        yield


class WaitForTiming(pl.Callback):
    """Pauses between two batches while another group on the same GPU measures its latency."""

    def __init__(self) -> None:
        self._path = os.environ.get("SSD_TIMING_LOCK")
        self._next_check = 0.0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._path:
            self._request = Path(f"{self._path}.request").open("w")  # noqa: SIM115
            self._busy = Path(f"{self._path}.busy").open("w")  # noqa: SIM115
            _flock(self._busy, "LOCK_SH")

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any, **_: Any) -> None:
        if not self._path or time.monotonic() < self._next_check:
            return
        if not _flock(self._request, "LOCK_SH", wait=False):
            _synchronize(pl_module.device)
            _flock(self._busy, "LOCK_UN")
            _flock(self._request, "LOCK_SH")
            _flock(self._busy, "LOCK_SH")
        _flock(self._request, "LOCK_UN")
        self._next_check = time.monotonic() + _CHECK_INTERVAL

    on_validation_batch_start = on_train_batch_start

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._path:
            _flock(self._busy, "LOCK_UN")  # closing would not unlock it, since the loaders' processes have it open too
            self._request.close()
            self._busy.close()


def _flock(file: IO[str], operation: str, wait: bool = True) -> bool:
    """Returns whether the lock was given. Unlike `filelock`, this has shared locks."""
    import fcntl  # Windows lacks it, and runs no sweeps

    try:
        fcntl.flock(file, getattr(fcntl, operation) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class LatencyTimer:
    """Times detectors on a data set's first image. On tiles, the time is that of an average image's tiles, one by one.

    Members that read the same stages of one backbone share its time, so that noise does not blur their differences.
    """

    def __init__(self, trainer: pl.Trainer, dataset: EvaluationSet) -> None:
        self._context = trainer.precision_plugin.forward_context
        self._device = trainer.strategy.root_device
        image = torch.from_numpy(resize(dataset.image(0), dataset.size))[None].permute(0, 3, 1, 2)
        memory_format = best_memory_format(self._device.type, str(trainer.precision))
        self._image = image.to(self._device).contiguous(memory_format=memory_format)
        self._inputs_per_image = len(dataset) / len(dataset.records)
        self._backbone_seconds: dict[tuple[Backbone, int], float] = {}

    def milliseconds(self, backbone: Backbone, member: Member, nms: NMS) -> tuple[float, float]:
        """Returns the time of the backbone's stages that the member reads, and that of its head with NMS."""
        taps = member.head.pyramid.taps
        if (stages := (backbone, max(taps))) not in self._backbone_seconds:
            self._backbone_seconds[stages] = self._fastest(lambda: backbone(self._image, taps))
        with torch.no_grad(), self._context():
            feature_maps = backbone(self._image, taps)
        head_seconds = self._fastest(lambda: nms.detect(member.head(feature_maps)))
        scale = 1000 * self._inputs_per_image
        return round(scale * self._backbone_seconds[stages], 2), round(scale * head_seconds, 2)

    def _fastest(self, work: Callable[[], object]) -> float:
        """Returns the shortest time, in seconds, of a few calls."""
        times: list[float] = []
        while len(times) < 2 or (len(times) < _MOST_TRIES and sum(times) < _TIME_BUDGET):
            start = time.perf_counter()
            with torch.no_grad(), self._context():
                work()
            _synchronize(self._device)
            times.append(time.perf_counter() - start)
        return min(times)
