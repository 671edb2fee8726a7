"""`ssd eval`: scores a checkpoint, an exported detector, or another detector's saved detections."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import ClassVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import ClusterEnvironment

from ssd_lightning.config import Config, build, merged, without
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.detections import detection_files, read_detections
from ssd_lightning.data.layout import WHOLE_SET
from ssd_lightning.errors import UserError
from ssd_lightning.evaluation import Scorer
from ssd_lightning.evaluation.artifacts import ArtifactWriter
from ssd_lightning.evaluation.scorer import summary_metrics
from ssd_lightning.files import digest, file_digest
from ssd_lightning.inference.checkpoint import Checkpoint, ModelMetadata
from ssd_lightning.inference.exported import Exported, open_detector
from ssd_lightning.inference.lineage import seen_images
from ssd_lightning.inference.nms_caps import default_caps
from ssd_lightning.pretrained import locate
from ssd_lightning.runs.folder import Group, Metrics, Run
from ssd_lightning.sweep.command import absolute
from ssd_lightning.sweep.detector_command import DetectorCommand, require_same_holdout
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import SSDModule, builders
from ssd_lightning.training.callbacks.progress import ProgressFile
from ssd_lightning.training.evaluator import Evaluator
from ssd_lightning.training.latency import WaitForTiming
from ssd_lightning.training.tiled_scorer import scorer_for
from ssd_lightning.training.trainer_config import fitted_to_splits


def evaluate_group(
    group: Group, cluster: ClusterEnvironment | None = None, release_device: Callable[[], None] = lambda: None
) -> None:
    """Scores runs that differ only in `nms`, from one forward pass.

    Each rank calls `release_device` once it has no more work for its device.
    """
    runs = group.runs
    config = runs[0].config
    if config["detections"]:
        release_device()
        _score_saved(runs[0], group.out)
        return
    checkpoint = open_detector(Path(config["checkpoint"]), config["trust"] is True)
    data = scored_data(config, checkpoint)
    progress = ProgressFile(group.progress)
    if isinstance(checkpoint, Exported):
        release_device()
        for run in runs:
            _score_exported(run, checkpoint, data, group.out, progress)
        return

    module = module_to_score(config, checkpoint, data)
    [member] = module.members
    member.use_nms([build(run.config["nms"], "nms") for run in runs])
    trainer = validate(runs[0], module, data, [progress, WaitForTiming()], cluster)

    evaluator = Evaluator(trainer, module, data, group.out)
    if trainer.is_global_zero:
        evaluator.measure_latencies()
    release_device()
    if trainer.is_global_zero:
        for nms_index, run in enumerate(runs):
            evaluator.write(run, _monitor(config, data.catalog.scoring), member, nms_index)
            _finish(run, member.figures[nms_index], evaluator.costs(member))


def module_to_score(config: Config, checkpoint: Checkpoint, data: DetectionDataModule) -> SSDModule:
    """Returns a module with one member, which has the checkpoint's weights."""
    backbone = checkpoint.built_backbone(config)
    recipe = builders.build_recipe(config)
    cuda_graphs = config.get("cuda_graphs", False)
    module = SSDModule(backbone, data.classes, recipe, scoring=data.catalog.scoring, cuda_graphs=cuda_graphs)
    checkpoint.fill(module.members[0].head, checkpoint.head)
    return module


def validate(
    run: Run,
    module: SSDModule,
    data: DetectionDataModule,
    callbacks: Sequence[pl.Callback],
    cluster: ClusterEnvironment | None = None,
) -> pl.Trainer:
    """Scores the module on the run's split, and returns the Trainer that did so."""
    data.validates_on = run.config["split"]
    trainer = builders.build_trainer(run.config, callbacks, cluster=cluster, default_root_dir=run.folder)
    trainer.validate(module, data, verbose=False)
    if not module.members[0].is_healthy:
        raise UserError(f"{run.config['checkpoint']} gives outputs that are not finite: try trainer.precision=32-true.")
    return trainer


def scored_data(config: Config, metadata: ModelMetadata) -> DetectionDataModule:
    """Returns the data with the detector's classes. None of the images that it was trained on is held out."""
    return build(config["data"], "data", classes=list(metadata.categories), **seen_images(metadata))


def saved_split(config: Config) -> tuple[DetectionDataModule, str]:
    """Returns the data and the split that saved detections are scored on: all of a data set that has no splits."""
    data = build(config["data"], "data", need_images=False)
    split = config["split"]
    if not data.catalog.has_splits:
        return data, WHOLE_SET
    if (
        split in ("train", "val")
        and data.catalog.holds_out
        and (data.catalog.split(split).image_files != b"").mean() > 0.5
    ):
        data = build(config["data"], "data")  # which images a training holds out depends on their files
    return data, split


def _monitor(config: Config, scoring: str) -> str:
    return f"{config['split']}/{summary_metrics(scoring)[0]}"


