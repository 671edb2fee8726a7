"""Writes the `ssd train` command that suits a data set, for `ssd data` and `ssd train` to print."""

import inspect
import re
import shlex
from typing import Any

from ssd_lightning.analysis.advice import Advice
from ssd_lightning.composition.overrides import quoted
from ssd_lightning.config import Config, label
from ssd_lightning.data import Catalog

_NOT_REPEATED = ("download", "archives", "fold")  # the files are there by now, and a sweep trains every fold
_PLAIN_TEXT = re.compile(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z/][\w./-]*", re.ASCII)
_SIGN = re.compile(r"[\\()\[\]{}:=, \t]")


def training_command(data: Config, advice: Advice) -> str:
    """Returns a line for a shell, which trains on the images and classes of the `data` config as advised."""
    settings = {
        f"data.{name}": data[name]
        for name, parameter in inspect.signature(Catalog).parameters.items()
        if name in data and name not in _NOT_REPEATED and data[name] != parameter.default and data[name] != []
    }
    overrides = [f"{key}={as_typed(value)}" for key, value in (settings | advice.settings).items()]
    return shlex.join(["ssd", "train", *(["-m"] if data.get("folds") else []), *overrides])


def as_typed(value: Any) -> str:
    """Returns a value in Hydra's grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, dict):  # whose keys cannot be quoted
        entries = (_SIGN.sub(r"\\\g<0>", str(key)) + ":" + as_typed(each) for key, each in value.items())
        return "{" + ",".join(entries) + "}"
    return quoted(value) if isinstance(value, str) and not _PLAIN_TEXT.fullmatch(value) else label(value)
