"""Training a group, from its run folders to their results."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import ClusterEnvironment

from ssd_lightning.config import Config, build
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.inference.nms_caps import default_caps, raised_caps
from ssd_lightning.model import NMS
from ssd_lightning.runs.folder import Group
from ssd_lightning.runs.loggers import RunResult
from ssd_lightning.runs.provenance import environment, identity
from ssd_lightning.training import builders
from ssd_lightning.training.callbacks.progress import ProgressFile
from ssd_lightning.training.callbacks.recorder import AtomicCheckpointIO, Recorder, read_last
from ssd_lightning.training.callbacks.tracking import Tracker
from ssd_lightning.training.evaluator import Evaluator
from ssd_lightning.training.fine_tuning import is_same_detector
from ssd_lightning.training.latency import WaitForTiming
from ssd_lightning.training.member import Member, Stop

_NOTHING_TO_SCORE = Stop("failed", "")  # its runs have ended already, so none records this


def train_group(
    group: Group, cluster: ClusterEnvironment | None = None, release_device: Callable[[], None] = lambda: None
) -> None:
    """Trains, or resumes, and then scores every run's best weights under its own NMS settings.

    Each rank calls `release_device` once it has no more work for its device.
    """
    configs = [runs[0].config for runs in group.trainings]
    data = builders.build_data(configs[0])
    fingerprint = data.catalog.fingerprint("train", "val")
    if any(
        identity(config, fingerprint, __name__) != runs[0].identity
        for config, runs in zip(configs, group.trainings, strict=True)
    ):
        raise UserError("The data or the code changed while this run waited: run the command again.")
    module = builders.build_module(configs, data)
    start = builders.starting_checkpoint(configs[0])
    caps = default_caps(map(data.catalog.split, ("train", "val")), start)
    continuing = []
    for member, config in zip(module.members, configs, strict=True):
        member.settings = [NMS(candidates=caps["candidates"], top=caps["top"])]
        if start and _continues(start, config, data):
            # The start was ranked under its own NMS settings, so an epoch has to beat it under those.
            nms = start.config["nms"]
            member.settings = [build(nms | raised_caps(nms, caps, start, ()), "nms")]
            if not group.last.exists():  # which has the start's score already
                continuing.append(member)

    recorder = Recorder(group, module, data.catalog, caps, continuing)
    tracker = Tracker(group, module, recorder)
    callbacks = [recorder, tracker, ProgressFile(group.progress, recorder.standing), WaitForTiming()]
    # A sanity check of the whole split scores the start.
    sanity_check = {"num_sanity_val_steps": -1} if continuing else {}
    trainer = builders.build_trainer(
        configs[0], callbacks, [AtomicCheckpointIO()], cluster, default_root_dir=group.folder, **sanity_check
    )
    with closing(tracker):
        if trainer.is_global_zero:
            for run in group.waiting(group.runs):
                run.write_environment(environment(configs[0]["trainer"]["accelerator"]))
            tracker.start()
        _fit(trainer, data, recorder)
        bests = _score_best_weights(trainer, data, recorder)
        evaluator, seconds = Evaluator(trainer, module, data), round(recorder.seconds, 1)
        if trainer.is_global_zero:
            evaluator.measure_latencies()
        release_device()
        if trainer.is_global_zero:
            _write_results(tracker, evaluator, bests, seconds)


def _continues(start: Checkpoint, config: Config, data: DetectionDataModule) -> bool:
    """Whether the start is a candidate for the best: the same detector on its own data, with no unfair advantage."""
    catalog = data.catalog
    return (
        is_same_detector(start, config, data.classes)
        and catalog.count_trained_on("train") > 0
        and catalog.count_trained_on("val") == 0
    )


def _fit(trainer: pl.Trainer, data: DetectionDataModule, recorder: Recorder) -> None:
    """Does what is left of the training. Afterwards each training's first run has the best weights in `best.ckpt`."""
    group, module = recorder.group, recorder.module
    if group.trained.exists():
        recorder.load(group.last)
    else:
        resumes = group.last.exists()
        if resumes:
            read_last(group.last)  # Lightning would end in a traceback on a damaged one
        trainer.fit(module, data, ckpt_path=group.last if resumes else None, weights_only=True)
        trainer.strategy.barrier()
        if module.active and trainer.is_global_zero:
            group.trained.touch()
    if module.active:
        recorder.score_last_weights(trainer, data)


def _score_best_weights(trainer: pl.Trainer, data: DetectionDataModule, recorder: Recorder) -> dict[Member, Checkpoint]:
    """Gives each member its best weights, and scores them under the NMS settings of its waiting runs."""
    group, module = recorder.group, recorder.module
    bests, unscored = {}, False
    for member, runs in zip(module.members, group.trainings, strict=True):
        if not group.waiting(runs):
            member.stop = _NOTHING_TO_SCORE
        if member.stop:
            continue
        try:
            bests[member] = best = Checkpoint.load(runs[0].best, trust=True)
        except UserError:
            remedy = "run the command again to train this variant from the start"
            member.stop = Stop("failed", f"{runs[0].best} is missing or damaged: {remedy}.")
            continue
        member.ema = None
        member.head.load_state_dict(best.head)
        if not isinstance(best.backbone, str):
            module.backbone_of(member).load_state_dict(best.backbone)
        settings = [build(run.config["nms"], "nms") for run in group.waiting(runs)]
        unscored |= member not in recorder.just_saved or settings != member.settings
        member.settings = settings
    if unscored:
        trainer.validate(module, data, verbose=False)
    return bests


def _write_results(tracker: Tracker, evaluator: Evaluator, bests: dict[Member, Checkpoint], seconds: float) -> None:
    group, module = tracker.group, tracker.module
    for member, runs, history in zip(module.members, group.trainings, tracker.recorder.histories, strict=True):
        for index, run in enumerate(group.waiting(runs)):
            if member.stop:
                if member.stop.status == "failed":
                    run.group = ""  # the others trained on without it, so another try starts afresh
                tracker.end(run, history, RunResult(member.stop.status, {}, [], []), member.stop.error)
                continue
            evidence = evaluator.write(run, run.config["monitor"], member, index)
            replace(bests[member], config=run.config, score=evidence["diagnosis"]["threshold"]).save(run.best)
            metrics = {f"val/{name}": value for name, value in member.figures[index].items()}
            metrics |= {"epoch": bests[member].epoch, **evaluator.costs(member), "seconds": seconds}
            run.write_metrics(metrics)
            count = tracker.loggers[run.identity].images
            pictures = evaluator.artifacts.pictures(member.scored[index][0], count) if count else []
            tracker.end(run, history, RunResult("finished", metrics, pictures, evaluator.data.classes))
