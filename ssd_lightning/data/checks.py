"""Checking and repairing records, whichever reader they came from."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ssd_lightning import limits
from ssd_lightning.data.image_info import inspect_images
from ssd_lightning.data.images import SIDEWAYS_ORIENTATIONS, ImageHeader, read_image
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError, listing

UNREADABLE_IMAGES = "Unreadable images left out"
MISSING_IMAGES = "Labels left out, because their image is missing"
_MAX_FRACTION = 1.2  # rounding, and a box that runs past its image, take fractions a little past 1


class Problems:
    """Collects what was wrong with a data set, and was repaired or left out.

    Attributes:
        found: For each kind of problem, the file or name of each case, under a key that identifies the case.
    """

    def __init__(self) -> None:
        self.found: dict[str, dict[Hashable, str]] = defaultdict(dict)

    def add_images(self, problem: str, records: Records, indices: np.ndarray) -> None:
        """Adds a case for each image index, which may repeat. A case that another split has too counts once."""
        occurrences: Counter[int] = Counter()
        for index in indices.tolist():
            occurrences[index] += 1
            location = records.describe(index)
            self.found[problem][location, occurrences[index]] = location

    def add_names(self, problem: str, names: Iterable[str]) -> None:
        """Adds a case for each of these files or classes."""
        for name in names:
            self.found[problem][name] = name

    def notes(self) -> list[str]:
        """Returns a sentence for each kind of problem, with its count and its first few cases."""
        notes = []
        for problem, cases in self.found.items():
            names = dict.fromkeys(Path(name).name if Path(name).is_absolute() else name for name in cases.values())
            notes.append(f"{problem}: {len(cases):,} ({listing(names, 3)}).")
        return notes


def check_images(
    records: Records, index_key: object, need_images: bool, problems: Problems, boxes_are_fractions: bool = False
) -> Records:
    """Returns the records with their images' true sizes and hashes, and their boxes in pixels.

    Images that are missing or unreadable are left out if they are needed, or if their size is.
    """
    info = inspect_images(records.image_files.tolist(), index_key, decode=need_images)
    records = _with_true_sizes(records, info, problems)
    if boxes_are_fractions:
        # Rounding undoes that of the fractions, so that a box is the same as in a format that states pixels.
        records = replace(records, boxes=(records.boxes * np.tile(records.sizes, 2)[records.image]).round(2))
    records = replace(records, content_hashes=info["content_hash"], perceptual_hashes=info["perceptual_hash"])
    if not (need_images or boxes_are_fractions):
        return records

    missing = info["stamp"] == 0
    readable = info["readable"]
    if 2 * missing.sum() > len(records):
        raise missing_images_error(records.describe(int(missing.argmax())), int(missing.sum()), len(records))
    problems.add_images(MISSING_IMAGES, records, np.flatnonzero(missing))
    unreadable = [os.fsdecode(path) for path in records.image_files[~missing & ~readable]]
    if unreadable and not readable.any():
        try:
            read_image(Path(unreadable[0]))
        except UserError as error:  # which says why
            raise UserError(f"{error} No other image of its split can be read either.") from None
    problems.add_names(UNREADABLE_IMAGES, unreadable)
    return records.select_images(readable)


def missing_images_error(labels: str, count: int, total: int) -> UserError:
    return UserError(
        f"The image of {labels} is missing, as are {count:,} of {total:,}: restore them, or name their folder with "
        "data.images."
    )


def check_boxes(records: Records, problems: Problems) -> Records:
    """Returns the records with the boxes' corners in order and inside their image, and without unusable boxes."""
    finite = np.isfinite(records.boxes).all(axis=1)
    problem = "Objects dropped, because they have no box, polygon or mask of finite numbers"
    problems.add_images(problem, records, records.image[~finite])
    records = _without_fractions(records.select_objects(finite), problems)
    boxes = records.boxes
    image = records.image
    counts = np.bincount(image, minlength=1)
    if counts.max() > limits.BOXES:
        crowded = records.describe(int(counts.argmax()))
        raise UserError(f"{crowded} has {counts.max():,} boxes, past the limit of {limits.BOXES:,}: cut it into tiles.")

    top_left = np.minimum(boxes[:, :2], boxes[:, 2:])
    bottom_right = np.maximum(boxes[:, :2], boxes[:, 2:])
    swapped = (top_left != boxes[:, :2]).any(axis=1)
    image_size = np.where(records.sizes, records.sizes, np.inf)[image]
    # An overhang of one pixel only means that the tool counts pixels differently, so it is not reported.
    outside = ((top_left < -1) | (bottom_right > image_size + 1)).any(axis=1)
    top_left.clip(0, image_size, out=top_left)
    bottom_right.clip(0, image_size, out=bottom_right)
    sides = bottom_right - top_left
    usable = (sides > 0).all(axis=1)
    problems.add_images("Boxes whose corners were put in order", records, image[swapped & usable])
    problems.add_images("Boxes clipped to their image", records, image[outside & usable])
    problems.add_images("Empty boxes dropped", records, image[~usable])
    area = np.where(np.isnan(records.area), sides[:, 0] * sides[:, 1], records.area)
    return replace(records, boxes=np.hstack([top_left, bottom_right]), area=area).select_objects(usable)


