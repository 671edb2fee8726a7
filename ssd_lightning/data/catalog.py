"""A data set's records, divided into the training, validation and test splits."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ssd_lightning.data.coco import COCOReader
from ssd_lightning.data.generated import generated_set
from ssd_lightning.data.records import WHOLE_SET, Reader, Record, Repairs
from ssd_lightning.data.voc import VOCReader
from ssd_lightning.errors import UserError, listing, suggest
from ssd_lightning.settings import Share, Whole, checked

SplitNames = str | Sequence[str] | None

_HELD_OUT, _MOST_HELD_OUT = 0.2, 500


class Catalog:
    """Reads and checks a data set. The arguments are `DetectionDataModule`'s.

    Attributes:
        categories: The user's id for each class name, in the order of the labels.
        scoring: Whose rules score this data set.
        has_splits: Whether the data set itself says how it is divided.
    """

    @checked
    def __init__(
        self,
        root: Path | None = None,
        images: Path | None = None,
        train: SplitNames = "train",
        val: SplitNames = "val",
        test: SplitNames = "test",
        holdout: Share | None = None,
        seed: Whole = 0,
        *,
        need_images: bool = True,
    ) -> None:
        names = {"train": train, "val": val, "test": test}
        self.root = root.expanduser().resolve() if root else generated_set()
        self._reader = _open(self.root, images.expanduser().resolve() if images else None)
        self._holdout, self._seed, self._repairs = holdout, seed, Repairs(need_images)
        self.has_splits = self._reader.splits != [WHOLE_SET]
        self._read: dict[str, list[Record]] = {}
        self._listed = {role: self._list(role, split_names) for role, split_names in names.items()}
        self._ready: dict[str, list[Record]] = {}
        self.categories, self.scoring = self._reader.categories, self._reader.scoring
        if not self.categories:
            raise UserError(f"{self.root} has no labelled objects: point data.root at a labelled data set.")

    def split(self, name: str) -> list[Record]:
        """The records of `train`, `val` or `test`, or of any other split by the data set's own name for it."""
        if name not in self._ready:
            if name in ("train", "val"):
                records = self._train_and_val[name]
            else:
                records = self._listed[name] if name in self._listed else self._list("split", name)
            if not records:
                remedy = f"name one with data.{name}" if name in self._listed else "choose another"
                raise UserError(f"{self.root} has no {name} images: {remedy} (splits: {listing(self._reader.splits)}).")
            if unknown := {label for record in records for label in record.names} - set(self.categories):
                raise UserError(f"Split {name} has classes of its own ({listing(unknown)}): name it with data.test.")
            self._ready[name] = [self._repairs(record) for record in records]
        return self._ready[name]

    def notes(self) -> list[str]:
        """What a user should know about the splits used so far."""
        sizes = ", ".join(f"{len(records):,} {name}" for name, records in self._ready.items())
        notes = [f"{self.root}: {sizes} images; {len(self.categories)} classes."]
        if "val" in self._ready and self.holds_out:
            notes.append("The validation images are held out of the training split.")
        return notes + self._repairs.notes()

    def fingerprint(self, *names: str) -> str:
        """Changes with the labels of these splits, and with the size or date of any of their images."""
        total = hashlib.sha256(repr(self.categories).encode())
        for record in (record for name in names for record in self.split(name)):
            stat = record.image.stat() if record.image else None
            total.update(
                repr((record.id, record.names, record.size, stat and (stat.st_size, stat.st_mtime_ns))).encode()
            )
            for array in (record.boxes, record.difficult, record.crowd, record.area):
                total.update(array.tobytes())
        return total.hexdigest()

    @cached_property
    def holds_out(self) -> bool:
        """Whether the validation split is missing or lies inside the training split."""
        return {record.key for record in self._listed["val"]} <= {record.key for record in self._listed["train"]}

    @cached_property
    def _train_and_val(self) -> dict[str, list[Record]]:
        listed, val = self._listed["train"], [] if self.holds_out else self._listed["val"]
        scored = {record.key for record in val + self._listed["test"]}
        train = [record for record in listed if record.key not in scored]
        if len(train) < len(listed):
            leaked = [str(record) for record in listed if record.key in scored]
            self._repairs.found["Images left out of training, because validation or test has them too"] = leaked
        if not val and train:
            share = len(train) * self._holdout if self._holdout else min(len(train) * _HELD_OUT, _MOST_HELD_OUT)
            held = np.random.default_rng(self._seed).permutation(len(train)) < max(1, round(share))
            val = [record for record, out in zip(train, held, strict=True) if out]
            train = [record for record, out in zip(train, held, strict=True) if not out]
        return {"train": train, "val": val}

    def _list(self, role: str, names: SplitNames) -> list[Record]:
        records: dict[object, Record] = {}
        for name in [names] if isinstance(names, str) else names or []:
            whole = name == role == "train" and not self.has_splits
            splits = [WHOLE_SET] if whole else _matching(name, self._reader.splits)
            if not splits and name != role:
                key = role if role == "split" else f"data.{role}"
                raise UserError(f"{key}={name} is not a split of {self.root}: {suggest(name, self._reader.splits)}")
            for split in splits:
                if split not in self._read:
                    self._read[split] = self._reader.read(split)
                records |= {record.key: record for record in self._read[split]}
        return list(records.values())


def _open(root: Path, images: Path | None) -> Reader:
    if not root.exists():
        raise UserError(f"data.root={root} does not exist: point it at a VOC or COCO folder, or a COCO JSON file.")
    if images and not images.is_dir():
        raise UserError(f"data.images={images} is not a folder: point it at the images, or leave it unset.")
    try:
        reader = (VOCReader.find(root, images) if root.is_dir() else None) or COCOReader.find(root, images)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be opened ({error.strerror}): check data.root.") from None
    if reader is None:
        raise UserError(f"data.root={root} has no VOC XML or COCO JSON files: point it at the folder that does.")
    return reader


def _matching(name: str, splits: list[str]) -> list[str]:
    """`val` stands for `valid` and `val2017` too, and for that split of every VOC year."""
    if name in splits:
        return [name]
    word = "val(id(ation)?)?" if name == "val" else re.escape(name)
    found = [split for split in splits if re.fullmatch(rf"(.+/)?{word}(\d{{4}})?", split)]
    if len(found) > 1 and "/" not in found[0]:
        raise UserError(f"The {name} split could be {listing(found)}: choose with data.train, data.val and data.test.")
    return found
