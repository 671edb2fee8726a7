"""Training a group, from its run folders to their results."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pytorch_lightning.plugins.environments import ClusterEnvironment

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.augment import resize
from ssd_lightning.data.records import pack
from ssd_lightning.errors import UserError
from ssd_lightning.runs import assemble
from ssd_lightning.runs.checkpoint import Checkpoint
from ssd_lightning.runs.config import build
from ssd_lightning.runs.evaluate import costs
from ssd_lightning.runs.folder import Group
from ssd_lightning.runs.loggers import Outcome, Picture
from ssd_lightning.runs.progress import ProgressFile
from ssd_lightning.runs.provenance import environment, identity
from ssd_lightning.runs.recorder import AtomicCheckpointIO, Recorder
from ssd_lightning.structures import Detections
from ssd_lightning.training.member import Stop

_PICTURES, _PICTURE_SIDE, _SPARE_DETECTIONS = 4, 480, 5


def train_group(group: Group, cluster: ClusterEnvironment | None = None) -> None:
    """Trains, or resumes, and then scores every run's best weights under its own NMS settings."""
    configs = [runs[0].config for runs in group.trainings]
    data = assemble.training_data(configs[0])
    fingerprint = data.catalog.fingerprint("train", "val")
    if any(
        identity(config, fingerprint) != runs[0].identity for config, runs in zip(configs, group.trainings, strict=True)
    ):
        raise UserError("The data or the code changed while this run waited: run the command again.")
    module = assemble.module(configs, data)
    recorder = Recorder(group, module, data.catalog.categories)
    callbacks = [recorder, ProgressFile(group.progress, recorder.standing)]
    trainer = assemble.trainer(configs[0], callbacks, [AtomicCheckpointIO()], cluster, default_root_dir=group.folder)
    for run in group.waiting(group.runs) if trainer.is_global_zero else []:
        run.write_environment(environment())
    if group.trained.exists():
        recorder.load(group.last)
    else:
        trainer.fit(module, data, ckpt_path=group.last if group.last.exists() else None, weights_only=True)
        trainer.strategy.barrier()
        if module.active and trainer.is_global_zero:
            group.trained.touch()

    bests, unscored = {}, False
    for member, runs, history in zip(module.members, group.trainings, recorder.histories, strict=True):
        if not group.waiting(runs):
            member.stop = Stop("failed", "")  # nothing is left to score
        elif not member.stop:
            bests[member] = Checkpoint.load(runs[0].best, trust=True)
            bests[member].restore(module, member)
            settings = [build(run.config["nms"], "nms") for run in group.waiting(runs)]
            just_scored = member.figures and bests[member].epoch == history[-1]["epoch"]
            unscored |= not just_scored or settings != member.settings
            member.settings = settings
    if unscored:
        trainer.validate(module, data, verbose=False)
    if not trainer.is_global_zero:
        return

    pictures, seconds = _Pictures(data, trainer.world_size), round(recorder.seconds, 1)
    for member, runs, history in zip(module.members, group.trainings, recorder.histories, strict=True):
        for index, run in enumerate(group.waiting(runs)):
            outcome = Outcome(member.stop.status if member.stop else "finished", {}, [], data.classes)
            if not member.stop:
                replace(bests[member], config=run.config).save(run.best)
                outcome.metrics = {f"val/{name}": value for name, value in member.figures[index].items()}
                outcome.metrics |= {"epoch": bests[member].epoch, **costs(module, member), "seconds": seconds}
                outcome.pictures = pictures(member.samples[index])
                run.write_metrics(outcome.metrics)
            elif outcome.status == "failed":
                run.group = ""  # the others trained on without it, so another try starts afresh
            run.write_history(history)
            recorder.loggers[run.identity].finish(run, history, outcome)
            run.end(outcome.status, member.stop.error if member.stop else "")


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
            found = batch[batch.image == place][: len(objects) + _SPARE_DETECTIONS]
            found.boxes = found.boxes * scale
            pictures.append(Picture(image, objects, found))
        return pictures