def _score_exported(run: Run, exported: Exported, data: DetectionDataModule, out: Path, progress: ProgressFile) -> None:
    """Scores an exported detector. NMS is inside it, so each NMS config takes a pass of its own."""
    config = run.config
    scoring = data.catalog.scoring
    dataset = data.dataset(config["split"])
    nms = build(config["nms"], "nms")
    scorer = scorer_for(data.classes, scoring, dataset.tiles, nms)
    for index in progress.count(range(len(dataset)), "scoring"):
        images, targets, *_ = dataset.__getitems__([index])
        assert images is not None
        scorer.update(exported.runtime(images.permute(0, 2, 3, 1).numpy(), nms).scaled(targets.sizes), targets)
    metrics = {name: float(value) for name, value in scorer.compute().items()}
    detections, targets = scorer.scored
    writer = ArtifactWriter(out, dataset.records, targets, data.classes, scoring)
    writer.write(run.folder, _monitor(config, scoring), detections)
    _finish(run, metrics, {})


def _score_saved(run: Run, out: Path) -> None:
    """Scores the detections that another detector has saved."""
    config = run.config
    data, split = saved_split(config)
    records = data.catalog.split(split)
    detections = read_detections(Path(config["detections"]), data.catalog, split)
    targets = records.targets(data.classes, torch.float64)
    scoring = data.catalog.scoring
    writer = ArtifactWriter(out, records, targets, data.classes, scoring)
    writer.write(run.folder, _monitor(config, scoring), detections)
    _finish(run, Scorer(data.classes, scoring).score(detections, targets), {})


def _finish(run: Run, metrics: Metrics, costs: Metrics) -> None:
    split = run.config["split"]
    run.finish({f"{split}/{name}": value for name, value in metrics.items()} | costs)


class Eval(DetectorCommand):
    """Checks each job in the command's own process, before a worker calls `evaluate_group`."""

    required_keys = ("checkpoint", "detections", "split", "trust", "data", "trainer")
    optional_keys: ClassVar[tuple[str, ...]] = ("nms", "cuda_graphs")
    work = staticmethod(evaluate_group)

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        """Returns the checkpoint's config, with the keys that were typed."""
        if (config["checkpoint"] is None) == (config["detections"] is None):
            raise UserError("ssd eval scores one thing: give it either checkpoint=RUN or detections=PATH.")
        if config["detections"] is not None:
            if config["data"].get("root") is None:
                raise UserError("detections needs the labels to be scored against: add data.root=DIR.")
            if "nms" in config:
                raise UserError("nms has no effect on saved detections: remove it, or score a checkpoint.")
            return config | {"detections": absolute(config["detections"])}
        checkpoint = self._checkpoint(config)
        if "data.keep_aspect" in typed:
            raise UserError("data.keep_aspect chooses a training's input size: here, write 'data.size=[HEIGHT,WIDTH]'.")
        fixed_keys = [key for key in typed if key == "data.size" or key.startswith("trainer.")]
        if fixed_keys and isinstance(checkpoint, Exported):
            raise UserError(f"{fixed_keys[0]} is fixed in an exported detector: remove it, or score the checkpoint.")
        require_same_holdout(checkpoint, typed)
        start = checkpoint.for_evaluation() | {"trainer": {"precision": checkpoint.config["trainer"]["precision"]}}
        if "root" in config["data"]:  # another data set has its own images
            start = without(start, "data.images", "data.annotations")
        elif "root" not in start["data"]:
            raise UserError(f"{config['checkpoint']} does not say which data set to score it on: add data.root=DIR.")
        return merged(start, config) | {"checkpoint": str(locate(config["checkpoint"]))}

    def check_settings(self, job: Job, machine: Machine) -> None:
        job.config["split"] = str(job.config["split"])
        build(job.config["data"], "data")
        build(job.config.get("nms"), "nms")
        self._resolve_trainer(job.config, machine)

    def check_files(self, job: Job) -> str:
        config = job.config
        if config["detections"]:
            return self._cached(lambda: self._read_saved(config), config)
        checkpoint = self._checkpoint(config)
        if isinstance(checkpoint, Exported):
            checkpoint.check_nms(build(config["nms"], "nms"))

        def read() -> tuple[str, int, dict[str, int]]:
            data = scored_data(config, checkpoint)
            dataset = data.dataset(config["split"])
            fingerprint = self._fingerprint(data.catalog, config["split"])
            if config["split"] == "val":
                self._note_unknown_holdout(checkpoint, data.catalog)
            return fingerprint, len(dataset), default_caps([dataset.records], checkpoint)

        fingerprint, images, caps = self._cached(read, without(config, "nms"))
        config["trainer"] = fitted_to_splits(config, build(config["data"], "data").batch_size, images)
        self._raise_nms_caps(job, caps, checkpoint)
        return fingerprint

    def _read_saved(self, config: Config) -> str:
        files = detection_files(Path(config["detections"]))
        data, split = saved_split(config)
        if split != config["split"]:
            self.notes["This data set has no splits, so all of it is scored."] = None
        read_detections(Path(config["detections"]), data.catalog, split)
        return digest(self._fingerprint(data.catalog, split), [file_digest(file) for file in files])

    def _checkpoint(self, config: Config) -> ModelMetadata:
        path = locate(config["checkpoint"])
        trust = config["trust"] is True
        return self._cached(lambda: open_detector(path, trust), str(path), trust)
