"""`ssd train`: checks each job's config, then trains each group and writes its runs' results."""

from collections.abc import Callable, Collection
from contextlib import closing
from typing import ClassVar, NamedTuple

from pytorch_lightning.plugins.environments import ClusterEnvironment
from rich.console import RenderableType

from ssd_lightning.analysis.advice import LARGE_SHARE, advise, too_small_share
from ssd_lightning.commands.advice import training_command
from ssd_lightning.commands.labels import require_objects, resolve_input_size
from ssd_lightning.config import Config, build, copied, without
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.dataset import EvaluationSet
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import anchors_of, head_of
from ssd_lightning.inference.nms_caps import default_caps
from ssd_lightning.model import DefaultBoxes
from ssd_lightning.pretrained import locate
from ssd_lightning.runs.folder import Group, Run
from ssd_lightning.runs.loggers import RunResult
from ssd_lightning.runs.provenance import environment, identity
from ssd_lightning.sweep.command import absolute
from ssd_lightning.sweep.detector_command import DetectorCommand, require_same_holdout
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import builders
from ssd_lightning.training.callbacks.progress import ProgressFile
from ssd_lightning.training.callbacks.recorder import AtomicCheckpointIO, Recorder, Training
from ssd_lightning.training.callbacks.tracking import Tracker
from ssd_lightning.training.evaluator import Evaluator
from ssd_lightning.training.fine_tuning import load_head
from ssd_lightning.training.latency import WaitForTiming
from ssd_lightning.training.monitor import checked_monitor
from ssd_lightning.training.trainer_config import (
    check_length,
    check_ranks,
    fitted_to_splits,
    resolve_length,
    scored_images,
)


def train_group(
    group: Group, cluster: ClusterEnvironment | None = None, release_device: Callable[[], None] = lambda: None
) -> None:
    """Trains a group, or resumes it, and then scores each run's best weights under its own NMS config.

    Each rank calls `release_device` once it has no more work for its device.
    """
    configs = [runs[0].config for runs in group.trainings]
    config = configs[0]  # for all that the group shares
    data = builders.build_data(config)
    _require_unchanged(group, data)
    module = builders.build_module(configs, data)

    recorder = Recorder(group, module, data, builders.starting_checkpoint(config))
    tracker = Tracker(group, recorder.trainings)
    callbacks = [recorder, tracker, ProgressFile(group.progress, recorder.progress), WaitForTiming()]
    folder = group.folder if len(configs) > 1 else group.runs[0].folder
    sanity_check = {"num_sanity_val_steps": -1} if recorder.scores_start else {}
    trainer = builders.build_trainer(
        config, callbacks, [AtomicCheckpointIO()], cluster, default_root_dir=folder, **sanity_check
    )

    with closing(tracker):
        if trainer.is_global_zero:
            for run in group.waiting(group.runs):
                run.write_environment(environment(config["trainer"]["accelerator"]))
            tracker.start()

        if group.trained.exists():
            recorder.restore()
        else:
            trainer.fit(module, data, ckpt_path=recorder.resume_path(), weights_only=True)
            recorder.mark_trained(trainer)
        recorder.score_last_weights(trainer)
        recorder.score_best_weights(trainer)
        seconds = round(recorder.seconds, 1)

        evaluator = Evaluator(trainer, module, data, group.out)
        if trainer.is_global_zero:
            evaluator.measure_latencies()
        release_device()
        if trainer.is_global_zero:
            for training in recorder.trainings:
                _write_results(training, tracker, evaluator, seconds)


def _require_unchanged(group: Group, data: DetectionDataModule) -> None:
    fingerprint = data.catalog.fingerprint("train", "val")
    if any(identity(runs[0].config, fingerprint, __name__) != runs[0].identity for runs in group.trainings):
        raise UserError("The data or the code changed while this run waited: run the command again.")


