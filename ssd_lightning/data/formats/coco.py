"""The COCO format: an instances JSON file for each split.

VOC data that was converted to this format marks its difficult objects with `ignore`, and is scored by VOC's rules.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import hotcoco
import msgspec
import numpy as np
import xxhash

from ssd_lightning import limits
from ssd_lightning.data.checks import Problems
from ssd_lightning.data.formats.fields import parse_class_name, parse_flag, parse_positive, parse_sizes
from ssd_lightning.data.formats.label_files import memory_mapped
from ssd_lightning.data.formats.reader import LabelCandidates, LabelReader
from ssd_lightning.data.formats.shapes import NO_BOX, box_around_points, box_around_rotated
from ssd_lightning.data.index import Arrays, load_or_compute
from ssd_lightning.data.layout import WHOLE_SET, split_in_path
from ssd_lightning.data.records import Records, Scoring, text_column
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import read_json

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_IMAGES_KEY_PATTERNS = [
    re.compile(re.escape('"images"'.encode(encoding)[:-1]) + rb"[\0\s\":]+\[") for encoding in ("utf-8", "utf-16-le")
]
_OTHER_FORMATS_SUFFIXES = (".xml", ".yaml", ".yml", ".data", ".txt")
_ANNOTATIONS_PER_CHUNK = 20_000  # only so many are Python objects at a time, which bounds the memory
_ImageId = int | float | str


class _JsonImage(msgspec.Struct, gc=False):
    id: _ImageId
    file_name: str | None = None
    width: Any = None
    height: Any = None
    coco_url: msgspec.Raw = msgspec.Raw(b"null")
    path: msgspec.Raw = msgspec.Raw(b"null")
    filename: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def stated_path(self) -> str:
        """LVIS has only `coco_url`, and some converters use other keys."""
        if self.file_name:
            return self.file_name
        others = map(msgspec.json.decode, (self.filename, self.path, self.coco_url))
        return next((other for other in others if other and isinstance(other, str)), "")


class _JsonCategory(msgspec.Struct):
    id: int
    name: str | int
    supercategory: Any = None


class _JsonAnnotation(msgspec.Struct, gc=False):
    image_id: _ImageId
    category_id: int
    bbox: tuple[float | None, ...] | None = None  # None stands for NaN and Infinity too
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # decoded only if there is no box
    attributes: Any = None
    area: Any = None
    iscrowd: Any = None
    ignore: Any = None


class _JsonFile(msgspec.Struct):
    images: list[_JsonImage]
    categories: list[_JsonCategory]
    annotations: list[msgspec.Raw] | None = None  # decoded later, in chunks


def from_xywh(boxes: np.ndarray) -> np.ndarray:
    """Returns (x1, y1, x2, y2) for COCO's (x, y, width, height)."""
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


class COCOReader(LabelReader):
    """The `LabelReader` for COCO. A split is named by its JSON file, or by a folder above that."""

    format_name: ClassVar[str] = "COCO JSON"

    def __init__(self, root: Path, json_files: list[str]) -> None:
        self._files = _find_splits(root, json_files)
        self.splits = sorted(self._files)
        self.categories = {}
        self.scoring: Scoring = "coco"
        self.label_files = json_files

    @classmethod
    def detect(cls, candidates: LabelCandidates, problems: Problems) -> Self | None:
        if candidates.path.is_file() and candidates.path.suffix.lower() not in _OTHER_FORMATS_SUFFIXES:
            return cls(candidates.path, [str(candidates.path)])
        json_files = [path for path in candidates.files[".json"] if _is_instances_file(Path(path))]
        return cls(candidates.root, json_files) if json_files else None

    def read(self, split: str) -> Records:
        paths = self._files[split]
        if len(paths) > 1:
            raise UserError(f"One split has several annotation files ({listing(paths)}): choose with data.annotations.")
        path = Path(paths[0])
        if path.stat().st_size > limits.JSON_BYTES:
            raise UserError(f"{path} is past the limit of {limits.JSON_BYTES // 10**9} GB for a JSON file: divide it.")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        columns = load_or_compute(path, digest, lambda: _parse_file(path))
        category_ids = columns.pop("category_ids").tolist()
        records = Records.from_columns(columns)
        self.categories[split] = dict(zip(records.classes, category_ids, strict=True))
        if (records.difficult & ~records.crowd).any():
            self.scoring = "voc"
        return records


