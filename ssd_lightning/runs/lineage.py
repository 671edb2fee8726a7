"""Which images a checkpoint held out, and which it and its ancestors were trained on."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from ssd_lightning.errors import UserError
from ssd_lightning.runs.checkpoint import Card, Checkpoint
from ssd_lightning.runs.config import build


class SeenImages(TypedDict):
    """The arguments that keep a data module from validating on a checkpoint's training images."""

    held_out: list[int]
    trained_on: list[int]


def seen_images(card: Card | None) -> SeenImages:
    """Returns what the checkpoint recorded. Format 1 has no `trained_on`, so that is worked out from its config."""
    if card is None:
        return SeenImages(held_out=[], trained_on=[])
    return SeenImages(held_out=card.held_out, trained_on=card.trained_on or _reconstructed(card, set()))


def _reconstructed(card: Card, visited: set[str]) -> list[int]:
    """Returns the training images of the card's data set and of its ancestors, as far as their files still open."""
    images: list[int] = []
    parent = card.config.get("checkpoint")
    if isinstance(parent, str) and parent not in visited:
        with suppress(UserError):
            ancestor = Checkpoint.load(Path(parent))
            images = ancestor.trained_on or _reconstructed(ancestor, visited | {parent})
    settings = card.for_evaluation()["data"]
    if "root" in settings:  # published weights name no data set
        with suppress(UserError):
            images = build(settings, "data", held_out=card.held_out, trained_on=images).catalog.trained_on()
    return images
