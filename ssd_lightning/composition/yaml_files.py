"""Checks that the user's own YAML files are configs of the kind that they are given as."""

import json
import re
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ssd_lightning.config import Config
from ssd_lightning.errors import UserError, describe, suggest

_CONF = Path(str(files("ssd_lightning.conf")))
# Each of these is built from a `_target_` and its settings.
_SECTIONS = (
    *("data", "augment", "backbone", "head", "anchors", "matcher", "coder", "loss", "optimizer", "schedule"),
    *("nms", "trainer"),
)
# A training reads these itself, so a constructor's default cannot stand in for them.
_NEEDED = {"data": ("_target_", "size"), "trainer": ("_target_", "accelerator", "devices", "precision")}


def load_choice(group: str, file: str) -> Config:
    """Returns the content of a file that is given as the choice of a config group.

    A file that names neither a class nor another choice has settings for the class of the group's default choice.
    """
    typed, path = f"{group}={file}", Path(file).expanduser()
    if not path.is_file():
        raise UserError(f"{typed} is not a file: name a YAML file, or a choice without its extension.")
    try:
        loaded = OmegaConf.load(path)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{typed} cannot be read as YAML ({describe(error)}): correct it.") from None
    if not isinstance(loaded, DictConfig) or not loaded:
        raise UserError(f"{typed} holds no settings: write a KEY: VALUE line for each.")
    content = cast(Config, OmegaConf.to_container(loaded))
    if "names" in content and not {"_target_", "defaults"} & set(content):
        remedy = "export the labels as VOC XML or COCO JSON, and name their folder with data.root=DIR"
        raise UserError(f"{typed} describes a YOLO data set, and is not a config of ours: {remedy}.")
    if "_target_" in content:
        groups = _groups_of(str(content["_target_"]))
        if groups and group not in groups:
            raise UserError(f"{typed} is a config of {groups[0]}, not of {group}: write {groups[0]}={file}.")
    elif "defaults" not in content and (default := _default_choice(group)):
        return default | content
    return content


def check_top_level(config: Config, unresolved: Config, known: Collection[str], required: Collection[str]) -> None:
    """Refuses a composed config that lacks a section, or whose YAML files have a key that nothing reads.

    Args:
        unresolved: What the YAML files give, with their interpolations. A key that one of those refers to is read.
        known: The top-level keys that the command's config may have.
        required: Those that it must have.
    """
    for key in unresolved:
        if key not in known and not re.search(rf"\$\{{\s*{re.escape(str(key))}\b", json.dumps(unresolved, default=str)):
            found = f"{key}, in your YAML file, is not a setting that anything here reads"
            raise UserError(f"{found}: {suggest(str(key), dict.fromkeys(known))}")
    for key in required:
        if key not in config:
            raise UserError(f"The config has no {key}, which this command needs: do not remove it.")
        if key in _SECTIONS and not isinstance(config[key], dict):
            raise UserError(f"{key} is a section of the config, not {config[key]!r}: write {key}.KEY=VALUE.")
        for name in _NEEDED.get(key, ()) if "optimizer" in required else ():
            if name not in config[key]:
                raise UserError(f"The config has no {key}.{name}, which a training needs: do not remove it.")


def _default_choice(group: str) -> Config | None:
    entries = [entry for entry in _read(_CONF / "train.yaml")["defaults"] if isinstance(entry, dict)]
    name = next((entry[group] for entry in entries if group in entry), None)
    return _read(_CONF / group / f"{name}.yaml") if name else None


def _groups_of(target: str) -> list[str]:
    """Returns the config groups that ship a choice with this class."""
    return [path.parent.name for path in _CONF.glob("*/*.yaml") if _read(path).get("_target_") == target]


def _read(path: Path) -> Any:
    return yaml.safe_load(path.read_bytes())
