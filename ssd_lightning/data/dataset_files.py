"""A data set on disk: its splits as the files have them, read, found and checked."""

import os
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ssd_lightning.data.checks import UNREADABLE, Problems, checked_boxes, checked_images
from ssd_lightning.data.formats.coco import COCOReader, coco_files
from ssd_lightning.data.formats.voc import VOCReader, voc_files
from ssd_lightning.data.image_finder import ImageFinder
from ssd_lightning.data.index import content_of, remembered
from ssd_lightning.data.layout import by_kind, folder_of
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError, listing


class DatasetFiles:
    def __init__(self, root: Path, images: Path | None, annotations: Path | None, need_images: bool) -> None:
        for key, path in (("root", root), ("images", images), ("annotations", annotations)):
            if path and not (path.is_dir() if key == "images" else path.exists()):
                what = "a folder of images" if key == "images" else "a VOC or COCO folder, or a COCO JSON file"
                raise UserError(f"data.{key}={path} does not exist: point it at {what}.")
        self.root, self.need_images, self.problems = root, need_images, Problems()
        labels = annotations or root
        top = root if root.is_dir() else root.parent
        # In COCO's own layout the images lie beside the folder of annotations.
        if top != root and top.name.lower() in ("annotations", "labels"):
            top = top.parent
        files = by_kind(images or top)
        self._top, self._images = top, files["image"]
        self.reader: VOCReader | COCOReader
        if labels.is_file():
            self.reader = COCOReader(labels, [str(labels)])
        else:
            files = by_kind(top) if images else files
            own = by_kind(labels) if annotations else files
            if found := voc_files(own[".xml"]):
                self.reader = VOCReader(top, found, files[".txt"], self.problems)
            elif found := coco_files(own[".json"]):
                self.reader = COCOReader(top, found)
            else:
                others = listing(
                    Path(path).name for suffix in (".xml", ".json", ".txt", ".csv") for path in own[suffix]
                )
                seen = f", only {others}" if others else ""
                raise UserError(f"{labels} has no VOC XML or COCO JSON files{seen}: export the labels in either form.")
        self._read: dict[str, Records] = {}

    def read(self, split: str) -> Records:
        if split not in self._read:
            records = self._found(self.reader.read(split), split)
            records = checked_images(records, (self.root, split, "images"), self.need_images, self.problems)
            self._read[split] = checked_boxes(records, self.problems)
        return self._read[split]

    def _found(self, records: Records, split: str) -> Records:
        """With the images' paths in place of the stated names."""
        names = (column.tobytes() for column in (records.sources, records.ids, records.files))
        content = content_of(os.fsencode("\0".join(self._images)), *names)
        found = remembered(
            (self.root, split, "paths"), content, lambda: {"files": self._finder.paths(records, self.reader.own_names)}
        )
        return replace(records, files=found["files"])

    @cached_property
    def _finder(self) -> ImageFinder:
        return ImageFinder(self._top, self._images)

    def unused_labels(self) -> list[str]:
        """The names of the label files that have not been read."""
        return [Path(path).name for path in self.reader.unread]

    def note_unlabelled(self) -> None:
        """Once all the labels are read: the images that no labels speak of, in the folders of those that some do."""
        files = np.concatenate([records.files for records in self._read.values()])
        used = set(os.fsdecode(b"\0".join(files.tolist())).split("\0"))
        if bare := [path for path in self._images if path not in used]:
            folders, broken = set(map(folder_of, used)), self.problems.found.get(UNREADABLE, {})
            bare = [path for path in bare if folder_of(path) in folders and path not in broken]
        self.problems.name("Images left out, because they have no labels", bare)

    def matching(self, name: str) -> list[str]:
        """`val` stands for `valid` and `val2017` too, and for that split of every VOC year."""
        splits = self.reader.splits
        if name in splits:
            return [name]
        word = {"train": "train(ing)?", "val": "val(id(ation)?)?", "valid": "val(id)?", "test": "test(ing)?"}
        pattern = rf"(.+/)?{word.get(name.lower(), re.escape(name))}(\d{{4}})?"
        found = [split for split in splits if re.fullmatch(pattern, split, re.IGNORECASE)]
        if len([split for split in found if "/" not in split]) > 1:
            raise UserError(
                f"The {name} split could be {listing(found)}: choose with data.train, data.val and data.test."
            )
        return found
