"""Describes a module that was built in Python as a config, so that it can be saved as a checkpoint."""

import dataclasses
import inspect
import os
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ssd_lightning.config import Config, without
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.errors import UserError
from ssd_lightning.evaluation.diagnosis import diagnose
from ssd_lightning.inference.checkpoint import ModelMetadata
from ssd_lightning.model import Backbone
from ssd_lightning.settings import RemembersArguments
from ssd_lightning.training.member import Member

UNTUNED_SCORE = 0.5  # the score threshold for viewing, until an evaluation has found the one with the best F1


def metadata_of(
    member: Member, backbone: Backbone, training_data: Sequence[DetectionDataModule], seed: int, precision: str
) -> ModelMetadata:
    """Returns what a checkpoint says of this member. `training_data` has the data of each fit, the latest last."""
    if member.stop_reason and not member.is_healthy:
        raise UserError(f"This member has {member.stop_reason.status}, so it has no detector to save: save another.")
    config = {
        "data": {"_target_": "ssd_lightning.data.DetectionDataModule"},
        "backbone": without(config_of(backbone, "backbone"), "size"),
        **{key: config_of(getattr(member.recipe, key), key) for key in ("anchors", "head", "coder", "matcher", "loss")},
        "nms": config_of(member.nms_configs[0], "nms"),
        "trainer": {"precision": precision},
        "seed": seed,
    }
    categories = {name: number for number, name in enumerate(member.classes, start=1)}
    trained_on = {image for data in training_data for image in data.catalog.trained_on()}
    held_out = []
    if training_data:
        data = training_data[-1]
        config["data"] |= _data_options(data)
        held_out = [image for image in data.catalog.held_out() if image not in trained_on]
        if set(categories) <= set(data.catalog.categories):
            categories = {name: data.catalog.categories[name] for name in categories}
    height, width = backbone.size
    config["data"]["size"] = height if height == width else [height, width]
    return ModelMetadata(config, categories, _best_threshold(member), held_out=held_out, trained_on=sorted(trained_on))


def config_of(value: Any, key: str) -> Any:
    """Returns the config from which `config.build` makes an equal value. `key` names it in an error."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {name: config_of(entry, f"{key}.{name}") for name, entry in value.items()}
    if isinstance(value, Sequence):
        return [config_of(entry, key) for entry in value]
    if hasattr(value, "tolist") and not hasattr(value, "forward"):  # a number or an array of numpy or torch
        return value.tolist()
    return {"_target_": _target_of(value, key), **config_of(_arguments_of(value, key), key)}


def _data_options(data: DetectionDataModule) -> Config:
    """Returns the arguments that choose the data's images and classes, with paths that work from any folder."""
    parameters = inspect.signature(DetectionDataModule).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    arguments = {name: value for name, value in data.arguments.items() if name in names}
    options = config_of(without(arguments, "download", "archives"), "data")
    for name in ("root", "images", "annotations"):
        if options.get(name) is not None:
            options[name] = str(Path(options[name]).expanduser().resolve())
    return options


def _target_of(value: object, key: str) -> str:
    """Returns the name under which the value's class can be imported: its public one, if it is one of ours."""
    kind = type(value)
    if inspect.isroutine(value) or "<locals>" in kind.__qualname__:
        raise UserError(f"A checkpoint cannot name the {key} {value!r}: make it a class at the top level of a module.")
    for package in ("ssd_lightning.model", "ssd_lightning.training"):
        if kind.__module__.startswith(package) and kind.__name__ in pkgutil.resolve_name(package).__all__:
            return f"{package}.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def _arguments_of(value: Any, key: str) -> dict[str, Any]:
    """Returns the arguments that the value was constructed with."""
    if isinstance(value, RemembersArguments):
        return value.arguments
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    names = list(inspect.signature(type(value)).parameters)
    if missing := [name for name in names if not hasattr(value, name)]:
        raise UserError(
            f"A checkpoint cannot record the argument {missing[0]!r} of {type(value).__name__} (in {key}): "
            "keep each argument of that class in an attribute of the same name."
        )
    return {name: getattr(value, name) for name in names}


def _best_threshold(member: Member) -> float:
    """Returns the score threshold with the best F1 in the member's latest evaluation."""
    if not member.scored:
        return UNTUNED_SCORE
    detections, targets = member.scored[0]
    diagnosis, _, _ = diagnose(detections, targets, member.classes, member.scoring)
    return diagnosis["threshold"]
