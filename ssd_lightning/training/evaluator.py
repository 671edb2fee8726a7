"""The latency, size and evidence of the members of a module that has just been scored."""

from functools import cached_property

import pytorch_lightning as pl

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.evaluation.artifacts import ArtifactWriter, Evaluation
from ssd_lightning.runs.folder import Metrics, Run
from ssd_lightning.training import Member, SSDModule
from ssd_lightning.training.latency import Stopwatch, device_to_itself


class Evaluator:
    """Describes each active member beyond its metrics. Only `measure_latencies` uses the device."""

    def __init__(self, trainer: pl.Trainer, module: SSDModule, data: DetectionDataModule) -> None:
        self.trainer, self.module, self.data = trainer, module, data
        self._latencies: dict[Member, list[tuple[float, float]]] = {}

    def measure_latencies(self) -> None:
        """Times each active member under each of its NMS settings, and leaves the module on the CPU."""
        if not self.module.active:
            return
        self.module.to(self.trainer.strategy.root_device).eval()
        stopwatch = Stopwatch(self.trainer, self.data.dataset(self.data.validates_on))
        with device_to_itself():
            for member in self.module.active:
                backbone = self.module.backbone_of(member)
                self._latencies[member] = [stopwatch.milliseconds(backbone, member, nms) for nms in member.settings]
        self.module.cpu()

    def write(self, run: Run, monitor: str, member: Member, setting: int) -> Evaluation:
        """Writes the evidence of the member's NMS setting number `setting`. Call `measure_latencies` first."""
        latency = self._latencies[member][setting]
        stages = max(member.head.pyramid.taps) + 1
        return self.artifacts.write(
            run.folder, monitor, member.scored[setting][0], member.recipe.anchors, latency, stages
        )

    def costs(self, member: Member) -> Metrics:
        """Returns the numbers of default boxes and of parameters, without the backbone's stages that it never reads."""
        in_backbone = self.module.backbone_of(member).parameters_for(member.head.pyramid.taps)
        parameters = sum(parameter.numel() for parameter in (*in_backbone, *member.head.parameters()))
        return {"anchors": int(member.head.anchors.usable.sum()), "parameters": parameters}

    @cached_property
    def artifacts(self) -> ArtifactWriter:
        (_, targets), data = self.module.active[0].scored[0], self.data
        return ArtifactWriter(data.catalog.split(data.validates_on), targets, data.classes, data.catalog.scoring)
