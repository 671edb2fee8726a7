"""Turns a run's config into the name and the columns that it has in W&B's table of runs."""

import math
from typing import Any

from ssd_lightning.config import REPLICATE_KEYS, label, leaves, short_keys, without
from ssd_lightning.files import digest
from ssd_lightning.runs.folder import Run
from ssd_lightning.runs.loggers import axis_name
from ssd_lightning.runs.provenance import NO_EFFECT
from ssd_lightning.runs.redaction import redacted


def short_name(swept: dict[str, Any]) -> str:
    """Returns a name such as `k=4 threshold=0.5`."""
    keys = short_keys(swept)
    return " ".join(f"{keys[key]}={label(value)}" for key, value in redacted(swept).items())


def columns(run: Run) -> dict[str, Any]:
    """Returns the config by dotted key. A list cannot be an axis, so it becomes a label, with numbers beside it.

    The workspace reads two more entries: `variant`, which its seeds share, and the typed values in `swept`.
    """
    flat = {}
    for key, value in redacted(dict(leaves(run.config)) | run.swept).items():
        flat[key] = label(value) if isinstance(value, list) else value
        if isinstance(value, list) and (numbers := _as_numbers(value)):
            flat |= {f"{key}_count": len(numbers), f"{key}_min": min(numbers), f"{key}_max": max(numbers)}
    # A later command may add runs with the same swept values and other settings, which are other variants.
    settings = digest(without(run.config, *REPLICATE_KEYS, *NO_EFFECT), run.provenance.code)[:4]
    name = short_name({key: value for key, value in run.swept.items() if key not in REPLICATE_KEYS})
    swept = {axis_name(key): flat[key] for key in (*run.swept, *(run.typed or ())) if key in flat}
    return flat | {"variant": f"{name or run.sweep} #{settings}", "swept": swept}


def _as_numbers(entries: list[Any]) -> list[float]:
    """Returns a number for each entry, or none. A grid of [rows, columns] counts as the square of as many cells."""
    lists = [entry if isinstance(entry, list) else [entry] for entry in entries]
    if not all(each and all(isinstance(number, int | float) for number in each) for each in lists):
        return []
    return [each[0] if len(each) == 1 else round(abs(math.prod(each)) ** (1 / len(each)), 3) for each in lists]
