"""Which parts of a config make the data module, the LightningModule and the Trainer."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import disable_possible_user_warnings

from ssd_lightning.config import Config, build, ranks
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.errors import UserError
from ssd_lightning.gpus import tolerate_broken_driver
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.inference.lineage import seen_images
from ssd_lightning.model import Backbone
from ssd_lightning.randomness import seeded
from ssd_lightning.training import Recipe, SSDModule
from ssd_lightning.training.fine_tuning import backbone_from, load_head

# Run folders, their loggers and the live display do these jobs, for each member of a group.
_REPLACED = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def build_data(config: Config) -> DetectionDataModule:
    start, augment = starting_checkpoint(config), build(config["augment"], "augment")
    return build(config["data"], "data", augment=augment, shuffle_seed=config["seed"], **seen_images(start))


def build_backbone(config: Config) -> tuple[Backbone, list[str]]:
    """And, if it starts from a checkpoint, what of it starts anew."""
    with seeded(config["seed"]):
        if start := starting_checkpoint(config):
            return backbone_from(start, config)
        return build(config["backbone"], "backbone", size=config["data"]["size"]), []


def starting_checkpoint(config: Config) -> Checkpoint | None:
    """The checkpoint that a training starts from."""
    path = config["checkpoint"]
    return _loaded(path, config["trust"] is True, Path(path).stat().st_ctime_ns) if path else None


@lru_cache(maxsize=1)
def _loaded(path: str, trust: bool, changed: int) -> Checkpoint:
    return Checkpoint.load(Path(path), trust)


def build_recipe(config: Config) -> Recipe:
    return Recipe(**{part.name: build(config[part.name], part.name) for part in fields(Recipe) if part.name in config})


def build_module(configs: Sequence[Config], data: DetectionDataModule) -> SSDModule:
    """With a member for each config. They agree on all but the recipe."""
    shared = configs[0]
    recipes, schedule = [build_recipe(config) for config in configs], build(shared["schedule"], "schedule")
    built = SSDModule(
        build_backbone(shared)[0], data.classes, recipes, schedule, data.catalog.scoring, seed=shared["seed"]
    )
    if checkpoint := starting_checkpoint(shared):
        for config, member in zip(configs, built.members, strict=True):
            load_head(checkpoint, config, member.head, data.classes)
        built.restart_averages()
    return built


def build_trainer(
    config: Config,
    callbacks: Sequence[pl.Callback] = (),
    plugins: Sequence[Any] = (),
    cluster: ClusterEnvironment | None = None,
    **given: Any,
) -> pl.Trainer:
    """Its ranks, if it has several, are already running: `cluster` or the environment says which this one is."""
    _hush()
    settings = config["trainer"]
    if settings.get("accelerator") == "cpu":
        tolerate_broken_driver()
    if ranks(config) > 1 and settings.get("strategy", "auto") in ("auto", "ddp"):
        # The grids may leave the last stages of a trainable backbone unused.
        given["strategy"] = DDPStrategy(find_unused_parameters=not config["backbone"].get("frozen"))
    plugins = [*plugins, cluster or LightningEnvironment()]
    for name, ours in (("callbacks", callbacks), ("plugins", plugins)):
        theirs = build(settings.get(name) or [], f"trainer.{name}")
        given[name] = [*ours, *(theirs if isinstance(theirs, list) else [theirs])]
    for callback in given["callbacks"]:
        if not isinstance(callback, pl.Callback):
            raise UserError(
                f"trainer.callbacks has {callback!r}, which is no Callback: write {{_target_: MODULE.CLASS}}."
            )
    own = {name: value for name, value in settings.items() if name not in given}
    built = build(_REPLACED | own, "trainer", **given)
    # Signals belong to the command or the cluster's job. Lightning's handler would broadcast in the middle of a step.
    built._signal_connector.register_signal_handlers = lambda: None
    return built


def _hush() -> None:
    """Lightning's tips and warnings are about choices that the user of a config did not make."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", module="pytorch_lightning")
