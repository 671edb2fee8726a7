"""Scoring a checkpoint, or another detector's saved detections."""

from pathlib import Path

import torch
from pytorch_lightning.plugins.environments import ClusterEnvironment

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.detections import read_detections
from ssd_lightning.data.records import WHOLE_SET, Record, pack
from ssd_lightning.errors import UserError
from ssd_lightning.evaluation import Scorer
from ssd_lightning.runs import assemble
from ssd_lightning.runs.checkpoint import Checkpoint
from ssd_lightning.runs.config import Config, build
from ssd_lightning.runs.folder import Figures, Group, Run
from ssd_lightning.runs.progress import ProgressFile
from ssd_lightning.runs.provenance import environment
from ssd_lightning.training import Member, SSDModule


def evaluate_group(group: Group, cluster: ClusterEnvironment | None = None) -> None:
    """Scores runs that differ only in `nms`, from one forward pass."""
    runs, config = group.runs, group.runs[0].config
    if config["detections"]:
        _finish(runs[0], _score_saved(config), {})
        return
    checkpoint = Checkpoint.load(Path(config["checkpoint"]), config["trust"])
    data = build(config["data"], "data", classes=list(checkpoint.categories))
    module = checkpoint.module(config, data.catalog.scoring)
    [member] = module.members
    member.settings = [build(run.config["nms"], "nms") for run in runs]
    data.validates_on = config["split"]
    trainer = assemble.trainer(config, [ProgressFile(group.progress)], cluster=cluster)
    trainer.validate(module, data, verbose=False)
    if member.stop:
        raise UserError(f"{config['checkpoint']} gives outputs that are not finite: try trainer.precision=32-true.")
    for run, figures in zip(runs, member.figures, strict=True) if trainer.is_global_zero else []:
        _finish(run, figures, costs(module, member))


def scored_split(config: Config, data: DetectionDataModule) -> str:
    """Saved detections are scored on all of a data set that has no splits."""
    return WHOLE_SET if config["detections"] and not data.catalog.has_splits else config["split"]


def costs(module: SSDModule, member: Member) -> Figures:
    parameters = sum(parameter.numel() for part in (module.backbone, member.head) for parameter in part.parameters())
    return {"anchors": int(member.head.anchors.usable.sum()), "parameters": parameters}


def _score_saved(config: Config) -> Figures:
    data = build(config["data"], "data", need_images=False)
    records: list[Record] = data.catalog.split(scored_split(config, data))
    labels = {name: label for label, name in enumerate(data.classes)}
    detections = read_detections(Path(config["detections"]), records, data.catalog.categories)
    targets = pack(records, range(len(records)), labels, torch.float64)
    return Scorer(data.classes, data.catalog.scoring).score(detections, targets)


def _finish(run: Run, figures: Figures, more: Figures) -> None:
    split = run.config["split"]
    run.write_metrics({f"{split}/{name}": value for name, value in figures.items()} | more)
    run.write_environment(environment())
    run.end("finished")
