"""Taking this machine's absolute paths out of what is sent elsewhere."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from ssd_lightning.config import without
from ssd_lightning.files import digest

if TYPE_CHECKING:  # which imports timm, and reports do without that
    from ssd_lightning.inference.checkpoint import Checkpoint

# In quotes a path may have spaces. Elsewhere it starts a word or a value, and ends before a space or punctuation.
_PATH_IN_TEXT = re.compile(r"""(?<=['"])/[^'"\n]+(?=['"])|(?<![^\s=,(\[{>'"])/[^\s,;:<>()\[\]{}'"]+""")


def redacted(value: Any) -> Any:
    """Returns a copy of plain data, with a short name in place of each absolute path in its strings.

    `/home/ann/sets/bccd` becomes `bccd#` and four digits of its hash, so that different paths stay different.
    """
    if isinstance(value, Mapping):
        return {redacted(key): redacted(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(entry) for entry in value]
    if not isinstance(value, str):
        return value
    if value.startswith("/") and os.path.exists(value):  # noqa: PTH110 (pathlib raises on some texts)
        return _short_name(value)
    return _PATH_IN_TEXT.sub(lambda match: _short_name(match[0]), value)


def without_paths(checkpoint: "Checkpoint") -> "Checkpoint":
    """Returns the same detector with no path in its config. Scoring it then takes a `data.root`."""
    config = without(checkpoint.config, "checkpoint", "data.root", "data.images", "data.annotations")
    return replace(checkpoint, config=redacted(config))


def _short_name(text: str) -> str:
    path = PurePosixPath(text)
    # Text that only looks like a path stays, such as Open Images' class /m/01g317.
    if not os.path.isdir(PurePosixPath(*path.parts[:2])):  # noqa: PTH112
        return text
    name = f"{path.parent.name}/{path.name}" if path.name == "best.ckpt" else path.name
    return f"{name}#{digest(text)[:4]}"
