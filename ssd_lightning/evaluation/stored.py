"""A run's stored detections, and the labels and small images that a sweep's runs share.

Any metric can be computed from them again, with no data set, weights or GPU.
"""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from ssd_lightning.data.images import read_thumbnail
from ssd_lightning.errors import UserError
from ssd_lightning.evaluation.coco import could_match
from ssd_lightning.evaluation.file_names import LABELS_FILE
from ssd_lightning.evaluation.metric_spec import SIZE_RANGES
from ssd_lightning.evaluation.sizes import in_size_range
from ssd_lightning.files import replacing
from ssd_lightning.structures import Detections, Targets

_THUMBNAIL_SIDE = 480


@dataclass
class ScoredSplit:
    """The labels of the images that some runs were scored on, in a folder that also holds small copies of images.

    Attributes:
        targets: Its objects, in the pixels of the original images.
        image_names: The id of each image, as its label file gives it.
        scoring: The benchmark whose rules score it.
    """

    folder: Path
    targets: Targets
    image_names: list[str]
    classes: list[str]
    scoring: str

    @classmethod
    def read(cls, folder: Path) -> "ScoredSplit":
        arrays = _read_arrays(folder / LABELS_FILE)
        columns: dict[str, Any] = {field.name: torch.from_numpy(arrays[field.name]) for field in fields(Targets)}
        targets = replace(Targets(**columns), most=int(arrays["most"]))
        return cls(folder, targets, arrays["image_names"].tolist(), arrays["classes"].tolist(), str(arrays["scoring"]))

    def save(self, image_files: Mapping[int, Path]) -> None:
        """Writes the labels, and small copies of these images by their index, unless another run has done so."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            if not (self.folder / LABELS_FILE).exists():
                text = {"image_names": self.image_names, "classes": self.classes, "scoring": self.scoring}
                _write_arrays(self.folder / LABELS_FILE, vars(self.targets) | text)
            for index, source in image_files.items():
                if not self.thumbnail(index).exists():
                    with replacing(self.thumbnail(index), durable=False) as file:
                        read_thumbnail(source, _THUMBNAIL_SIDE).save(file, "JPEG", quality=75)

    def thumbnail(self, index: int) -> Path:
        """Returns where the small copy of an image is, if it has one."""
        return self.folder / "images" / f"{index}.jpg"

    def with_thumbnails(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if self.thumbnail(index).exists()]


def save_detections(path: Path, detections: Detections, targets: Targets) -> None:
    """Writes a split's detections in about eight bytes each, with no change to any metric.

    A box is rounded to whole pixels only if it can match no object and stays in its size ranges.
    """
    # In the order that AP needs, the scores compress best, and are quick to sort again.
    detections = detections[np.lexsort((-detections.scores.numpy(), detections.labels.numpy()))]
    rounded = replace(detections, boxes=detections.boxes.round())
    keep_exact = could_match(detections, targets) | could_match(rounded, targets)
    for size in SIZE_RANGES:
        keep_exact |= in_size_range(detections, targets, size) != in_size_range(rounded, targets, size)
    boxes = detections.boxes.where(torch.from_numpy(keep_exact)[:, None], rounded.boxes)
    columns = {"boxes": boxes, "scores": detections.scores, "labels": detections.labels, "image": detections.image}
    _write_arrays(path, {name: _byte_planes(column) for name, column in columns.items()})


def read_detections(path: Path) -> Detections:
    """Returns what `save_detections` wrote, by class and then by score."""
    arrays = {name: planes.T.copy() for name, planes in _read_arrays(path).items()}
    columns = {}
    for name, array in arrays.items():
        kind = "f" if name in ("boxes", "scores") else "i"
        columns[name] = torch.from_numpy(array.ravel().view(f"<{kind}{array.shape[-1]}").reshape(array.shape[:-1]))
    return Detections(columns["boxes"], columns["scores"], columns["labels"].long(), columns["image"].long())


def _byte_planes(column: Tensor) -> np.ndarray:
    """Returns each value's first bytes together, then its second bytes and so on, which compress far better."""
    values = (column if column.is_floating_point() else column.int()).contiguous().numpy()
    return np.ascontiguousarray(values[..., None].view(np.uint8).T)


def _write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UserError(f"{path} is damaged: restore it, or remove it and score the sweep again.") from None