def _write_results(training: Training, tracker: Tracker, evaluator: Evaluator, seconds: float) -> None:
    """Ends each run that waits for this training, with its checkpoint, metrics and error analysis."""
    member = training.member
    for nms_index, run in enumerate(tracker.group.waiting(training.runs)):
        if member.stop_reason and not member.is_healthy:
            tracker.end_without_result(training, run, member.stop_reason)
            continue
        evaluation = evaluator.write(run, run.config["monitor"], member, nms_index)
        epoch = training.save_best(run, evaluation["diagnosis"]["threshold"])
        metrics = {f"val/{name}": value for name, value in member.figures[nms_index].items()}
        metrics |= {"epoch": epoch, **evaluator.costs(member), "seconds": seconds}
        if run.config.get("joint"):
            metrics["joint_heads"] = len(tracker.group.trainings)
        run.write_metrics(metrics)
        pictures = evaluator.pictures(member, nms_index, tracker.loggers[run.identity].images)
        tracker.end(training, run, RunResult("finished", metrics, pictures, evaluator.data.classes))


def _resolve_joint(config: Config) -> None:
    """Checks `joint`, and turns it off where the backbone is frozen, since it changes nothing there."""
    joint = config.get("joint", False)
    if type(joint) is not bool:
        raise UserError(f"joint should be true or false, not {joint!r}.")
    config["joint"] = joint and not config["backbone"].get("frozen")
    if config["joint"] and config["trainer"]["precision"] == "16-mixed":
        raise UserError("Under 16-mixed the heads of joint=true would share one loss scale: use bf16-mixed or 32-true.")


class _Splits(NamedTuple):
    """Holds what the checks need to know of a data set, which is read once for all the jobs that use it."""

    fingerprint: str
    scoring: str
    holds_out: bool
    train: EvaluationSet
    val: EvaluationSet
    classes: list[str]
    caps: dict[str, int]


