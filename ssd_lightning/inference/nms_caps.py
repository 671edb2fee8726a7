"""The default `nms.top` and `nms.candidates`, which grow with the most crowded image of the data."""

from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from ssd_lightning.config import Config
from ssd_lightning.data.records import Records
from ssd_lightning.evaluation.caps import detection_cap
from ssd_lightning.inference.checkpoint import ORDINARY_CAPS, ModelMetadata
from ssd_lightning.inference.choices import read_choice

_CANDIDATES_PER_DETECTION = ORDINARY_CAPS["candidates"] // ORDINARY_CAPS["top"]


def default_caps(splits: Iterable[Records], metadata: ModelMetadata | None) -> dict[str, int]:
    """Returns the caps that these splits call for. They are no lower than those of the checkpoint in use, if any."""
    most_objects = max(int(np.bincount(records.image).max(initial=0)) for records in splits)
    least = metadata.default_caps if metadata else ORDINARY_CAPS
    top = detection_cap(most_objects)
    return {"candidates": max(least["candidates"], _CANDIDATES_PER_DETECTION * top), "top": max(least["top"], top)}


def raised_caps(
    nms: Config, caps: dict[str, int], metadata: ModelMetadata | None, typed: Collection[str]
) -> dict[str, int]:
    """Returns those of `caps` that replace a lower default in `nms`.

    A value is kept if the user chose it: on this command line, in a config file, or when `metadata` was trained.
    """
    raised = {}
    for key, cap in caps.items():
        inherited = metadata is not None and nms.get(key) == metadata.config["nms"].get(key)
        default = metadata.default_caps[key] if metadata and inherited else ORDINARY_CAPS[key]
        if nms.get(key) == default and cap > default and f"nms.{key}" not in typed and "nms" not in typed:
            raised[key] = cap
    return raised


def nms_config(metadata: ModelMetadata, choice: str | Path | None) -> Config:
    """Returns the detector's own NMS config, or that of `choice` with the caps that the detector's data called for."""
    if choice is None:
        return metadata.config["nms"]
    chosen = read_choice("nms", choice)
    if "_target_" not in chosen:
        chosen = read_choice("nms", "greedy") | chosen
    return chosen | raised_caps(chosen, metadata.default_caps, None, ())
