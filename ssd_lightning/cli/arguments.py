"""What the commands share in reading their arguments and in printing."""

import inspect
import re
import secrets
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from yaml import YAMLError

from ssd_lightning.config import label, unknown_key
from ssd_lightning.errors import UserError
from ssd_lightning.files import read_json


def split_folders(command: str, arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The arguments that name sweeps, and the KEY=VALUE ones."""
    folders = [text for text in arguments if "=" not in text or Path(text).is_dir()]
    if not folders:
        raise UserError(f"ssd {command} needs a sweep: name its folder, as in ssd {command} outputs/my-sweep.")
    return [*map(Path, folders)], [text for text in arguments if text not in folders]


def sweeps_and_choices(command: str, arguments: Sequence[str]) -> tuple[list[Path], Path | None, dict[str, list[str]]]:
    """The sweeps that are named, `out`, and for each other key the values to keep."""
    folders, settings = split_folders(command, arguments)
    values = dict(map(setting, settings))
    out = values.pop("out", None)
    return folders, Path(out) if out else None, {key: _listed(key, text) for key, text in values.items()}


def _listed(key: str, text: str) -> list[str]:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return [label(value) for value in OmegaConf.to_container(OmegaConf.create(f"[{text}]")) or []]
    except (YAMLError, OmegaConfBaseException):
        raise UserError(f"{key}={text} cannot be parsed: write the values as they were swept.") from None


def setting(argument: str) -> tuple[str, str]:
    key, _, value = argument.lstrip("+").partition("=")
    if not value:
        raise not_a_setting(argument)
    return key, re.sub(r"""^(['"])(.*)\1$""", r"\2", value)


def not_a_setting(argument: str) -> UserError:
    return UserError(f"{argument!r} is not a setting: write it as KEY=VALUE, with no spaces around the sign.")


def call(command: Callable[..., int], arguments: Sequence[str]) -> int:
    """With KEY=VALUE arguments as its own, as text. Those like `nms.iou` go into a dict."""
    parameters, settings = inspect.signature(command).parameters, dict[str, Any]()
    for key, value in map(setting, arguments):
        name, dot, rest = key.partition(".")
        if name not in parameters or bool(dot) != (name == "nms"):
            raise unknown_key(key, [known.replace("nms", "nms.score") for known in parameters])
        settings[name] = settings.get(name, {}) | {rest: value} if dot else value
    return command(**settings)


def claim(out: Path, names: Sequence[str], figure: str) -> Path:
    """A folder to write `names` and `metrics.json` in, which has them only from a command that gives this figure."""
    out = out.expanduser().resolve()
    ours = (out / "metrics.json").exists() and figure in read_json(out / "metrics.json")
    if not ours and (taken := [name for name in (*names, "metrics.json", "run.json") if (out / name).exists()]):
        raise UserError(f"out={out} already has a {taken[0]}, which would be replaced: choose another out.")
    return out


def new_out() -> Path:
    return Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")


def console() -> Console:
    """A file or a pipe gets lines that are long enough for any table."""
    return Console(
        width=None if sys.stdout.isatty() else 200, markup=False, highlight=False, soft_wrap=True, emoji=False
    )
