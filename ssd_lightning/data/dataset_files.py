"""A data set on disk: reading its splits, finding their images, and checking both."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ssd_lightning.data.checks import UNREADABLE_IMAGES, Problems, check_boxes, check_images
from ssd_lightning.data.formats import open_reader
from ssd_lightning.data.formats.reader import LabelCandidates
from ssd_lightning.data.image_finder import ImageFinder
from ssd_lightning.data.index import content_digest, load_or_compute
from ssd_lightning.data.layout import files_by_suffix, folder_of
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError, listing

_SPLIT_SPELLINGS = {"train": "train(ing)?", "val": "val(id(ation)?)?", "valid": "val(id)?", "test": "test(ing)?"}


class DatasetFiles:
    """Gives the splits as the files define them, in any label format. The arguments are `DetectionDataModule`'s.

    Attributes:
        reader: The reader for the format that was found.
        problems: What has been repaired or left out so far.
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

        files = files_by_suffix(images or self._top)
        self._image_paths = files["image"]
        label_path = annotations or root
        if label_path.is_file():
            candidates = LabelCandidates(self._top, label_path, defaultdict(list), defaultdict(list))
        else:
            root_files = files_by_suffix(self._top) if images else files
            label_files = files_by_suffix(annotations) if annotations else root_files
            candidates = LabelCandidates(self._top, label_path, label_files, root_files)
        self.reader = open_reader(candidates, self.problems)

    def read(self, split: str) -> Records:
        """Returns the checked records of one of the reader's splits."""
        if split not in self._splits:
            records = self._with_image_paths(self.reader.read(split), split)
            records = check_images(records, (self.root, split, "images"), self.need_images, self.problems)
            self._splits[split] = check_boxes(records, self.problems)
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

    def unread_label_files(self) -> list[str]:
        """Returns the names of the label files that no split read so far has used."""
        return [Path(path).name for path in self.reader.unread_files]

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
        return replace(records, image_files=load_or_compute((self.root, split, "paths"), digest, find)["paths"])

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
