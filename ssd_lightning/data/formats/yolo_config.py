"""The files that describe a YOLO data set: `data.yaml`, Darknet's `obj.data`, and lists of class names."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ssd_lightning import limits
from ssd_lightning.data.formats.fields import require_class_name
from ssd_lightning.data.formats.label_files import as_text, read_bytes, read_lines
from ssd_lightning.data.formats.reader import LabelCandidates
from ssd_lightning.data.layout import folder_of, split_in_name
from ssd_lightning.errors import UserError, listing

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_USUAL_CONFIG_STEMS = ("data", "dataset", "obj")
_NAMES_KEY = re.compile(r"""(^|[\r{,])\s*["']?(names|nc)["']?\s*[:=]""", re.MULTILINE | re.IGNORECASE)
_NAMES_TEXT_FILES = ("classes.txt", "labels.txt", "names.txt", "class_names.txt", "classes.names.txt", "obj.names.txt")
_NO_VALUE = ("", "~", "null", "none")


@dataclass(frozen=True)
class YOLOConfig:
    """What a `data.yaml` or an `obj.data` says. Nothing else in it is used, and its `download` script is never run.

    Attributes:
        base: Its `path`, from which the splits' paths start.
        splits: The folders or lists of images that it states for each split.
        names: The name of each class number, if it lists them.
        names_file: The file that lists them, if it names one.
    """

    path: str
    base: str
    splits: dict[str, list[str]]
    names: dict[int, str]
    names_file: str
    has_keypoints: bool


def find_config(candidates: LabelCandidates) -> YOLOConfig | None:
    """Returns the config that was named, or else the one nearest to the top of the labels' folder or of the root."""
    if candidates.path.is_file():
        return _read_config(str(candidates.path))
    for files in (candidates.files, candidates.root_files):
        paths = [path for suffix in CONFIG_SUFFIXES for path in files[suffix] if _is_config(path)]
        if not paths:
            continue
        ranks = {path: (path.count(os.sep), Path(path).stem.lower() not in _USUAL_CONFIG_STEMS) for path in paths}
        nearest = [path for path in paths if ranks[path] == min(ranks.values())]
        first, *others = map(_read_config, nearest)
        if any(folder_of(other.path) != folder_of(first.path) or _disagree(first, other) for other in others):
            raise UserError(f"The data set could be that of {listing(nearest)}: name one of them with data.root.")
        return first
    return None


class ClassNames:
    """Finds the names of the class numbers: in the config, or else in the list of names nearest to the labels."""

    def __init__(self, config: YOLOConfig | None, candidates: LabelCandidates) -> None:
        self._config = config
        self._read = cache(_read_names_file)
        stated = config.names_file.replace("\\", "/").rpartition("/")[2] if config else ""
        paths: list[str] = []
        for files in (candidates.files, candidates.root_files):
            paths += files[".names"] + files[".labels"]
            paths += [
                path
                for path in files[".txt"]
                if path.rpartition(os.sep)[2].lower() in (*_NAMES_TEXT_FILES, stated.lower())
            ]
        paths = list(dict.fromkeys(paths))
        self._paths = [path for path in paths if Path(path).name == stated] or paths

    def for_folder(self, folder: str) -> tuple[str, dict[int, str]]:
        """Returns the file that names the classes of a folder's labels, and its names. Both may be empty."""
        if self._config and self._config.names:
            return self._config.path, self._config.names
        if not self._paths:
            return "", {}

        def distance(path: str) -> tuple[int, int]:
            return -len(os.path.commonpath([folder, folder_of(path)])), path.count(os.sep)

        least = min(map(distance, self._paths))
        first, *others = nearest = [path for path in self._paths if distance(path) == least]
        if any(self._read(other) != self._read(first) for other in others):
            raise UserError(
                f"The classes of {folder} could be those of {listing(nearest)}: keep one, or list them under names "
                "in a data.yaml."
            )
        return first, self._read(first)


def _is_config(path: str) -> bool:
    return Path(path).name.lower() == "data.yaml" or bool(_NAMES_KEY.search(_read_text(path)))


def _disagree(first: YOLOConfig, second: YOLOConfig) -> bool:
    """A set that was exported for two trainers has a `data.yaml` and an `obj.data`, of which the first is read."""
    if second.path.lower().endswith(".data") and not first.path.lower().endswith(".data"):
        return False
    return (first.splits, first.names, first.names_file) != (second.splits, second.names, second.names_file)


def _read_text(path: str) -> str:
    return as_text(read_bytes(path, limits.LABEL_BYTES))


def _read_config(path: str) -> YOLOConfig:
    text = _read_text(path).rstrip("\0\x1a")
    entries: Any
    if path.lower().endswith(".data"):
        entries = dict(line.partition("=")[::2] for line in text.splitlines())
    else:
        try:
            # This loader builds nothing but text, lists and maps, so classes called `no` or `007` keep their names.
            entries = yaml.load(text.replace("\t", "  ").replace("\u00a0", " "), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            reason = " ".join(re.sub(r'in "<unicode string>", (.*):\n.*\n.*', r"on \1", str(error)).split())
            raise UserError(f"{path} cannot be read as YAML ({reason}): correct it.") from None
    if not isinstance(entries, dict):
        raise UserError(f"{path} does not describe a YOLO data set: give it the keys train, val and names.")
    entries = {key.strip().lower(): value for key, value in entries.items()}

    splits: dict[str, list[str]] = {}
    for key, value in entries.items():
        if (split := split_in_name(key, exactly=True)) and (stated := _paths(value, key, path)):
            splits.setdefault(split, []).extend(stated)
    names = entries.get("names", "")
    names_file = names.strip() if isinstance(names, str) else ""
    if names_file.lower() not in _NO_VALUE and not re.search(r"\.(names|labels|txt)$", names_file, re.IGNORECASE):
        raise UserError(f"{path} has names: {names_file[:60]}, which is no list: write them like names: [cat, dog].")
    base = "".join(_paths(entries.get("path", ""), "path", path)[:1])
    return YOLOConfig(path, base, splits, _parse_names(names, path), names_file, "kpt_shape" in entries)


def _paths(value: Any, key: str, config_path: str) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise UserError(f"{config_path} should have a path or a list of paths under {key}: correct it.")
    return [each.strip() for each in values if each.strip().lower() not in _NO_VALUE]


def _parse_names(names: Any, path: str) -> dict[int, str]:
    if isinstance(names, str):
        return {}
    if isinstance(names, list) and all(isinstance(name, dict) for name in names):  # a map whose lines begin with dashes
        names = {number: name for entry in names for number, name in entry.items()}
    numbered = list(names.items() if isinstance(names, dict) else enumerate(names))
    if not all(str(number).isdecimal() and isinstance(name, str) for number, name in numbered):
        raise UserError(f"{path} should have a list under names, or a name for each class number: correct it.")
    return dict(sorted((int(number), require_class_name(name, path)) for number, name in numbered))


def _read_names_file(path: str) -> dict[int, str]:
    return {number: require_class_name(line, path) for number, line in enumerate(read_lines(path))}
