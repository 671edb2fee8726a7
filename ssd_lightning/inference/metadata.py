"""The metadata in an exported file, and the part that stays on the machine that exported it.

An ONNX file is handed to others, so it holds only what is needed to run and score it. The training data's
folders and the hashes of its images are kept in the user's cache folder under the file's hash.
"""

import json
from pathlib import Path
from typing import Any

import xxhash

from ssd_lightning.config import Config
from ssd_lightning.files import cache_folder, read_json, write_json
from ssd_lightning.inference.checkpoint import FORMAT, ModelMetadata

METADATA = "ssd_lightning"
# The input's size and tiling, and the keys that select the same classes and validation images in a copy of the data.
_PUBLIC_DATA_KEYS = (
    *("_target_", "size", "tile", "tile_overlap", "train", "val", "test", "holdout", "seed"),
    *("keep", "drop", "merge", "case_sensitive"),
)


def public_metadata(metadata: ModelMetadata, nms_config: Config) -> dict[str, str]:
    """Returns the metadata that goes into the file."""
    config: dict[str, Any] = {part: {} for part in metadata.for_evaluation()}
    config["trainer"] = {"precision": "32-true"}
    config["seed"] = metadata.config["seed"]
    config["data"] = {key: value for key, value in metadata.config["data"].items() if key in _PUBLIC_DATA_KEYS}
    config["nms"] = nms_config
    description = {
        "format": FORMAT,
        "config": config,
        "categories": metadata.categories,
        "score": metadata.score,
        "held_out": metadata.held_out,
        "default_caps": metadata.default_caps,
    }
    return {"names": json.dumps(list(metadata.categories)), METADATA: json.dumps(description)}


def keep_private_metadata(model: bytes, metadata: ModelMetadata) -> None:
    """Records on this machine which data the exported `model` was trained on."""
    write_json(_record_of(model), {"data": metadata.for_evaluation()["data"], "trained_on": metadata.trained_on})


def read_description(model: bytes, metadata: dict[str, str]) -> dict[str, Any]:
    """Returns the file's format and its `ModelMetadata`'s fields, with the private ones if this machine exported it."""
    description = json.loads(metadata[METADATA])
    if (record := _record_of(model)).exists():
        private = read_json(record)
        description["config"]["data"], description["trained_on"] = private["data"], private["trained_on"]
    return description


def _record_of(model: bytes) -> Path:
    return cache_folder() / "exports" / f"{xxhash.xxh3_128_hexdigest(model)}.json"