def _without_fractions(records: Records, problems: Problems) -> Records:
    """Leaves out the images whose boxes are fractions where pixels are due, and refuses a split that most are."""
    small = records.boxes.max(axis=1) <= _MAX_FRACTION
    in_fractions = np.zeros(len(records), bool)
    in_fractions[records.image[small][(records.boxes[small] % 1).any(axis=1)]] = True
    if not in_fractions.any():
        return records
    in_fractions[records.image[~small]] = False
    if 2 * small.sum() > len(small) and in_fractions.any():
        first = records.describe(int(in_fractions.argmax()))
        raise UserError(f"The boxes of {first} and most others are fractions of the image: export them in pixels.")
    problem = "Images left out, because their boxes are fractions and not pixels"
    problems.add_images(problem, records, np.flatnonzero(in_fractions))
    return records.select_images(~in_fractions)


def join_repeated_images(records: Records, problems: Problems) -> Records:
    """Returns the records with each image file once, holding the objects of all the entries that name it."""
    _, first, inverse = np.unique(records.image_files, return_index=True, return_inverse=True)
    own_index = np.arange(len(records))
    joined_index = np.where(records.image_files == b"", own_index, first[inverse])
    repeated = joined_index != own_index
    if not repeated.any():
        return records
    problems.add_images("Entries joined with an earlier one for the same image file", records, np.flatnonzero(repeated))
    image = joined_index[records.image]
    # An object that several entries repeat counts once.
    objects = np.column_stack([image, records.labels, records.boxes])
    _, first_object, same_object = np.unique(objects, axis=0, return_index=True, return_inverse=True)
    rows = np.flatnonzero(records.image == records.image[first_object[same_object]])
    return replace(records, image=image).take_objects(rows[image[rows].argsort(stable=True)]).select_images(~repeated)


def _with_true_sizes(records: Records, info: np.ndarray, problems: Problems) -> Records:
    """Returns the records with each image's upright size. Boxes drawn without its EXIF rotation are rotated too."""
    stated = records.sizes
    stored = info["size"]
    sideways = np.isin(info["orientation"], SIDEWAYS_ORIENTATIONS)
    upright = np.where(sideways[:, None], stored[:, ::-1], stored)
    wrong_size = info["readable"] & stated.any(axis=1) & (stated != upright).any(axis=1)
    rotation_ignored = wrong_size & sideways & (stated == stored).all(axis=1)
    to_rotate = np.flatnonzero(rotation_ignored)
    boxes = records.boxes.copy() if len(to_rotate) else records.boxes
    for index in to_rotate.tolist():
        rows = records.object_rows(index)
        boxes[rows] = ImageHeader(tuple(stored[index]), info["orientation"][index]).upright_boxes(boxes[rows])
    problems.add_images("Images whose boxes were turned to follow their EXIF rotation", records, to_rotate)
    resized = np.flatnonzero(wrong_size & ~rotation_ignored)
    problems.add_images("Stated sizes replaced by the image's own", records, resized)
    return replace(records, sizes=np.where(info["readable"][:, None], upright, stated), boxes=boxes)
