"""From images and objects that a reader parses one at a time to the columns of `Records`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ssd_lightning import limits
from ssd_lightning.data.formats.fields import parse_sizes
from ssd_lightning.data.index import Arrays
from ssd_lightning.data.records import text_column


class LabelledObject(NamedTuple):
    name: str
    box: Sequence[float]
    difficult: bool = False


class LabelledImage(NamedTuple):
    id: str
    label_file: str
    file_name: str
    size: tuple[Any, Any]  # the width and height, as the file states them
    objects: list[LabelledObject]


def to_columns(labelled_images: Iterable[LabelledImage]) -> Arrays:
    images = list(labelled_images)
    objects = [obj for image in images for obj in image.objects]
    classes, labels = np.unique(np.array([obj.name for obj in objects], dtype=str), return_inverse=True)
    return {
        "ids": text_column([image.id[-limits.NAME_BYTES // 4 :] for image in images]),
        "label_files": text_column([image.label_file for image in images]),
        "image_files": text_column([image.file_name[-limits.NAME_BYTES // 4 :] for image in images]),
        "sizes": parse_sizes([image.size for image in images]),
        "image": np.repeat(np.arange(len(images)), [len(image.objects) for image in images]).astype(int),
        "boxes": np.array([obj.box for obj in objects], dtype=float).reshape(-1, 4),
        "labels": labels,
        "difficult": np.array([obj.difficult for obj in objects], dtype=bool),
        "classes": classes,
    }
