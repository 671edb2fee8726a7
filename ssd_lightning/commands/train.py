"""`ssd train`: checks each job's config, then trains each group and writes its runs' results."""

from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import ClusterEnvironment
from rich.console import RenderableType

from ssd_lightning.commands.labels import require_objects
from ssd_lightning.config import Config, build, copied, ranks, without
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint, head_of
from ssd_lightning.inference.nms_caps import default_caps, raised_caps
from ssd_lightning.model import NMS, DefaultBoxes
from ssd_lightning.pretrained import locate
from ssd_lightning.runs.folder import Group, Run
from ssd_lightning.runs.loggers import RunResult
from ssd_lightning.runs.provenance import environment, identity
from ssd_lightning.sweep.detector_command import DetectorCommand, require_same_holdout
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import builders
from ssd_lightning.training.callbacks.progress import ProgressFile
from ssd_lightning.training.callbacks.recorder import AtomicCheckpointIO, Recorder, read_last
from ssd_lightning.training.callbacks.tracking import Tracker
from ssd_lightning.training.evaluator import Evaluator
from ssd_lightning.training.fine_tuning import is_same_detector, load_head
from ssd_lightning.training.latency import WaitForTiming
from ssd_lightning.training.member import Member, Stop
from ssd_lightning.training.monitor import checked_monitor
from ssd_lightning.training.trainer_config import fitted_to_splits, scored_images, settle_length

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


class _Splits(NamedTuple):
    """What the checks need to know of a data set, which is read once for all the jobs that use it."""

    fingerprint: str
    scoring: str
    holds_out: bool
    train_images: int
    val: Records
    classes: list[str]
    caps: dict[str, int]


class Train(DetectorCommand):
    work: ClassVar[Callable[..., None]] = staticmethod(train_group)

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        """A typed checkpoint gives the detector's settings and the data, where nothing else that is typed does."""
        config["checkpoint"] = config["checkpoint"] and str(locate(config["checkpoint"]))
        if (
            not (checkpoint := builders.starting_checkpoint(config))
            or "checkpoint" not in typed
            or "experiment" in typed
        ):
            return config
        require_same_holdout(checkpoint, typed)
        start = without(checkpoint.for_evaluation(), *(key for key in typed if "." not in key))
        if "data.root" in typed or "data" in typed:  # another data set has its own splits
            start["data"] = config["data"] | {"size": checkpoint.config["data"]["size"]}
        result = config | start
        for key in typed:
            result = copied(config, result, key) if "." in key else result
        return result

    def check_settings(self, job: Job, machine: Machine) -> None:
        config = job.config
        if type(config["seed"]) is not int or config["seed"] < 0:
            raise UserError(f"seed should be a whole number from 0, not {config['seed']!r}.")
        DefaultBoxes(builders.build_recipe(config).anchors)
        for key in ("schedule", "nms", "logger"):
            build(config[key], key)
        self._settle_trainer(config, machine)
        trainer, data = settle_length(config["trainer"], 1), builders.build_data(config)
        lengths = [trainer.get(key) for key in ("max_epochs", "max_steps")]
        if 0 in lengths or not any(type(length) is int and length > 0 for length in lengths):
            raise UserError("trainer.max_epochs or trainer.max_steps should be above 0: the schedule needs an end.")
        if trainer.get("sync_batchnorm") and trainer["accelerator"] != "cuda" and ranks(config) > 1:
            raise UserError("trainer.sync_batchnorm needs GPUs: set it to false.")
        if data.augment.maps and not data.augment.needs_pixels and not config["backbone"].get("frozen"):
            self.notes["The backbone is trained, but sees the same pixels in every epoch: consider augment=ssd."] = None
        if data.batch_size % (devices := ranks(config)):
            raise UserError(f"data.batch_size={data.batch_size} is the total over {devices} devices: use a multiple.")

    def check(self, jobs: list[Job], machine: Machine) -> None:
        super().check(jobs, machine)
        if not self.light:  # the commands that only borrow a training's config log nothing
            for settings in (job.config["logger"] for job in jobs):
                self._once(build(settings, "logger").check, "logger", settings)

    def check_files(self, job: Job) -> str:
        config = job.config
        start = builders.starting_checkpoint(config)

        def read() -> _Splits:
            data = builders.build_data(config)
            dataset: Any = data.train_dataloader().dataset
            dataset.__getitems__([(0, 0)])
            require_objects(catalog := data.catalog)
            fingerprint = self._read(catalog, "train", "val")
            self._note_unknown_holdout(start, catalog)
            train, val = catalog.split("train"), catalog.split("val")
            caps = default_caps([train, val], start)
            return _Splits(fingerprint, catalog.scoring, catalog.holds_out, len(train), val, data.classes, caps)

        labels = without(config["data"], "size", "batch_size", "workers")
        splits = self._once(read, labels, config["augment"], config["checkpoint"])
        batch_size = build(config["data"], "data").batch_size
        config["trainer"] = settle_length(config["trainer"], splits.train_images)
        config["trainer"] = fitted_to_splits(config, batch_size, len(splits.val), splits.train_images)
        self._settle_caps(job, splits.caps, start)
        if not splits.holds_out and (idle := {"data.seed", "data.holdout"} & set(job.swept)):
            raise UserError(f"{min(idle)} has no effect beside a validation split: add data.val=null, or sweep seed.")
        self._check_network(config, splits.classes)
        scored = splits.val[: scored_images(config, batch_size, len(splits.val))]
        config["monitor"] = checked_monitor(config["monitor"], splits.scoring, scored)
        return splits.fingerprint

    def shown(self, run: Run) -> list[RenderableType]:
        shown = super().shown(run)
        if run.metrics.get("epoch") == 0:
            shown.append("Every epoch scored below the starting checkpoint, so best.ckpt keeps its weights.")
        return shown

    def _check_network(self, config: Config, classes: list[str]) -> None:
        settings = config["backbone"], config["data"]["size"], config["checkpoint"]
        backbone, anew = self._once(lambda: builders.build_backbone(config), *settings)
        if checkpoint := builders.starting_checkpoint(config):
            anew = anew + load_head(checkpoint, config, head_of(config, backbone, len(classes)), classes)
        if anew:
            self.notes[f"Not in {config['checkpoint']}, so these start anew: {'; '.join(anew)}."] = None
