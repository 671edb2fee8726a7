"""Reads the arguments of the commands that compose no config."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ssd_lightning.composition.overrides import listed_values, not_a_setting
from ssd_lightning.config import unknown_key
from ssd_lightning.errors import UserError
from ssd_lightning.files import read_json


def split_folders(command: str, arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Returns the arguments that name sweeps, and those of the form KEY=VALUE."""
    folders = [text for text in arguments if "=" not in text or Path(text).is_dir()]
    if not folders:
        raise UserError(f"ssd {command} needs a sweep: name its folder, as in ssd {command} outputs/my-sweep.")
    return [*map(Path, folders)], [text for text in arguments if text not in folders]


def sweeps_and_choices(command: str, arguments: Sequence[str]) -> tuple[list[Path], Path | None, dict[str, list[str]]]:
    """Returns the sweeps that are named, `out`, and for each other key the values to keep."""
    folders, settings = split_folders(command, arguments)
    values = dict(map(_split_setting, settings))
    out = values.pop("out", None)
    return folders, Path(out) if out else None, {key: listed_values(key, text) for key, text in values.items()}


def take_options(arguments: Sequence[str], *keys: str) -> tuple[dict[str, str], list[str]]:
    """Returns the text that is given for each of these keys, and the other arguments."""
    taken = [text for text in arguments if "=" in text and text.lstrip("+").partition("=")[0] in keys]
    return dict(map(_split_setting, taken)), [text for text in arguments if text not in taken]


def _split_setting(argument: str) -> tuple[str, str]:
    key, _, value = argument.lstrip("+").partition("=")
    if not value:
        raise not_a_setting(argument)
    return key, re.sub(r"""^(['"])(.*)\1$""", r"\2", value)


def call_with_settings(command: Callable[..., int], arguments: Sequence[str]) -> int:
    """Calls `command` with each KEY=VALUE as a keyword argument, in text. Keys like `nms.iou` go in `nms_options`."""
    known = [name for name in inspect.signature(command).parameters if name != "nms_options"]
    options, nms_options = {}, {}
    for key, value in map(_split_setting, arguments):
        if key.startswith("nms."):
            nms_options[key.removeprefix("nms.")] = value
        elif key in known:
            options[key] = value
        else:
            raise unknown_key(key, [*known, "nms.score"])
    return command(**options, nms_options=nms_options)


def claim_out(out: Path, names: Sequence[str], metric: str) -> Path:
    """Returns `out`, unless writing `names` and `metrics.json` there would replace another command's files.

    Args:
        metric: A key that only this command writes to `metrics.json`.
    """
    out = out.expanduser().resolve()
    ours = (out / "metrics.json").exists() and metric in read_json(out / "metrics.json")
    if not ours and (taken := [name for name in (*names, "metrics.json", "run.json") if (out / name).exists()]):
        raise UserError(f"out={out} already has a {taken[0]}, which would be replaced: choose another out.")
    return out
