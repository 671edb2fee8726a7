"""Turns what the user typed into overrides that Hydra accepts, and checks the sweeps among them."""

import json
import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import cast

import yaml
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, ValueType
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ssd_lightning import limits
from ssd_lightning.composition.combinations import too_many_variants
from ssd_lightning.config import label
from ssd_lightning.errors import UserError, listing

FILE_PREFIX = "file-"  # of the choices that stand for a YAML file given by its path
_PATH_KEYS = (
    *("out", "checkpoint", "teacher", "unlabelled", "detections", "image"),
    *("data.root", "data.images", "data.annotations"),
)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_QUOTED_OR_BARE_TEXT = re.compile(rf"""{_QUOTED}|[^\s,\[\](){{}}'"](?:[^,\[\](){{}}'"]*[^\s,\[\](){{}}'"])?""")
_QUOTED_KEY = re.compile(rf"[{{,]\s*(?:{_QUOTED})\s*:")


def for_hydra(argument: str, groups: Collection[str], sweeping: bool) -> str:
    """Quotes paths, and lets every value through as `++key=value`.

    Hydra would refuse a key that its YAML lacks. We check keys against the constructors instead, for each variant.
    """
    key, equals, value = argument.partition("=")
    name = key.lstrip("+")
    if argument.startswith("~") or name.startswith("hydra"):
        return argument
    if not equals:
        raise not_a_setting(argument)
    if name.partition("@")[0] in groups:
        return argument.lstrip("+") if name == "experiment" else argument
    if name in _PATH_KEYS:
        if not value:
            raise UserError(f"{name}= has no path: give it one.")
        if not re.fullmatch(r"""(['"]).*\1""", value):
            several = sweeping and name != "out" and not Path(value).exists()
            paths = value.split(",") if several else [value]
            value = ",".join(path if path == "null" else quoted(path) for path in paths)
    elif value.startswith("{") and (not value.isascii() or _QUOTED_KEY.search(value)):
        value = _with_any_keys(name, value)
    elif not value.isascii() and "${" not in value:  # Hydra's grammar takes letters such as é only in quotes
        value = _QUOTED_OR_BARE_TEXT.sub(lambda text: _quoted_if_needed(text[0]), value)
    return f"++{name}={value}"


def _quoted_if_needed(text: str) -> str:
    return text if text.isascii() or text[0] in "'\"" else quoted(text)


def _with_any_keys(name: str, value: str) -> str:
    """Returns maps of text as interpolations that build them, since Hydra's grammar has only ASCII words for keys."""
    try:
        maps = yaml.load(f"[{value}]", yaml.BaseLoader)
    except yaml.YAMLError:
        raise UserError(f"{name}={value} cannot be parsed: write it like {{new:[old,other]}}.") from None

    def escape(found: re.Match[str]) -> str:
        return f"\\u{ord(found[0][-1]):04x}"

    # With these signs written as JSON's escapes, nothing in the text means anything to OmegaConf.
    texts = [re.sub(r"""\\[\\"]|['$]""", escape, json.dumps(each, ensure_ascii=False)) for each in maps]
    return ",".join("\"${oc.create:'" + text.replace('"', '\\"') + "'}\"" for text in texts)


def quoted(text: str) -> str:
    """Returns the text in quotes, so that Hydra's grammar and OmegaConf's interpolation both leave it as it is."""
    text = re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text) + "'"


def not_a_setting(argument: str) -> UserError:
    return UserError(f"{argument!r} is not a setting: write it as KEY=VALUE, with no spaces around the sign.")


def listed_values(key: str, text: str) -> list[str]:
    """Returns the comma-separated values in `text`, each as a sweep's table shows it."""
    try:
        return [label(value) for value in OmegaConf.to_container(OmegaConf.create(f"[{text}]")) or []]
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UserError(f"{key}={text} cannot be parsed: write the values as they were swept.") from None


def check_sweep(override: Override) -> None:
    """Refuses a sweep that gives its key no value, under any sweeper."""
    text = _as_typed(override)
    if override.is_range_sweep():
        start, stop, step = _bounds(override)
        if not step or not all(map(math.isfinite, (start, stop, step))):
            raise UserError(f"{text} never ends: write range(START,STOP,STEP) with finite numbers and a nonzero step.")
        if (stop - start) / step <= 0:
            remedy = "write range(START,STOP), which leaves STOP out, with a negative step to count down"
            raise UserError(f"{text} has no values, so nothing would run: {remedy}.")
    elif isinstance(interval := override.value(), IntervalSweep):
        low, high = interval.start or 0, interval.end or 0
        if not low <= high or ("log" in interval.tags and low <= 0):
            raise UserError(f"{text} has no values: write interval(LOW,HIGH), with LOW above 0 on a log scale.")
    elif override.value_type == ValueType.GLOB_CHOICE_SWEEP and not _glob_matches(override):
        assert override.config_loader
        if choices := named_choices(override.config_loader.get_group_options(override.key_or_group)):
            raise UserError(f"{text} matches no choice, so nothing would run: choose from {listing(choices, 20)}.")
        raise UserError(f"{text} is for a config group, and {override.key_or_group} is not one: list its values.")


def without_glob(override: Override) -> str:
    """Returns the override's text, with a glob spelt out as a choice, which every sweeper takes."""
    if override.value_type != ValueType.GLOB_CHOICE_SWEEP:
        return str(override.input_line)
    return f"{override.get_key_element()}=choice({','.join(_glob_matches(override))})"


def named_choices(options: Iterable[str]) -> list[str]:
    """Leaves out the choices that stand for files given by their path."""
    return [option for option in options if not option.startswith(FILE_PREFIX)]


def check_grid(overrides: Iterable[Override]) -> None:
    """Refuses a key whose values cannot be spelt out, or are too many. The last override of a key counts."""
    sweeps = [each for each in {each.key_or_group: each for each in overrides}.values() if each.is_sweep_override()]
    for override in sweeps:
        if not override.is_discrete_sweep():
            remedy = "list them, write range(START,STOP,STEP), or search it with hydra/sweeper=optuna"
            raise UserError(f"{_as_typed(override)} has no list of values for a grid to go through: {remedy}.")
        if _count(override) > limits.VARIANTS:
            raise too_many_variants()


def _glob_matches(override: Override) -> list[str]:
    return named_choices(override.sweep_string_iterator())


def _count(override: Override) -> int:
    if override.is_range_sweep():  # without spelling it out, which a shuffled one would do at once
        start, stop, step = _bounds(override)
        return math.ceil(min((stop - start) / step, limits.VARIANTS + 1))
    return len(list(override.sweep_iterator()))


def _bounds(override: Override) -> tuple[float, float, float]:
    sweep = cast(RangeSweep, override.value())
    return sweep.start or 0, sweep.stop or 0, sweep.step


def _as_typed(override: Override) -> str:
    return str(override.input_line).lstrip("+")