class Train(DetectorCommand):
    """Checks each job in the command's own process, before a worker calls `train_group`."""

    work: ClassVar[Callable[..., None]] = staticmethod(train_group)

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        """Returns the config with a typed checkpoint's detector and data, wherever no other key was typed."""
        config["checkpoint"] = config["checkpoint"] and str(locate(config["checkpoint"]))
        if config.get("teacher"):
            config["teacher"] = str(locate(config["teacher"]))
        if config.get("unlabelled"):
            config["unlabelled"] = absolute(config["unlabelled"])
        checkpoint = builders.starting_checkpoint(config)
        if not checkpoint or "checkpoint" not in typed or "experiment" in typed:
            return config
        require_same_holdout(checkpoint, typed)
        start = without(checkpoint.for_evaluation(), *(key for key in typed if "." not in key))
        if "data.root" in typed or "data" in typed:  # another data set has its own splits
            trained = checkpoint.config["data"]
            kept = ("size", "tile", "tile_overlap") if trained.get("tile") else ("size",)
            start["data"] = config["data"] | {key: trained[key] for key in kept if key in trained}
        result = config | start
        for key in typed:
            if "." in key:
                result = copied(config, result, key)
        return result

    def check_settings(self, job: Job, machine: Machine) -> None:
        config = job.config
        if type(config["seed"]) is not int or config["seed"] < 0:
            raise UserError(f"seed should be a whole number from 0, not {config['seed']!r}.")
        if config.get("unlabelled") and not config.get("teacher") and "teacher" not in job.typed:
            raise UserError("unlabelled= needs a detector to label its images: add teacher=RUN.")
        is_random = config["backbone"].get("pretrained") is False and not config["checkpoint"]
        if is_random and config["backbone"].get("freeze_at") and "backbone.freeze_at" not in job.typed:
            config["backbone"] = config["backbone"] | {"freeze_at": 0}  # a preset's value is for pretrained weights
        recipe = builders.build_recipe(config)
        for key in ("schedule", "nms", "logger"):
            build(config[key], key)
        self._resolve_trainer(config, machine)
        _resolve_joint(config)
        data = builders.build_data(config)
        DefaultBoxes(recipe.anchors.for_input(config["data"]["size"]))
        check_length(config["trainer"])
        check_ranks(config, data.batch_size)
        if data.augment.maps and not data.augment.needs_pixels and not config["backbone"].get("frozen"):
            self.notes["The backbone is trained, but sees the same pixels in every epoch: consider augment=zoom."] = (
                None
            )

    def check(self, jobs: list[Job], machine: Machine) -> None:
        super().check(jobs, machine)
        if not self.in_process:  # the commands that only borrow a training's config log nothing
            for job in jobs:
                self._cached(build(job.config["logger"], "logger").check, "logger", job.config["logger"])
            self._note_small_objects([job.config for job in jobs])

    def check_files(self, job: Job) -> str:
        config = job.config
        start = builders.starting_checkpoint(config)
        splits = self._splits(config)
        resolve_input_size(config, splits.train.samples)
        batch_size = build(config["data"], "data").batch_size
        config["trainer"] = resolve_length(config["trainer"], len(splits.train))
        config["trainer"] = fitted_to_splits(config, batch_size, len(splits.val), len(splits.train))
        self._raise_nms_caps(job, splits.caps, start)
        if not splits.holds_out and (idle := {"data.seed", "data.holdout"} & set(job.swept)):
            raise UserError(f"{min(idle)} has no effect beside a validation split: add data.val=null, or sweep seed.")
        self._check_network(config, splits.classes)
        scored = splits.val.records_of_first(scored_images(config, batch_size, len(splits.val)))
        config["monitor"] = checked_monitor(config["monitor"], splits.scoring, scored)
        return splits.fingerprint

    def summary(self, run: Run) -> list[RenderableType]:
        lines = super().summary(run)
        if run.metrics.get("epoch") == 0:
            lines.append("Every epoch scored below the starting checkpoint, so best.ckpt keeps its weights.")
        return lines + [f"Profile: {path}" for path in sorted(run.folder.glob("*-profile*.txt"))]

    def _splits(self, config: Config) -> _Splits:
        def read() -> _Splits:
            start = builders.starting_checkpoint(config)
            data = builders.build_data(config)
            train = data.training_set()
            train.__getitems__([(0, 0)])  # tries the augmentation on one image
            catalog = data.catalog
            require_objects(catalog)
            fingerprint = self._fingerprint(catalog, "train", "val")
            self._note_unknown_holdout(start, catalog)
            val = data.dataset("val")
            caps = default_caps([train.records, val.records], start)
            return _Splits(fingerprint, catalog.scoring, catalog.holds_out, train, val, data.classes, caps)

        labels = without(config["data"], "size", "keep_aspect", "batch_size", "workers")
        return self._cached(read, labels, *map(config.get, ("augment", "checkpoint", "teacher", "unlabelled")))

    def _note_small_objects(self, configs: list[Config]) -> None:
        """Names a better command if many objects are too small for every job. A sweep may well include poor ones."""

        def too_small(config: Config) -> float:
            train = self._splits(config).train
            threshold = getattr(build(config["matcher"], "matcher"), "threshold", 0.5)
            return too_small_share(train.records, anchors_of(config), train.tiling, threshold)

        if not configs or any(too_small(config) <= LARGE_SHARE for config in configs):
            return
        best = min(configs, key=too_small)
        advice = advise(self._splits(best).train.records)
        if advice.too_small < too_small(best):
            self.notes[
                f"{too_small(best):.0%} of the training objects are too small for these anchors, and "
                f"{advice.too_small:.0%} with: {training_command(best['data'], advice)}"
            ] = None

    def _check_network(self, config: Config, classes: list[str]) -> None:
        """Builds the network, and notes the parts that a starting checkpoint has no weights for."""
        key = config["backbone"], config["data"]["size"], config["checkpoint"]
        backbone, missing = self._cached(lambda: builders.build_backbone(config), *key)
        if checkpoint := builders.starting_checkpoint(config):
            missing = missing + load_head(checkpoint, config, head_of(config, backbone, len(classes)), classes)
        if missing:
            self.notes[f"Not in {config['checkpoint']}, so these are newly initialised: {'; '.join(missing)}."] = None
