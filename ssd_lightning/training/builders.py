"""Builds the data module, the LightningModule and the Trainer from a config."""

from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from ssd_lightning.config import Config, build, ranks, without
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.errors import UserError
from ssd_lightning.gpus import tolerate_broken_driver
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.inference.lineage import seen_images
from ssd_lightning.inference.teacher import Teacher
from ssd_lightning.model import Backbone
from ssd_lightning.randomness import seeded
from ssd_lightning.training import Recipe, SSDModule
from ssd_lightning.training.callbacks.signals import KeepSignalHandler
from ssd_lightning.training.fine_tuning import backbone_from, load_head

# Run folders, their loggers and the live display do these jobs, for each member of a group.
_DEFAULTS = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def build_data(config: Config) -> DetectionDataModule:
    augment = build(config["augment"], "augment")
    seen = seen_images(starting_checkpoint(config))
    taught = {"teacher": _build_teacher(config)} if config.get("teacher") else {}
    return build(config["data"], "data", augment=augment, shuffle_seed=config["seed"], **seen, **taught)


def _build_teacher(config: Config) -> Teacher:
    if not config.get("unlabelled"):
        raise UserError("teacher= needs images to label: add unlabelled=DIR.")
    device = "cpu" if config["trainer"].get("accelerator") == "cpu" else None
    return Teacher(config["teacher"], config["unlabelled"], device, config["trust"] is True)


def build_backbone(config: Config) -> tuple[Backbone, list[str]]:
    """Returns the backbone, and the names of its parts that the starting checkpoint has no weights for."""
    with seeded(config["seed"]):
        if start := starting_checkpoint(config):
            return backbone_from(start, config)
        return build(config["backbone"], "backbone", size=config["data"]["size"]), []


def starting_checkpoint(config: Config) -> Checkpoint | None:
    """Returns the checkpoint that a training starts from, if it has one."""
    path = config["checkpoint"]
    return _load_checkpoint(path, config["trust"] is True, Path(path).stat().st_ctime_ns) if path else None


@lru_cache(maxsize=1)
def _load_checkpoint(path: str, trust: bool, changed_at: int) -> Checkpoint:
    return Checkpoint.load(Path(path), trust)


def build_recipe(config: Config) -> Recipe:
    return Recipe(**{part.name: build(config[part.name], part.name) for part in fields(Recipe) if part.name in config})


def build_module(configs: Sequence[Config], data: DetectionDataModule) -> SSDModule:
    """Returns a module with one member for each config. The configs may differ only in their recipes."""
    shared = configs[0]
    recipes = [build_recipe(config) for config in configs]
    schedule = build(shared["schedule"], "schedule")
    backbone, _ = build_backbone(shared)
    module = SSDModule(
        backbone,
        data.classes,
        recipes,
        schedule,
        data.catalog.scoring,
        seed=shared["seed"],
        cuda_graphs=shared.get("cuda_graphs", False),
        joint=shared.get("joint", False),
    )
    if checkpoint := starting_checkpoint(shared):
        for config, member in zip(configs, module.members, strict=True):
            load_head(checkpoint, config, member.head, data.classes)
        module.restart_averages()
    return module


def build_trainer(
    config: Config,
    callbacks: Sequence[pl.Callback] = (),
    plugins: Sequence[Any] = (),
    cluster: ClusterEnvironment | None = None,
    **arguments: Any,
) -> pl.Trainer:
    """Returns the Trainer of `config["trainer"]`, with these callbacks, plugins and arguments added.

    It starts no processes. With several ranks, `cluster` or the environment says which one this process is.
    What the user's callbacks and profiler write goes below `default_root_dir`.
    """
    options = config["trainer"]
    if options.get("accelerator") == "cpu":
        tolerate_broken_driver()
    if ranks(config) > 1 and options.get("strategy", "auto") in ("auto", "ddp"):
        # The grids may leave the last stages of a trainable backbone unused.
        arguments["strategy"] = DDPStrategy(find_unused_parameters=not config["backbone"].get("frozen"))
    folder = arguments.get("default_root_dir", ".")
    user_callbacks = _user_callbacks(options, folder)
    savers = [callback for callback in callbacks if isinstance(callback, pl.callbacks.Checkpoint)]
    others = [callback for callback in callbacks if callback not in savers]
    arguments["callbacks"] = [KeepSignalHandler(), *others, *user_callbacks, *savers]
    arguments["plugins"] = [*plugins, cluster or LightningEnvironment(), *_build_list(options, "plugins")]
    arguments["enable_checkpointing"] = any(
        isinstance(each, pl.callbacks.Checkpoint) for each in arguments["callbacks"]
    )
    if user_callbacks and "logger" not in options:
        arguments["logger"] = CSVLogger(folder)
    trainer = build(without(_DEFAULTS | options, *arguments), "trainer", **arguments)
    if options.get("profiler") and not trainer.profiler.filename:  # its report would go to a log that is not shown
        trainer.profiler.dirpath = trainer.profiler.dirpath or folder
        trainer.profiler.filename = "profile"
    return trainer


def _user_callbacks(options: Config, folder: str | Path) -> list[pl.Callback]:
    callbacks = _build_list(options, "callbacks")
    if options.get("enable_checkpointing") and not any(isinstance(each, ModelCheckpoint) for each in callbacks):
        callbacks.append(ModelCheckpoint())
    for callback in callbacks:
        if not isinstance(callback, pl.Callback):
            raise UserError(
                f"trainer.callbacks has {callback!r}, which is no Callback: write {{_target_: MODULE.CLASS}}."
            )
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            # Lightning would choose a new folder at each resume, and forget the best checkpoints so far.
            callback.dirpath = str(Path(folder, "checkpoints").resolve())
    return callbacks


def _build_list(options: Config, name: str) -> list[Any]:
    """Returns the objects of a Trainer argument that takes one or a list."""
    built = build(options.get(name) or [], f"trainer.{name}")
    return built if isinstance(built, list) else [built]