def _find_splits(root: Path, json_files: list[str]) -> dict[str, list[str]]:
    """Returns the files of each split. Beside files that name a split, one that names none is a split of its own."""
    splits = {path: split_in_path(path, root) for path in json_files}
    if not any(splits.values()):
        return {WHOLE_SET: json_files}
    files = defaultdict(list)
    for path, split in splits.items():
        files[split or Path(path).stem].append(path)
    return files


def _is_instances_file(path: Path) -> bool:
    """Returns whether the file has a list of images. A search finds that long before a parser would."""
    if path.name.startswith(_OTHER_TASK_PREFIXES):
        return False
    with memory_mapped(path) as content:
        return any(pattern.search(content) for pattern in _IMAGES_KEY_PATTERNS)


def _parse_file(path: Path) -> Arrays:
    """Returns the columns of `Records` for a JSON file, and the `category_ids` of its classes."""
    try:
        with memory_mapped(path) as content:
            try:
                file = msgspec.json.decode(content, type=_JsonFile, strict=False)
            except msgspec.ValidationError:
                raise
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                # Python's own parser accepts a byte-order mark, UTF-16 and NaN, or says what else is wrong.
                file = msgspec.json.decode(msgspec.json.encode(read_json(path)), type=_JsonFile, strict=False)
            return _to_columns(path, file)
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} has an entry of the wrong form ({error}): correct it, or export it again.") from None


def _to_columns(path: Path, file: _JsonFile) -> Arrays:
    # The images are sorted because COCO's evaluation breaks ties between scores by image id.
    distinct = {(image.id, image.stated_path): image for image in file.images}  # some tools repeat an image's entry
    images = sorted(distinct.values(), key=lambda image: (isinstance(image.id, str), image.id))
    ids = [id_text(image.id) for image in images]
    image_indices: dict[_ImageId, int] = {image_id: index for index, image_id in enumerate(ids)}
    if len(image_indices) < len(images):
        raise UserError(f"{path} gives two images the same id: give each its own.")
    image_indices |= {image.id: index for index, image in enumerate(images)}

    objects = _object_columns(path, file.annotations or [], image_indices)
    used_ids, used_index = np.unique(objects.pop("category_id"), return_inverse=True)
    category_ids, used_names = _parse_categories(path, file.categories, used_ids.tolist())
    classes = list(category_ids)
    return objects | {
        "ids": text_column(ids, path),
        "label_files": text_column([str(path)]).repeat(len(ids)),
        "image_files": text_column([image.stated_path for image in images], path),
        "sizes": parse_sizes([(image.width, image.height) for image in images]),
        "labels": np.array([classes.index(name) for name in used_names], dtype=int)[used_index],
        "classes": np.array(classes, dtype=str),
        "category_ids": np.array(list(category_ids.values()), dtype=int),
    }


def _object_columns(path: Path, annotations: list[msgspec.Raw], image_indices: dict[_ImageId, int]) -> Arrays:
    """Returns the annotations as columns, sorted by image. It empties `annotations`, to free their memory."""
    chunks = [
        _parse_annotations(path, annotations[start : start + _ANNOTATIONS_PER_CHUNK], image_indices)
        for start in range(0, max(1, len(annotations)), _ANNOTATIONS_PER_CHUNK)
    ]
    annotations.clear()
    order = np.concatenate([chunk["image"] for chunk in chunks]).argsort(kind="stable")
    return {name: np.concatenate([chunk.pop(name) for chunk in chunks])[order] for name in list(chunks[0])}


