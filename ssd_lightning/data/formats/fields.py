"""Lenient parsing of the fields that labelling tools write in different ways."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ssd_lightning import limits
from ssd_lightning.errors import UserError

# A zero-width space, a byte-order mark and end-of-file marks, none of which `str.split` takes for a space.
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\ufeff\0\x1a"))


def parse_class_name(name: object) -> str:
    """Returns the name without stray spaces, and with its accents in one Unicode form."""
    text = "" if name is None else str(name)
    words = text.translate(_INVISIBLE).split()
    return unicodedata.normalize("NFC", " ".join(words))


def require_class_name(name: object, path: str) -> str:
    """Returns a class name that the file at `path` states, and refuses one that is missing or garbled."""
    text = parse_class_name(name)
    if not 0 < len(text) <= limits.NAME_BYTES:
        raise UserError(f"{path} has a class whose name is missing or too long: give it one.")
    if "\ufffd" in text:
        raise UserError(f"{path} is not saved as Unicode, so the class {text!r} is garbled: save it as UTF-8.")
    return text


def parse_flag(flag: object) -> bool:
    """Returns whether a `difficult`, `ignore` or `iscrowd` field is set, however a tool spelt it."""
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def parse_positive(value: Any) -> float:
    """Returns an optional field as a number, or NaN if it is missing or is not a positive number."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return np.nan
    return number if 0 < number < 1e15 else np.nan


def parse_sizes(stated: Sequence[tuple[Any, Any]]) -> np.ndarray:
    """Returns the widths and heights [N, 2] as integers, with zeros for an image whose size is not stated."""
    sizes = np.array([(parse_positive(width), parse_positive(height)) for width, height in stated]).reshape(-1, 2)
    return np.where((sizes >= 1).all(axis=1, keepdims=True), sizes, 0).astype(int)
