"""A split's images and objects, as the readers give them and as everything else reads them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch

from ssd_lightning import limits
from ssd_lightning.errors import UserError
from ssd_lightning.structures import Targets

Scoring = Literal["voc", "coco"]
HASH_WORDS = 4  # the 64-bit words of a perceptual hash
_OF_IMAGES = ("ids", "sources", "files", "sizes", "contents", "perceptual_hashes")
_OF_OBJECTS = ("boxes", "labels", "difficult", "crowd", "area")


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its objects."""

    id: str  # the user's
    source: Path  # the file that labels it
    image: Path | None
    size: tuple[int, int] | None  # width, height
    boxes: np.ndarray  # [G, 4], in pixels
    names: Sequence[str]
    difficult: np.ndarray
    crowd: np.ndarray
    area: np.ndarray

    def only(self, rows: np.ndarray) -> "Record":
        """With some of its objects, chosen by a mask or by their numbers."""
        names = [self.names[row] for row in np.arange(len(self.names))[rows]]
        return replace(self, names=names, **_objects(self, rows))


@dataclass(eq=False)
class Records(Sequence[Record]):
    """Held as columns with no Python objects, whose reference counts would have each loader process copy them all.

    Text is in the file system's encoding.
    """

    ids: np.ndarray  # [N]
    sources: np.ndarray
    files: np.ndarray  # as the labels state them; once they have been found, their paths, or empty
    sizes: np.ndarray  # [N, 2], 0 where unknown
    contents: np.ndarray  # a hash of each image's file, 0 where unknown
    perceptual_hashes: np.ndarray  # [N, HASH_WORDS], 0 where unknown
    image: np.ndarray  # [G], ascending
    boxes: np.ndarray
    labels: np.ndarray  # places in `classes`
    difficult: np.ndarray
    crowd: np.ndarray
    area: np.ndarray  # until it is checked, NaN stands for the box's own
    classes: list[str]

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, place: int) -> Record: ...
    @overload
    def __getitem__(self, place: slice) -> "Records": ...
    def __getitem__(self, place: int | slice) -> "Record | Records":
        if isinstance(place, slice):
            return self.of_images(np.isin(np.arange(len(self)), np.arange(len(self))[place]))
        place = range(len(self))[place]
        rows, (width, height) = slice(*self.image.searchsorted([place, place + 1])), self.sizes[place].tolist()
        name, source, file = (os.fsdecode(column[place]) for column in (self.ids, self.sources, self.files))
        image, size = Path(file) if file else None, (width, height) if width else None
        names = [self.classes[label] for label in self.labels[rows]]
        return Record(name, Path(source), image, size, names=names, **_objects(self, rows))

    def where(self, place: int) -> str:
        """An image's labels, for a message."""
        source, name = os.fsdecode(self.sources[place]), os.fsdecode(self.ids[place])
        return source if source.lower().endswith(".xml") else f"{source} (image {name})"

    @property
    def keys(self) -> np.ndarray:
        """Equal for the same image, whichever split lists it."""
        found = self.files != b""
        return self.files if found.all() else np.where(found, self.files, self.sources + b"\n" + self.ids)

    @property
    def present(self) -> list[str]:
        """The classes that have objects."""
        return [self.classes[label] for label in np.flatnonzero(np.bincount(self.labels))]

    def of_images(self, keep: np.ndarray) -> "Records":
        kept = self.of_objects(keep[self.image])
        columns: dict[str, Any] = {name: getattr(self, name)[keep] for name in _OF_IMAGES}
        return self if keep.all() else replace(kept, image=(keep.cumsum() - 1)[kept.image], **columns)

    def of_objects(self, keep: np.ndarray) -> "Records":
        if keep.all():
            return self
        return replace(self, **{name: getattr(self, name)[keep] for name in ("image", *_OF_OBJECTS)})

    def renamed(self, names: Mapping[str, str], classes: list[str]) -> "Records":
        """With these `classes`, and without the objects of a class that `names` does not take to one of them."""
        places = {name: place for place, name in enumerate(classes)}
        labels = np.array([places.get(names.get(name, ""), -1) for name in self.classes], dtype=int)[self.labels]
        return replace(self, labels=labels, classes=classes).of_objects(labels >= 0)

    def targets(self, classes: Sequence[str], dtype: torch.dtype) -> Targets:
        """All of them as one batch."""
        same = self.renamed({name: name for name in classes}, list(classes))
        columns = {name: torch.from_numpy(getattr(same, name)) for name in ("image", *_OF_OBJECTS, "sizes")}
        columns |= {name: columns[name].to(dtype) for name in ("boxes", "area")}
        return Targets(**columns, ids=torch.arange(len(self)), most=int(np.bincount(same.image).max(initial=0)))


def _objects(source: Record | Records, rows: np.ndarray | slice) -> dict[str, Any]:
    return {name: getattr(source, name)[rows] for name in ("boxes", "difficult", "crowd", "area")}


def joined(parts: Sequence[Records]) -> Records:
    if len(parts) == 1:
        return parts[0]
    classes = list(dict.fromkeys(name for part in parts for name in part.classes))
    parts = [part.renamed({name: name for name in classes}, classes) for part in (*parts, _NONE)]
    starts = np.cumsum([0, *map(len, parts)])
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _OF_IMAGES + _OF_OBJECTS}
    image = np.concatenate([part.image + start for part, start in zip(parts, starts, strict=False)])
    return Records(**columns, image=image, classes=classes)


def text_column(texts: Sequence[str], source: object = "") -> np.ndarray:
    encoded = [os.fsencode(text) for text in texts]
    if source and max(map(len, encoded), default=0) > limits.NAME_BYTES:
        raise UserError(f"{source} has an id or file name past the limit of {limits.NAME_BYTES:,} bytes: shorten it.")
    return np.array(encoded, dtype=bytes)


_NONE = Records(
    ids=text_column([]),
    sources=text_column([]),
    files=text_column([]),
    sizes=np.zeros((0, 2), int),
    contents=np.zeros(0, np.uint64),
    perceptual_hashes=np.zeros((0, HASH_WORDS), np.uint64),
    image=np.zeros(0, int),
    boxes=np.zeros((0, 4)),
    labels=np.zeros(0, int),
    difficult=np.zeros(0, bool),
    crowd=np.zeros(0, bool),
    area=np.zeros(0),
    classes=[],
)


def pack(records: Sequence[Record], ids: Sequence[int], labels: Mapping[str, int], dtype: torch.dtype) -> Targets:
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


def is_set(flag: object) -> bool:
    """Whether a `difficult`, `ignore` or `iscrowd` field is on, however a tool spelt it."""
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def as_number(value: Any) -> float:
    """An optional field's value. NaN for one that is missing, or is not a number above 0."""
    try:
        return number if 0 < (number := float(value)) < 1e15 else np.nan
    except (TypeError, ValueError, OverflowError):
        return np.nan


def as_sizes(stated: Sequence[tuple[Any, Any]]) -> np.ndarray:
    sizes = np.array([(as_number(width), as_number(height)) for width, height in stated]).reshape(-1, 2)
    return np.where((sizes >= 1).all(axis=1, keepdims=True), sizes, 0).astype(int)
