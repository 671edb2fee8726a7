"""What the readers give, and the one place where their boxes are checked and repaired."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch

from ssd_lightning.data.images import read_header
from ssd_lightning.errors import UserError, listing
from ssd_lightning.structures import Targets

WHOLE_SET = "all"  # the one split of a data set that has none
Scoring = Literal["voc", "coco"]


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its objects."""

    id: int | str  # the user's
    source: Path  # the file that labels it
    image: Path | None
    size: tuple[int, int] | None  # width, height
    boxes: np.ndarray  # [G, 4], in pixels
    names: Sequence[str]
    difficult: np.ndarray
    crowd: np.ndarray
    area: np.ndarray  # NaN stands for the box's own

    def __str__(self) -> str:
        return self.source.name if self.source.stem == self.id else f"image {self.id} of {self.source.name}"

    @property
    def key(self) -> object:
        """Equal for the same image, whichever split lists it."""
        return self.image or (self.source, self.id)

    def only(self, rows: np.ndarray) -> "Record":
        """With some of its objects, chosen by a mask or by their numbers."""
        arrays = {name: getattr(self, name)[rows] for name in ("boxes", "difficult", "crowd", "area")}
        return replace(self, names=[self.names[row] for row in np.arange(len(self.names))[rows]], **arrays)


class Reader(Protocol):
    """A data set on disk. `categories` and `scoring` cover the splits that have been read."""

    splits: list[str]
    scoring: Scoring

    @property
    def categories(self) -> dict[str, int]:
        """The user's id for each class name, in the order of the labels."""

    def read(self, split: str) -> list[Record]: ...


class Repairs:
    """Brings records into the form that everything else relies on, and keeps count of what it changed."""

    def __init__(self, need_images: bool) -> None:
        self.need_images = need_images
        self.found: dict[str, list[str]] = defaultdict(list)

    def __call__(self, record: Record) -> Record:
        if not np.isfinite(record.boxes).all():
            raise UserError(f"{record.source} has a box in image {record.id} that is not four numbers: correct it.")
        size, boxes = record.size, record.boxes
        if self.need_images and record.image is None:
            remedy = "restore it, or name the images' folder with data.images"
            raise UserError(f"The image of {record} (in {record.source.parent}) is missing: {remedy}.")
        if record.image:
            header = read_header(record.image)
            size = header.size
            if record.size != size and record.size == header.stored_size:
                boxes = header.upright(boxes)  # the labelling tool ignored the photo's rotation
        ordered = np.sort(boxes.reshape(-1, 2, 2), axis=1)
        clipped = ordered.clip(0, size or np.inf)
        sides = clipped[:, 1] - clipped[:, 0]
        usable = (sides > 0).all(axis=1)
        area = np.where(np.isnan(record.area), sides.prod(axis=1), record.area)
        record = replace(record, size=size, boxes=clipped.reshape(-1, 4), area=area)
        if usable.all():
            return record
        self.found["Empty boxes dropped"] += [str(record)] * int((~usable).sum())
        return record.only(usable)

    def notes(self) -> list[str]:
        return [f"{what}: {len(where)} ({listing(dict.fromkeys(where))})." for what, where in self.found.items()]


def pack(records: Sequence[Record], ids: Sequence[int], labels: Mapping[str, int], dtype: torch.dtype) -> Targets:
    counts = [len(record.names) for record in records]

    def joined(name: str) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([getattr(record, name) for record in records]))

    return Targets(
        boxes=joined("boxes").to(dtype),
        labels=torch.tensor([labels[name] for record in records for name in record.names], dtype=torch.long),
        image=torch.from_numpy(np.repeat(np.arange(len(records)), counts)),
        difficult=joined("difficult"),
        crowd=joined("crowd"),
        area=joined("area").to(dtype),
        ids=torch.tensor(ids),
        sizes=torch.tensor([record.size or (0, 0) for record in records]),
        most=max(counts),
    )


def is_set(flag: object) -> bool:
    """Whether a `difficult`, `ignore` or `iscrowd` field is on, however a tool spelt it."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, without hidden ones such as the `._` files that a Mac leaves."""
    return [
        folder / name
        for name in sorted(path.name for path in folder.iterdir())
        if not name.startswith((".", "__MACOSX"))
    ]
