"""A split's images and objects, in the form that every reader returns and everything else uses."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch

from ssd_lightning import limits
from ssd_lightning.data.geometry import box_areas
from ssd_lightning.data.layout import encode_name
from ssd_lightning.errors import UserError
from ssd_lightning.structures import Targets

Scoring = Literal["voc", "coco"]  # the benchmark whose rules score a data set
HASH_WORDS = 4  # the 64-bit words of a perceptual hash
_IMAGE_COLUMNS = ("ids", "label_files", "image_files", "sizes", "content_hashes", "perceptual_hashes")
_OBJECT_COLUMNS = ("boxes", "labels", "difficult", "crowd", "area")


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its objects."""

    id: str  # as the label file gives it
    label_file: Path
    image: Path | None
    size: tuple[int, int] | None  # width, height
    boxes: np.ndarray  # [G, 4], in pixels
    names: Sequence[str]  # each object's class
    difficult: np.ndarray
    crowd: np.ndarray
    area: np.ndarray

    def select_objects(self, rows: np.ndarray) -> "Record":
        """Returns the same image with the objects that a mask or an array of indices chooses."""
        names = [self.names[row] for row in np.arange(len(self.names))[rows]]
        return replace(self, names=names, **_object_rows(self, rows))

    def with_objects(self, boxes: np.ndarray, names: Iterable[str]) -> "Record":
        """Returns the same image with these objects, of which none is difficult or a crowd."""
        unflagged = np.zeros(len(boxes), bool)
        return replace(
            self, boxes=boxes, names=list(names), difficult=unflagged, crowd=unflagged, area=box_areas(boxes)
        )


@dataclass(eq=False)
class Records(Sequence[Record]):
    """The N images of a split and their G objects, stored as NumPy columns. Indexing gives a `Record`.

    The columns hold no Python objects, whose reference counts would make each loader process copy them all.
    Text columns are bytes in the file system's encoding.
    """

    ids: np.ndarray  # [N]
    label_files: np.ndarray  # [N]
    image_files: np.ndarray  # [N], first the names that the labels state, and then the paths found (empty if missing)
    sizes: np.ndarray  # [N, 2], width and height; 0 where unknown
    content_hashes: np.ndarray  # [N], a hash of each image file; 0 where unknown
    perceptual_hashes: np.ndarray  # [N, HASH_WORDS]; 0 where unknown
    image: np.ndarray  # [G], the index of each object's image, ascending
    boxes: np.ndarray  # [G, 4], in pixels
    labels: np.ndarray  # [G], indices into `classes`
    difficult: np.ndarray  # [G] bool
    crowd: np.ndarray  # [G] bool
    area: np.ndarray  # [G]; `checks.check_boxes` replaces NaN with the box's area
    classes: list[str]

    @classmethod
    def from_columns(cls, columns: Mapping[str, np.ndarray]) -> "Records":
        """Returns the records for a reader's arrays, which may leave out the hashes, the flags and `area`."""
        num_images = len(columns["ids"])
        num_objects = len(columns["labels"])
        defaults = {
            "content_hashes": np.zeros(num_images, np.uint64),
            "perceptual_hashes": np.zeros((num_images, HASH_WORDS), np.uint64),
            "difficult": np.zeros(num_objects, bool),
            "crowd": np.zeros(num_objects, bool),
            "area": np.full(num_objects, np.nan),
        }
        fields: dict[str, Any] = {**defaults, **columns, "classes": columns["classes"].tolist()}
        return cls(**fields)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "Records": ...
    def __getitem__(self, index: int | slice) -> "Record | Records":
        if isinstance(index, slice):
            keep = np.zeros(len(self), bool)
            keep[index] = True
            return self.select_images(keep)
        index = range(len(self))[index]  # resolves a negative index, and raises IndexError
        rows = self.object_rows(index)
        image_file = os.fsdecode(self.image_files[index])
        width, height = self.sizes[index].tolist()
        return Record(
            id=os.fsdecode(self.ids[index]),
            label_file=Path(os.fsdecode(self.label_files[index])),
            image=Path(image_file) if image_file else None,
            size=(width, height) if width else None,
            names=[self.classes[label] for label in self.labels[rows]],
            **_object_rows(self, rows),
        )

    def object_rows(self, index: int) -> slice:
        """Returns the rows of the object columns that belong to one image."""
        return slice(*self.image.searchsorted([index, index + 1]))

    def describe(self, index: int) -> str:
        """Returns where an image is labelled, for a message: the file, and the id unless the file is named for it."""
        label_file = os.fsdecode(self.label_files[index])
        image_id = os.fsdecode(self.ids[index])
        return label_file if Path(label_file).stem == image_id else f"{label_file} (image {image_id})"

    @property
    def keys(self) -> np.ndarray:
        """A key [N] that is equal for the same image, whichever split lists it."""
        found = self.image_files != b""
        if found.all():
            return self.image_files
        return np.where(found, self.image_files, self.label_files + b"\n" + self.ids)

    @property
    def present_classes(self) -> list[str]:
        """The classes that have at least one object."""
        return [self.classes[label] for label in np.flatnonzero(np.bincount(self.labels))]

    def select_images(self, keep: np.ndarray) -> "Records":
        """Returns the images that a mask [N] keeps, with their objects."""
        if keep.all():
            return self
        kept = self.select_objects(keep[self.image])
        new_index = keep.cumsum() - 1
        columns: dict[str, Any] = {name: getattr(self, name)[keep] for name in _IMAGE_COLUMNS}
        return replace(kept, image=new_index[kept.image], **columns)

    def select_objects(self, keep: np.ndarray) -> "Records":
        """Returns all the images, with the objects that a mask [G] keeps."""
        return self if keep.all() else self.take_objects(keep)

    def take_objects(self, rows: np.ndarray) -> "Records":
        """Returns all the images, with the objects in these rows, which must be in the order of their images."""
        return replace(self, **{name: getattr(self, name)[rows] for name in ("image", *_OBJECT_COLUMNS)})

    def gathered(self, image_idxs: np.ndarray, object_idxs: np.ndarray, image: np.ndarray) -> "Records":
        """Returns these images and these objects, which may repeat. `image` has each object's new image."""
        columns: dict[str, Any] = {name: getattr(self, name)[image_idxs] for name in _IMAGE_COLUMNS}
        columns |= {name: getattr(self, name)[object_idxs] for name in _OBJECT_COLUMNS}
        return replace(self, image=image, **columns)

    def with_classes(self, classes: Sequence[str], renames: Mapping[str, str] | None = None) -> "Records":
        """Returns the records with labels that index `classes`, and without the objects of any other class.

        Args:
            renames: The new name of each current class that stays. Unset: the names do not change.
        """
        new_labels = {name: label for label, name in enumerate(classes)}
        new_names = self.classes if renames is None else [renames.get(name, "") for name in self.classes]
        labels = np.array([new_labels.get(name, -1) for name in new_names], dtype=int)[self.labels]
        return replace(self, labels=labels, classes=list(classes)).select_objects(labels >= 0)

    def targets(self, classes: Sequence[str], dtype: torch.dtype) -> Targets:
        """Returns the whole split as the targets of one batch."""
        records = self.with_classes(classes)
        return Targets(
            boxes=torch.from_numpy(records.boxes).to(dtype),
            labels=torch.from_numpy(records.labels),
            image=torch.from_numpy(records.image),
            difficult=torch.from_numpy(records.difficult),
            crowd=torch.from_numpy(records.crowd),
            area=torch.from_numpy(records.area).to(dtype),
            ids=torch.arange(len(records)),
            sizes=torch.from_numpy(records.sizes),
            most=int(np.bincount(records.image).max(initial=0)),
        )


