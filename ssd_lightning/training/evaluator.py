"""Measures the latency and size of a module's scored members, and writes their error analysis."""

from functools import cached_property
from pathlib import Path

import pytorch_lightning as pl

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.evaluation.artifacts import ArtifactWriter, Evaluation
from ssd_lightning.evaluation.examples import Picture
from ssd_lightning.runs.folder import Metrics, Run
from ssd_lightning.training import Member, SSDModule
from ssd_lightning.training.latency import LatencyTimer, exclusive_device


class Evaluator:
    """Describes each scored member beyond its metrics. Only `measure_latencies` uses the device."""

    def __init__(self, trainer: pl.Trainer, module: SSDModule, data: DetectionDataModule, out: Path) -> None:
        self.trainer = trainer
        self.module = module
        self.data = data
        self.out = out
        self._latencies: dict[Member, list[tuple[float, float]]] = {}

    def measure_latencies(self) -> None:
        """Times each member under each of its NMS configs, and leaves the module on the CPU."""
        if not self.module.scorable:
            return
        self.module.to(self.trainer.strategy.root_device).eval()
        timer = LatencyTimer(self.trainer, self.data.dataset(self.data.validates_on))
        with exclusive_device():
            for member in self.module.scorable:
                backbone = self.module.backbone_of(member)
                self._latencies[member] = [timer.milliseconds(backbone, member, nms) for nms in member.nms_configs]
        self.module.cpu()

    def write(self, run: Run, monitor: str, member: Member, nms_index: int) -> Evaluation:
        """Writes the run's error analysis, for one of the member's NMS configs. Call `measure_latencies` first."""
        latency = self._latencies[member][nms_index]
        stages = [index + 1 for index in member.head.pyramid.origins()]
        detections, _ = member.scored[nms_index]
        return self.artifacts.write(run.folder, monitor, detections, member.recipe.anchors, latency, stages)

    def pictures(self, member: Member, nms_index: int, count: int) -> list[Picture]:
        """Returns up to `count` validation images with the member's detections, for a logger."""
        detections, _ = member.scored[nms_index]
        return self.artifacts.pictures(detections, count) if count else []

    def costs(self, member: Member) -> Metrics:
        """Returns the numbers of default boxes and of parameters, without the backbone's stages that it never reads."""
        in_backbone = self.module.backbone_of(member).parameters_for(member.head.pyramid.taps)
        parameters = sum(parameter.numel() for parameter in (*in_backbone, *member.head.parameters()))
        return {"anchors": int(member.head.anchors.usable.sum()), "parameters": parameters}

    @cached_property
    def artifacts(self) -> ArtifactWriter:
        _, targets = self.module.scorable[0].scored[0]
        data = self.data
        records = data.catalog.split(data.validates_on)
        return ArtifactWriter(self.out, records, targets, data.classes, data.catalog.scoring)