def _parse_annotations(path: Path, raw: list[msgspec.Raw], image_indices: dict[_ImageId, int]) -> Arrays:
    entries = msgspec.json.decode(b"[" + b",".join(raw) + b"]", type=list[_JsonAnnotation], strict=False)
    for entry in entries:
        if entry.image_id not in image_indices:
            entry.image_id = id_text(entry.image_id)
            if entry.image_id not in image_indices:
                raise UserError(f"{path} labels image {entry.image_id}, which it does not list: add it to images.")
        if entry.bbox and len(entry.bbox) != 4:
            raise UserError(f"{path} has a bbox in image {entry.image_id} that is not four numbers: correct it.")
    boxes = from_xywh(np.array([entry.bbox or NO_BOX for entry in entries], dtype=float).reshape(-1, 4))
    for row in np.flatnonzero(~(np.abs(boxes[:, 2:] - boxes[:, :2]) > 0).any(axis=1)).tolist():
        if segmentation := msgspec.json.decode(entries[row].segmentation):
            boxes[row] = _box_around_segmentation(segmentation)
    for row, entry in enumerate(entries):
        if isinstance(entry.attributes, dict) and entry.bbox:  # CVAT states a rotated box as it was before it turned
            boxes[row] = box_around_rotated(boxes[row].tolist(), _rotation(entry.attributes))
    return {
        "image": np.array([image_indices[entry.image_id] for entry in entries], dtype=int),
        "boxes": boxes,
        "category_id": np.array([entry.category_id for entry in entries], dtype=int),
        "difficult": np.array([parse_flag(entry.ignore) for entry in entries], dtype=bool),
        "crowd": np.array([parse_flag(entry.iscrowd) for entry in entries], dtype=bool),
        "area": np.array([parse_positive(entry.area) for entry in entries], dtype=float),
    }


def _rotation(attributes: dict[str, Any]) -> float:
    """Returns CVAT's rotation in degrees. A user's own attribute of that name, such as "left", is none."""
    rotation = attributes.get("rotation")
    return rotation if type(rotation) in (int, float) else 0  # type: ignore[return-value]


def _box_around_segmentation(segmentation: Any) -> Sequence[float]:
    """Returns the box around a list of polygons or a run-length encoded mask, or `NO_BOX` if it is neither."""
    try:
        if isinstance(segmentation, dict):
            x, y, width, height = hotcoco.mask.toBbox(segmentation).tolist()
            return x, y, x + width, y + height
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        coordinates = np.concatenate([np.array(polygon, dtype=float).ravel() for polygon in polygons]).tolist()
    except (KeyError, TypeError, ValueError):
        return NO_BOX
    return box_around_points(coordinates[::2], coordinates[1::2])


def _parse_categories(
    path: Path, categories: list[_JsonCategory], used_ids: list[int]
) -> tuple[dict[str, int], list[str]]:
    """Returns the id of each class by its name, and the name of each of the ids that annotations use."""
    # Roboflow lists the data set itself as a category, which is the others' supercategory and has no objects.
    parents = {category.supercategory for category in categories if isinstance(category.supercategory, str)}
    categories = [
        category
        for category in categories
        if category.id in used_ids or not (category.supercategory == "none" and category.name in parents)
    ]
    names = {category.id: parse_class_name(category.name) for category in categories}
    if any(names[category.id] != parse_class_name(category.name) for category in categories):
        raise UserError(f"{path} gives two categories the same id: give each its own.")
    if unknown := set(used_ids) - set(names):
        raise UserError(f"{path} uses category {min(unknown)}, which it does not list: add it to categories.")
    if nameless := [id_ for id_, name in names.items() if not 0 < len(name) <= limits.NAME_BYTES]:
        raise UserError(f"{path} has no name for category {nameless[0]}: give it one.")
    # The ids in use come last, so that they win where two categories have the same name.
    ids = {name: id_ for id_, name in sorted(names.items(), key=lambda item: item[0] in used_ids)}
    if shared := [names[id_] for id_ in used_ids if ids[names[id_]] != id_]:
        raise UserError(f"{path} uses two categories named {shared[0]!r}: rename one, or give them one id.")
    return ids, [names[id_] for id_ in used_ids]


def id_text(image_id: _ImageId) -> str:
    """Returns an id as text, so that 7, 7.0 and "7" name the same image."""
    if isinstance(image_id, float) and image_id.is_integer():
        image_id = int(image_id)
    return str(image_id).strip()
