"""What `train` and `eval` make of their jobs before any of them runs."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.detections import detection_files, read_detections
from ssd_lightning.errors import UserError, suggest
from ssd_lightning.evaluation.scorer import headline_figures
from ssd_lightning.files import digest, file_digest
from ssd_lightning.model import DefaultBoxes
from ssd_lightning.runs import assemble
from ssd_lightning.runs.checkpoint import Checkpoint
from ssd_lightning.runs.config import Config, build, merged, without
from ssd_lightning.runs.evaluate import evaluate_group, scored_split
from ssd_lightning.runs.length import settle_length
from ssd_lightning.runs.provenance import NO_EFFECT, identity
from ssd_lightning.runs.train import train_group
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job

T = TypeVar("T")


class Command(ABC):
    """Attributes:
    keys: Its top-level keys.
    work: What a worker does with one of its groups.
    notes: What the user should know about the data.
    """

    keys: ClassVar[tuple[str, ...]]
    work: ClassVar[Callable[..., None]]

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self._done: dict[str, Any] = {}

    def complete(self, config: Config) -> Config:
        """The whole config, from what Hydra composed."""
        return config

    @abstractmethod
    def check_settings(self, job: Job, machine: Machine) -> None:
        """The quick checks. What the config leaves to the hardware is settled in it."""

    @abstractmethod
    def check_files(self, job: Job) -> str:
        """The slow checks, which read data and weights. Gives a fingerprint of them."""

    def check(self, jobs: list[Job], machine: Machine) -> None:
        for job in jobs:
            for key in set(NO_EFFECT) & set(job.swept):
                raise UserError(f"{key} never changes a result, so it cannot be swept: give it one value.")
            for key in ("root", "images"):
                if isinstance(path := job.config["data"].get(key), str | int | float):
                    job.config["data"][key] = _absolute(path)
            self.check_settings(job, machine)
        for job in jobs:
            files = self.check_files(job)
            job.identity = identity(job.config, files)

    def _once(self, make: Callable[[], T], *key: Any) -> T:
        """Most jobs of a sweep have the same data, backbone and trainer."""
        name = json.dumps(key)
        if name not in self._done:
            self._done[name] = make()
        return self._done[name]

    def _settle_trainer(self, config: Config, machine: Machine) -> None:
        config["trainer"] = machine.settle(config["trainer"])
        # The devices may be elsewhere, so the other settings are tried on this machine's CPU.
        trainer = settle_length(config["trainer"], 1)
        here = {"trainer": trainer | {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}}
        self._once(lambda: bool(assemble.trainer(here)), here)

    def _read(self, data: DetectionDataModule, *splits: str) -> str:
        fingerprint = data.catalog.fingerprint(*splits)
        self.notes |= dict.fromkeys(data.catalog.notes())
        return fingerprint


class Train(Command):
    keys = (
        *("data", "augment", "backbone", "head", "anchors", "matcher", "coder", "loss", "optimizer", "schedule"),
        *("ema", "nms", "monitor", "trainer", "logger", "seed"),
    )
    work = staticmethod(train_group)

    def check_settings(self, job: Job, machine: Machine) -> None:
        config = job.config
        if type(config["seed"]) is not int or config["seed"] < 0:
            raise UserError(f"seed should be a whole number from 0, not {config['seed']!r}.")
        DefaultBoxes(assemble.recipe(config).anchors)
        for key in ("schedule", "nms", "logger"):
            build(config[key], key)
        self._settle_trainer(config, machine)
        trainer, data = settle_length(config["trainer"], 1), assemble.training_data(config)
        lengths = [trainer.get(key) for key in ("max_epochs", "max_steps")]
        if 0 in lengths or not any(type(length) is int and length > 0 for length in lengths):
            raise UserError("trainer.max_epochs or trainer.max_steps should be above 0: the schedule needs an end.")
        for key in ("limit_train_batches", "limit_val_batches"):
            if trainer.get(key) == 0:
                raise UserError(f"trainer.{key} should be above 0: a run is chosen and ranked by its validation.")
        if trainer.get("sync_batchnorm") and trainer["accelerator"] != "cuda" and assemble.ranks(config) > 1:
            raise UserError("trainer.sync_batchnorm needs GPUs: set it to false.")
        if data.augment.maps and not data.augment.needs_pixels and not config["backbone"].get("frozen"):
            self.notes["The backbone is trained, but sees the same pixels in every epoch: consider augment=ssd."] = None
        if data.batch_size % assemble.ranks(config):
            ranks = assemble.ranks(config)
            raise UserError(f"data.batch_size={data.batch_size} is the total over {ranks} devices: use a multiple.")

    def check_files(self, job: Job) -> str:
        config = job.config

        def read() -> tuple[str, str, bool, int]:
            data = assemble.training_data(config)
            dataset: Any = data.train_dataloader().dataset
            dataset.__getitems__([(0, 0)])
            return self._read(data, "train", "val"), data.catalog.scoring, data.catalog.holds_out, len(dataset)

        labels = without(config["data"], "size", "batch_size", "workers")
        fingerprint, scoring, holds_out, images = self._once(read, labels, config["augment"])
        config["trainer"] = settle_length(config["trainer"], images)
        for key in {"data.seed", "data.holdout"} & set(job.swept) if not holds_out else ():
            raise UserError(f"{key} has no effect beside a validation split: add data.val=null, or sweep seed.")
        self._once(lambda: bool(assemble.backbone(config)), config["backbone"], config["data"]["size"])
        monitors = [f"val/{name}" for name in headline_figures(scoring)]
        config["monitor"] = config["monitor"] or monitors[0]
        if config["monitor"] not in monitors:
            reason = "cannot rank variants (losses of different anchors do not compare)"
            reason = reason if config["monitor"] == "val/loss" else "is not a figure of this data set"
            raise UserError(f"monitor={config['monitor']} {reason}: {suggest(str(config['monitor']), monitors)}")
        return fingerprint


class Eval(Command):
    keys = ("checkpoint", "detections", "split", "trust", "data", "nms", "trainer")
    work = staticmethod(evaluate_group)

    def complete(self, config: Config) -> Config:
        """Starts from the checkpoint's config, which only typed keys change."""
        if (config["checkpoint"] is None) == (config["detections"] is None):
            raise UserError("ssd eval scores one thing: give it either checkpoint=RUN or detections=PATH.")
        if config["detections"] is not None:
            if config["data"].get("root") is None:
                raise UserError("detections needs the labels to be scored against: add data.root=DIR.")
            if "nms" in config:
                raise UserError("nms has no effect on saved detections: remove it, or score a checkpoint.")
            return config | {"detections": _absolute(config["detections"])}
        checkpoint = self._checkpoint(config)
        start = checkpoint.for_evaluation() | {"trainer": {"precision": checkpoint.config["trainer"]["precision"]}}
        if "root" in config["data"]:  # another data set has its own images
            start = without(start, "data.images")
        return merged(start, config) | {"checkpoint": _absolute(config["checkpoint"])}

    def check_settings(self, job: Job, machine: Machine) -> None:
        job.config["split"] = str(job.config["split"])
        build(job.config["data"], "data")
        build(job.config.get("nms"), "nms")
        self._settle_trainer(job.config, machine)

    def check_files(self, job: Job) -> str:
        config = job.config

        def read() -> str:
            if config["detections"]:
                files = detection_files(Path(config["detections"]))
                data = build(config["data"], "data", need_images=False)
                split = scored_split(config, data)
                read_detections(Path(config["detections"]), data.catalog.split(split), data.catalog.categories)
                return digest(self._read(data, split), [file_digest(file) for file in files])
            checkpoint = self._checkpoint(config)
            data = build(config["data"], "data", classes=list(checkpoint.categories))
            data.dataset(config["split"])
            path = Path(config["checkpoint"])
            return digest(self._read(data, config["split"]), file_digest(path / "best.ckpt" if path.is_dir() else path))

        return self._once(read, without(config, "nms"))

    def _checkpoint(self, config: Config) -> Checkpoint:
        path, trust = _absolute(config["checkpoint"]), config["trust"] is True
        return self._once(lambda: Checkpoint.load(Path(path), trust), path, trust)


def _absolute(path: object) -> str:
    return os.path.realpath(Path(str(path)).expanduser())