def text_column(texts: Sequence[str], label_file: Path | None = None) -> np.ndarray:
    """Returns the texts as an array of bytes. Texts that come from a `label_file` are checked for their length."""
    encoded = [encode_name(text) for text in texts]
    if label_file and max(map(len, encoded), default=0) > limits.NAME_BYTES:
        raise UserError(
            f"{label_file} has an id or file name past the limit of {limits.NAME_BYTES:,} bytes: shorten it."
        )
    return np.array(encoded, dtype=bytes)


def concatenate(parts: Sequence[Records]) -> Records:
    """Returns the images of all the parts, one part after another, with the union of their classes."""
    if len(parts) == 1:
        return parts[0]
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    parts = [part.with_classes(classes) for part in (*parts, _empty_records())]  # there may be no parts
    first_images = np.cumsum([0, *map(len, parts[:-1])])
    image = np.concatenate([part.image + first for part, first in zip(parts, first_images, strict=True)])
    columns = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in _IMAGE_COLUMNS + _OBJECT_COLUMNS
    }
    return Records(**columns, image=image, classes=classes)


def pack(records: Sequence[Record], ids: Sequence[int], labels: Mapping[str, int], dtype: torch.dtype) -> Targets:
    """Returns the targets of a batch, given each record's index in its split and the label of each class."""
    counts = [len(record.names) for record in records]

    def column(name: str) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([getattr(record, name) for record in records]))

    return Targets(
        boxes=column("boxes").to(dtype),
        labels=torch.tensor([labels[name] for record in records for name in record.names], dtype=torch.long),
        image=torch.from_numpy(np.repeat(np.arange(len(records)), counts)),
        difficult=column("difficult"),
        crowd=column("crowd"),
        area=column("area").to(dtype),
        ids=torch.tensor(ids),
        sizes=torch.tensor([record.size or (0, 0) for record in records]),
        most=max(counts),
    )


def _object_rows(records: Record | Records, rows: np.ndarray | slice) -> dict[str, Any]:
    return {name: getattr(records, name)[rows] for name in ("boxes", "difficult", "crowd", "area")}


def _empty_records() -> Records:
    return Records.from_columns(
        {
            "ids": text_column([]),
            "label_files": text_column([]),
            "image_files": text_column([]),
            "sizes": np.zeros((0, 2), int),
            "image": np.zeros(0, int),
            "boxes": np.zeros((0, 4)),
            "labels": np.zeros(0, int),
            "classes": np.zeros(0, str),
        }
    )
