"""Which images a checkpoint held out, and which it and its ancestors were trained on."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from ssd_lightning.config import build
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint, ModelMetadata


class SeenImages(TypedDict):
    """The arguments that keep a data module from validating on a checkpoint's training images."""

    held_out: list[int]
    trained_on: list[int]


def seen_images(metadata: ModelMetadata | None) -> SeenImages:
    """Returns what the checkpoint recorded. Format 1 has no `trained_on`, so that is worked out from its config."""
    if metadata is None:
        return SeenImages(held_out=[], trained_on=[])
    return SeenImages(held_out=metadata.held_out, trained_on=metadata.trained_on or _reconstructed(metadata, set()))


def _reconstructed(metadata: ModelMetadata, visited: set[str]) -> list[int]:
    """Returns the training images of the metadata's data set and of its ancestors, as far as their files still open."""
    images: list[int] = []
    parent = metadata.config.get("checkpoint")
    if isinstance(parent, str) and parent not in visited:
        with suppress(UserError):
            ancestor = Checkpoint.load(Path(parent))
            images = ancestor.trained_on or _reconstructed(ancestor, visited | {parent})
    data_config = metadata.for_evaluation()["data"]
    if "root" in data_config:  # published weights name no data set
        with suppress(UserError):
            images = build(data_config, "data", held_out=metadata.held_out, trained_on=images).catalog.trained_on()
    return images
