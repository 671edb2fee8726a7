"""From what the user typed to overrides that Hydra accepts."""

import re
from collections.abc import Collection
from pathlib import Path

from ssd_lightning.cli.arguments import not_a_setting
from ssd_lightning.errors import UserError

_PATH_KEYS = ("out", "checkpoint", "detections", "image", "data.root", "data.images", "data.annotations")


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
        if value != "null" and not re.fullmatch(r"""(['"]).*\1""", value):
            several = sweeping and name != "out" and not Path(value).exists()
            value = ",".join(map(quoted, value.split(",") if several else [value]))
    return f"++{name}={value}"


def quoted(text: str) -> str:
    """So that Hydra's grammar and OmegaConf's interpolation both leave it as it is."""
    text = re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + ("\\'" if found[2] else ""), text) + "'"
