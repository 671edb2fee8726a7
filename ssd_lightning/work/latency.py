"""How long a detector takes for one image, in torch, at its run's precision and on its device."""

import time
from collections.abc import Callable

import pytorch_lightning as pl
import torch

from ssd_lightning.data.dataset import EvaluationSet
from ssd_lightning.data.resize import resize
from ssd_lightning.model import NMS
from ssd_lightning.training import Member, SSDModule

_TRIES, _PATIENCE = 5, 0.25  # seconds


class Stopwatch:
    """Times the backbone once for all the members, so that its noise does not blur their differences."""

    def __init__(self, trainer: pl.Trainer, module: SSDModule, dataset: EvaluationSet) -> None:
        self._context, self._device = trainer.precision_plugin.forward_context, trainer.strategy.root_device
        module.to(self._device).eval()
        image = torch.from_numpy(resize(dataset.image(0), dataset.size))[None].permute(0, 3, 1, 2).to(self._device)

        def extract() -> None:
            self._maps = module.extract(image)

        self._backbone = self._least(extract)

    def milliseconds(self, member: Member, nms: NMS) -> tuple[float, float]:
        """The backbone's, and those of the head with its NMS."""

        def detect() -> None:
            nms.detect(member.head(self._maps))

        return round(1000 * self._backbone, 2), round(1000 * self._least(detect), 2)

    def _least(self, work: Callable[[], None]) -> float:
        times: list[float] = []
        while len(times) < 2 or (len(times) < _TRIES and sum(times) < _PATIENCE):
            start = time.perf_counter()
            with torch.no_grad(), self._context():
                work()
            if self._device.type != "cpu":
                torch.accelerator.synchronize(self._device)
            times.append(time.perf_counter() - start)
        return min(times)
