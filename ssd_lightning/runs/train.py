"""Training a group, from its run folders to their results."""

from collections.abc import Sequence

import torch
from pytorch_lightning.plugins.environments import ClusterEnvironment

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.augment import resize
from ssd_lightning.data.records import pack
from ssd_lightning.runs import assemble
from ssd_lightning.runs.checkpoint import Checkpoint
from ssd_lightning.runs.config import build
from ssd_lightning.runs.evaluate import costs
from ssd_lightning.runs.folder import Group, Status
from ssd_lightning.runs.loggers import Outcome, Picture
from ssd_lightning.runs.progress import ProgressFile
from ssd_lightning.runs.recorder import AtomicCheckpointIO, Recorder
from ssd_lightning.structures import Detections

_PICTURES, _PICTURE_SIDE, _PICTURED_DETECTIONS = 4, 480, 10


def train_group(group: Group, cluster: ClusterEnvironment | None = None) -> None:
    """Trains, or resumes, and then scores every run's best weights under its own NMS settings."""
    configs = [runs[0].config for runs in group.trainings]
    data = assemble.training_data(configs[0])
    module = assemble.module(configs, data)
    recorder = Recorder(group, module, data.catalog.categories)
    callbacks = [recorder, ProgressFile(group.progress, recorder.scores)]
    trainer = assemble.trainer(configs[0], callbacks, [AtomicCheckpointIO()], cluster, default_root_dir=group.folder)
    trainer.fit(module, data, ckpt_path=group.last if group.last.exists() else None, weights_only=True)

    trainer.strategy.barrier()
    epochs = {}
    for member, runs in zip(module.members, group.trainings, strict=True):
        if not member.stop:
            best = Checkpoint.load(runs[0].best, trust=True)
            best.restore(module, member)
            member.settings = [build(recorder.configs[run.identity]["nms"], "nms") for run in runs]
            epochs[member] = best.epoch
    if module.active:
        trainer.validate(module, data, verbose=False)
    if not trainer.is_global_zero:
        return

    pictures, seconds = _Pictures(data, trainer.world_size), round(recorder.seconds, 1)
    for member, runs, history in zip(module.members, group.trainings, recorder.histories, strict=True):
        status: Status = member.stop.status if member.stop else "finished"
        for index, run in enumerate(runs):
            if run.status != "pending":
                continue
            outcome = Outcome(status, {}, [], data.classes)
            if not member.stop:
                outcome.metrics = {f"val/{name}": value for name, value in member.figures[index].items()}
                outcome.metrics |= {"epoch": epochs[member], **costs(module, member), "seconds": seconds}
                outcome.pictures = pictures(member.samples[index])
                run.write_metrics(outcome.metrics)
            run.write_history(history)
            recorder.loggers[run.identity].finish(run, history, outcome)
            run.end(status, member.stop.error if member.stop else "")


class _Pictures:
    """The first images of this rank's first validation batch, made small."""

    def __init__(self, data: DetectionDataModule, ranks: int) -> None:
        dataset, self.images = data.dataset("val"), []
        for index in range(0, len(dataset), ranks)[: min(_PICTURES, data.batch_size // ranks)]:
            image, targets = (
                dataset.image(index),
                pack([dataset.records[index]], [index], dataset.labels, torch.float32),
            )
            scale = min(1, _PICTURE_SIDE / max(image.shape))
            small = resize(image, (max(1, round(image.shape[0] * scale)), max(1, round(image.shape[1] * scale))))
            objects = Detections(targets.boxes * scale, torch.ones(len(targets.labels)), targets.labels, targets.image)
            self.images.append((small, objects, scale))

    def __call__(self, batch: Detections) -> Sequence[Picture]:
        pictures = []
        for place, (image, objects, scale) in enumerate(self.images):
            found = batch[batch.image == place][:_PICTURED_DETECTIONS]
            found.boxes = found.boxes * scale
            pictures.append(Picture(image, objects, found))
        return pictures
