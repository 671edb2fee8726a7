"""A data set on disk: reading its splits, finding their images, and checking both."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssd_lightning.data.checks import UNREADABLE_IMAGES, Problems, check_boxes, check_images, join_repeated_images
from ssd_lightning.data.formats import open_reader
from ssd_lightning.data.formats.reader import LabelCandidates
from ssd_lightning.data.image_finder import ImageFinder, refuse_unknown_image_format
from ssd_lightning.data.index import content_digest, load_or_compute
from ssd_lightning.data.layout import files_by_suffix, folder_of, split_in_name
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError, listing

_SPLIT_SPELLINGS = {"train": "train(ing)?", "val": "val(id(ation)?)?", "valid": "val(id)?", "test": "test(ing)?"}


class ImageEntries(NamedTuple):
    """How the label files refer to a split's images, as text columns. An image may have several entries."""

    ids: np.ndarray
    stated_paths: np.ndarray
    keys: np.ndarray  # as in `Records.keys`


class DatasetFiles:
    """Gives the splits as the files define them, in any label format. The arguments are `DetectionDataModule`'s.

    Attributes:
        reader: The reader for the format that was found.
        problems: What has been repaired or left out so far.
        entries: The image entries of each split read so far.
    """

    def __init__(self, root: Path, images: Path | None, annotations: Path | None, need_images: bool) -> None:
        for key, path in (("root", root), ("annotations", annotations)):
            if path and not path.exists():
                raise UserError(f"data.{key}={path} does not exist: point it at a data set's folder or label file.")
        if images and not images.is_dir():
            raise UserError(f"data.images={images} does not exist: point it at a folder of images.")
        self.root = root
        self.need_images = need_images
        self.problems = Problems()
        self._top = _top_folder(root)
        self._splits: dict[str, Records] = {}
        self._label_files_read: set[bytes] = set()
        self.entries: dict[str, ImageEntries] = {}

        self._image_folder_files = files_by_suffix(images or self._top)
        self._image_paths = self._image_folder_files["image"]
        label_path = annotations or root
        root_files = files_by_suffix(self._top) if images else self._image_folder_files
        if root.is_file():  # which hides any other of its kind
            root_files = root_files | {root.suffix.lower(): [str(root)]}
        if label_path.is_file():
            label_files = defaultdict(list, {label_path.suffix.lower(): [str(label_path)]})
        else:
            label_files = files_by_suffix(annotations) if annotations else root_files
        candidates = LabelCandidates(
            self._top, label_path, label_files, root_files, images or self._top, self._image_paths
        )
        self.reader = open_reader(candidates, self.problems)

    def read(self, split: str) -> Records:
        """Returns the checked records of one of the reader's splits."""
        if split not in self._splits:
            stated = self.reader.read(split)
            self._label_files_read.update(stated.label_files.tolist())
            records = stated if self.reader.finds_images else self._with_image_paths(stated, split)
            self.entries[split] = ImageEntries(stated.ids, stated.image_files, records.keys)
            index_key = self.root, split, "images"
            records = check_images(records, index_key, self.need_images, self.problems, self.reader.boxes_are_fractions)
            self._splits[split] = check_boxes(join_repeated_images(records, self.problems), self.problems)
        return self._splits[split]

    def matching_splits(self, name: str) -> list[str]:
        """Returns the splits that a name means: `val` also finds `valid`, `val2017` and the val of every VOC year."""
        if name in self.reader.splits:
            return [name]
        spellings = _SPLIT_SPELLINGS.get(name.lower(), re.escape(name))
        pattern = rf"(.+/)?{spellings}(\d{{4}})?"
        matches = [split for split in self.reader.splits if re.fullmatch(pattern, split, re.IGNORECASE)]
        if len([split for split in matches if "/" not in split]) > 1:
            raise UserError(
                f"The {name} split could be {listing(matches)}: choose with data.train, data.val and data.test."
            )
        return matches

    def splits_containing(self, role: str) -> list[str]:
        """Returns the splits whose longer names say that they are for a role, such as VoTT's `cat_train`."""

        def role_of(split: str) -> str | None:
            last_word = re.split(r"[\W_]", split)[-1]  # which decides, since a class may be called "train"
            return split_in_name(last_word, exactly=True) or split_in_name(split.rpartition("/")[2])

        return [split for split in self.reader.splits if role_of(split) == role]

    def unread_label_files(self) -> list[str]:
        """Returns the names of the label files that no split read so far has used."""
        return [Path(path).name for path in self.reader.label_files if os.fsencode(path) not in self._label_files_read]

    def report_unlabelled_images(self) -> None:
        """Adds to `problems` the images that lie beside labelled ones but have no labels. Read all splits first."""
        image_files = np.concatenate([records.image_files for records in self._splits.values()])
        labelled = set(os.fsdecode(b"\0".join(image_files.tolist())).split("\0"))  # one decoding is faster than N
        unlabelled = [path for path in self._image_paths if path not in labelled]
        if unlabelled:
            folders = set(map(folder_of, labelled))
            unreadable = self.problems.found.get(UNREADABLE_IMAGES, {})
            unlabelled = [path for path in unlabelled if folder_of(path) in folders and path not in unreadable]
        self.problems.add_names("Images left out, because they have no labels", unlabelled)

    def _with_image_paths(self, records: Records, split: str) -> Records:
        """Returns the records with each image's path in place of the name that its labels state."""

        def find() -> dict[str, np.ndarray]:
            return {"paths": self._finder.find_paths(records, self.reader.one_file_per_image)}

        stated = (column.tobytes() for column in (records.label_files, records.ids, records.image_files))
        digest = content_digest(os.fsencode("\0".join(self._image_paths)), *stated)
        paths = load_or_compute((self.root, split, "paths"), digest, find)["paths"]
        missing = paths == b""
        if self.need_images and 2 * missing.sum() > len(paths):
            names = records.ids if self.reader.one_file_per_image else records.image_files
            refuse_unknown_image_format(map(os.fsdecode, names[missing].tolist()), self._image_folder_files)
        return replace(records, image_files=paths)

    @cached_property
    def _finder(self) -> ImageFinder:
        return ImageFinder(self._top, self._image_paths)


def _top_folder(root: Path) -> Path:
    """Returns the folder in which to look for images, where `root` may be a label file."""
    if root.is_dir():
        return root
    if root.parent.name.lower() in ("annotations", "labels"):  # in COCO's own layout the images lie beside this folder
        return root.parent.parent
    return root.parent
