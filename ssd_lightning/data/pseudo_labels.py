"""Training images that a teacher detector has labelled (data distillation, Radosavovic et al., 2018)."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from ssd_lightning.data.checks import Problems, check_images
from ssd_lightning.data.groups import ImageGroups, copy_pairs, user_group_pairs
from ssd_lightning.data.layout import files_by_suffix
from ssd_lightning.data.near_duplicates import looks_like_any, near_duplicate_pairs
from ssd_lightning.data.records import Records, concatenate, text_column
from ssd_lightning.errors import UserError, listing


@runtime_checkable
class PseudoLabeller(Protocol):
    """What a data set needs of `inference.teacher.Teacher`, which labels the images of a folder.

    Attributes:
        classes: The classes that it knows.
        trained_on: The hashes of the images that it was trained on.
    """

    folder: Path
    classes: list[str]
    trained_on: list[int]

    def label(self, images: Records) -> Records:
        """Returns the images with the objects that it finds."""


def class_renames(teacher: PseudoLabeller, classes: Sequence[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Returns the data set's class for each of the teacher's that it has. `renames` are those of its own labels."""
    known = {name.casefold(): new for name, new in renames.items()} | {name.casefold(): name for name in classes}
    exact = dict(renames) | {name: name for name in classes}
    found = {name: exact.get(name, known[name.casefold()]) for name in teacher.classes if name.casefold() in known}
    if unknown := [name for name in classes if name not in found.values()]:
        raise UserError(
            f"The teacher does not know {listing(unknown)}, so those objects would be learnt as background: "
            "train a teacher on this data set first."
        )
    return found


def unlabelled_images(folder: Path, in_use: Records, problems: Problems) -> Records:
    """Returns the folder's images, once each, except the files that are `in_use`."""
    images = _read_folder(folder, problems)
    _, first_occurrences = np.unique(images.content_hashes, return_index=True)
    is_first = np.isin(np.arange(len(images)), first_occurrences)
    return images.select_images(is_first & ~np.isin(images.content_hashes, in_use.content_hashes))


def trainable_images(
    labelled: Records, train: Records, scored: Records, group_by: str | None, problems: Problems
) -> Records:
    """Returns those of the teacher's images that have objects, and are not related to a `scored` image.

    Where the teacher has found nothing, it has probably missed something.
    """
    if not len(labelled):
        return labelled
    both = concatenate([labelled, scored])
    copies = copy_pairs(both, both.content_hashes)
    near_duplicates = near_duplicate_pairs(both, (labelled.image_files[0], "near-duplicates"))
    groups = ImageGroups(len(both), copies, user_group_pairs(both, group_by, problems), near_duplicates)
    leaked = groups.with_near_duplicates(np.arange(len(both)) >= len(labelled))[: len(labelled)]
    # A copy may have other objects, since the teacher errs. So looks alone count too, except where they do not even
    # tell a scored image from the training images, as with a fixed camera.
    leaked |= looks_like_any(labelled, scored.select_images(~looks_like_any(scored, train)))
    problem = "Unlabelled images left out, because they copy or resemble validation or test ones"
    problems.add_images(problem, labelled, np.flatnonzero(leaked))
    return labelled.select_images(~leaked & (np.bincount(labelled.image, minlength=len(labelled)) > 0))


def _read_folder(folder: Path, problems: Problems) -> Records:
    paths = files_by_suffix(folder)["image"] if folder.is_dir() else []
    if not paths:
        raise UserError(f"unlabelled={folder} is not a folder with images: name one.")
    files = text_column(paths)
    no_objects = {"image": np.zeros(0, int), "boxes": np.zeros((0, 4)), "labels": np.zeros(0, int)}
    records = Records.from_columns(
        {
            "ids": text_column([Path(path).stem for path in paths]),
            "label_files": files,
            "image_files": files,
            "sizes": np.zeros((len(paths), 2), int),
            "classes": np.zeros(0, str),
            **no_objects,
        }
    )
    return check_images(records, (folder, "unlabelled"), True, problems)
