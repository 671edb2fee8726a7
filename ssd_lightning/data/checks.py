"""The one place where records are checked and repaired, whichever reader they came from."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ssd_lightning import limits
from ssd_lightning.data.image_info import probe
from ssd_lightning.data.images import SIDEWAYS, Header
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError, listing

UNREADABLE = "Unreadable images left out"


class Problems:
    """What was wrong with a data set, and was repaired or left out: for each kind, the file of each case."""

    def __init__(self) -> None:
        self.found: dict[str, dict[Any, str]] = defaultdict(dict)

    def add(self, what: str, records: Records, images: np.ndarray) -> None:
        """A case for each of these places. One that is met again, in another split, counts once."""
        seen: dict[int, int] = defaultdict(int)
        for place in images.tolist():
            seen[place] += 1
            self.found[what][records.where(place), seen[place]] = records.where(place)

    def name(self, what: str, files: Iterable[str]) -> None:
        for file in files:
            self.found[what][file] = file

    def notes(self) -> list[str]:
        notes = []
        for what, cases in self.found.items():
            files = dict.fromkeys(Path(file).name if Path(file).is_absolute() else file for file in cases.values())
            notes.append(f"{what}: {len(cases):,} ({listing(files, 3)}).")
        return notes


def checked_images(records: Records, place: Any, need_images: bool, problems: Problems) -> Records:
    """With the sizes that the files have. Where images are needed, without those that are missing or unreadable."""
    facts, stated, boxes = probe(records.files.tolist(), place, need_images), records.sizes, records.boxes
    sideways, readable = np.isin(facts["orientation"], SIDEWAYS), facts["readable"]
    upright = np.where(sideways[:, None], facts["size"][:, ::-1], facts["size"])
    differs = readable & stated.any(axis=1) & (stated != upright).any(axis=1)
    ignored_rotation = differs & sideways & (stated == facts["size"]).all(axis=1)
    if ignored_rotation.any():
        boxes = boxes.copy()
        for image in np.flatnonzero(ignored_rotation):
            rows = slice(*records.image.searchsorted([image, image + 1]))
            boxes[rows] = Header(tuple(facts["size"][image]), facts["orientation"][image]).upright(boxes[rows])
    problems.add("Boxes turned with their photo's EXIF rotation, in images", records, np.flatnonzero(ignored_rotation))
    problems.add("Stated sizes replaced by the image's own", records, np.flatnonzero(differs & ~ignored_rotation))
    records = replace(
        records,
        sizes=np.where(readable[:, None], upright, stated),
        boxes=boxes,
        contents=facts["content"],
        perceptual_hashes=facts["perceptual_hash"],
    )
    if not need_images:
        return records
    missing = facts["stamp"] == 0
    if 2 * missing.sum() > len(records):
        first = records.where(int(missing.argmax()))
        remedy = "restore them, or name their folder with data.images"
        raise UserError(f"The image of {first} is missing, as are {missing.sum():,} of {len(records):,}: {remedy}.")
    problems.add("Labels left out, because their image is missing", records, np.flatnonzero(missing))
    broken = [*map(os.fsdecode, records.files[~missing & ~readable])]
    if broken and not readable.any():
        raise UserError(f"{Path(broken[0])} cannot be read as an image, nor can any of its split: replace them.")
    problems.name(UNREADABLE, broken)
    return records.of_images(readable)


def checked_boxes(records: Records, problems: Problems) -> Records:
    """With corners in order and inside their image, and without empty boxes."""
    boxes, image = records.boxes, records.image
    if len(wrong := image[~np.isfinite(boxes).all(axis=1)]):
        raise UserError(f"{records.where(wrong[0])} has a box that is not four numbers: correct it.")
    if (counts := np.bincount(image, minlength=1)).max() > limits.BOXES:
        crowded = records.where(int(counts.argmax()))
        raise UserError(f"{crowded} has {counts.max():,} boxes, past the limit of {limits.BOXES:,}: cut it into tiles.")
    if len(boxes) and 0 < boxes.max() <= 1 and (boxes % 1).any():
        raise UserError(f"The boxes of {records.where(image[0])} and the rest are fractions: export them in pixels.")
    start, end = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    swapped, size = (start != boxes[:, :2]).any(axis=1), np.where(records.sizes, records.sizes, np.inf)[image]
    outside = ((start < -1) | (end > size + 1)).any(axis=1)  # one pixel is only another way of counting
    sides = end.clip(0, size, out=end) - start.clip(0, size, out=start)
    usable = (sides > 0).all(axis=1)
    problems.add("Boxes whose corners were put in order", records, image[swapped & usable])
    problems.add("Boxes clipped to their image", records, image[outside & usable])
    problems.add("Empty boxes dropped", records, image[~usable])
    area = np.where(np.isnan(records.area), sides[:, 0] * sides[:, 1], records.area)
    return replace(records, boxes=np.hstack([start, end]), area=area).of_objects(usable)
