"""COCO: an instances JSON file for each split. VOC converted to this form marks difficult objects with `ignore`."""

import mmap
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from ssd_lightning import limits
from ssd_lightning.data.classes import tidy
from ssd_lightning.data.index import Arrays, content_of, remembered
from ssd_lightning.data.layout import WHOLE_SET, split_of
from ssd_lightning.data.records import HASH_WORDS, Records, Scoring, as_number, as_sizes, is_set, text_column
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import read_json

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_AT_ONCE = 20_000  # annotations: only so many are Python objects at a time
_Id = int | float | str


class _Image(msgspec.Struct, gc=False):
    id: _Id
    file_name: str | None = None
    width: Any = None
    height: Any = None


class _Category(msgspec.Struct):
    id: int
    name: str | int
    supercategory: Any = None


class _Object(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: int
    bbox: tuple[float, ...] | None = None
    area: Any = None
    iscrowd: Any = None
    ignore: Any = None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[msgspec.Raw] | None = None


def from_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


class COCOReader:
    """A split is named by its file or its folder."""

    own_names = False

    def __init__(self, root: Path, labels: list[str]) -> None:
        self.scoring: Scoring = "coco"
        self.categories: dict[str, int | None] = {}
        found: dict[str | None, list[str]] = defaultdict(list)
        for path in labels:
            found[split_of(path, root)].append(path)
        rest = found.pop(None, [])
        if found:
            for path in rest:
                found[Path(path).stem].append(path)
        self._files = {str(split): paths for split, paths in found.items()} or {WHOLE_SET: labels}
        self.unread = dict.fromkeys(labels)
        self.splits = sorted(self._files)

    def read(self, split: str) -> Records:
        if len(paths := self._files[split]) > 1:
            raise UserError(f"There are rival annotation files ({listing(paths)}): choose with data.annotations.")
        if (path := Path(paths[0])).stat().st_size > limits.JSON_BYTES:
            raise UserError(f"{path} is past the limit of {limits.JSON_BYTES // 10**9} GB for a JSON file: divide it.")
        with path.open("rb") as file:
            content = content_of(*map(xxhash.xxh3_128_digest, iter(lambda: file.read(2**22), b"")))
        arrays: Any = remembered(path, content, lambda: _parsed(path))
        self.unread.pop(paths[0], None)
        numbers, classes = arrays.pop("numbers").tolist(), arrays["classes"].tolist()
        records = Records(**arrays | {"classes": classes})
        self.categories = dict(zip(classes, numbers, strict=True)) | self.categories
        if (records.difficult & ~records.crowd).any():
            self.scoring = "voc"
        return records


def coco_files(paths: list[str]) -> list[str]:
    """Those that have a list of images, which a search finds long before a parser would."""
    marks = [re.compile(re.escape('"images"'.encode(code)[:-1]) + rb"[\0\s\":]+\[") for code in ("utf-8", "utf-16-le")]

    def lists_images(path: Path) -> bool:
        with _mapped(path) as content:
            return any(mark.search(content) for mark in marks)

    return [path for path in paths if not Path(path).name.startswith(_OTHER_TASKS) and lists_images(Path(path))]


@contextmanager
def _mapped(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise UserError(f"{path} cannot be opened ({error.strerror}): restore it or remove it.") from None


def _parsed(path: Path) -> Arrays:
    try:
        with _mapped(path) as content:
            try:
                file = msgspec.json.decode(content, type=_File, strict=False)
            except msgspec.ValidationError:
                raise
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                # Python's own parser takes a byte-order mark, UTF-16 and NaN, or says what else is wrong.
                file = msgspec.json.decode(msgspec.json.encode(read_json(path)), type=_File, strict=False)
            return _columns(path, file)
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} has an entry of the wrong form ({error}): correct it, or export it again.") from None


def _columns(path: Path, file: _File) -> Arrays:
    # COCO breaks ties between scores by image id.
    images = sorted(file.images, key=lambda image: (isinstance(image.id, str), image.id))
    ids = [_text(image.id) for image in images]
    places: dict[Any, int] = {name: place for place, name in enumerate(ids)}
    if len(places) < len(images):
        raise UserError(f"{path} gives two images the same id: give each its own.")
    places |= {image.id: place for place, image in enumerate(images)}
    raw = file.annotations or []
    parts = [_objects(path, raw[start : start + _AT_ONCE], places) for start in range(0, len(raw) or 1, _AT_ONCE)]
    raw.clear()
    order = np.concatenate([part["image"] for part in parts]).argsort(kind="stable")
    objects = {name: np.concatenate([part.pop(name) for part in parts])[order] for name in list(parts[0])}
    used, inverse = np.unique(objects["labels"], return_inverse=True)
    categories, names = _categories(path, file.categories, used.tolist())
    return objects | {
        "ids": text_column(ids, path),
        "sources": text_column([str(path)]).repeat(len(ids)),
        "files": text_column([image.file_name or "" for image in images], path),
        "sizes": as_sizes([(image.width, image.height) for image in images]),
        "contents": np.zeros(len(ids), np.uint64),
        "perceptual_hashes": np.zeros((len(ids), HASH_WORDS), np.uint64),
        "labels": np.array([list(categories).index(name) for name in names], dtype=int)[inverse],
        "classes": np.array(list(categories), dtype=str),
        "numbers": np.array(list(categories.values()), dtype=int),
    }


def _objects(path: Path, raw: list[msgspec.Raw], places: dict[Any, int]) -> Arrays:
    entries = msgspec.json.decode(b"[" + b",".join(raw) + b"]", type=list[_Object], strict=False)
    for entry in entries:
        if entry.image_id not in places:
            if (name := _text(entry.image_id)) not in places:
                raise UserError(f"{path} labels image {name}, which it does not list: add it to images.")
            entry.image_id = name
        if entry.bbox and len(entry.bbox) != 4:
            raise UserError(f"{path} has a bbox in image {entry.image_id} that is not four numbers: correct it.")
    boxes = np.fromiter(chain.from_iterable([entry.bbox or (0, 0, 0, 0) for entry in entries]), float)
    return {
        "image": np.array([places[entry.image_id] for entry in entries], dtype=int),
        "boxes": from_xywh(boxes.reshape(-1, 4)),
        "labels": np.array([entry.category_id for entry in entries], dtype=int),
        "difficult": np.array([is_set(entry.ignore) for entry in entries], dtype=bool),
        "crowd": np.array([is_set(entry.iscrowd) for entry in entries], dtype=bool),
        "area": np.array([as_number(entry.area) for entry in entries], dtype=float),
    }


def _categories(path: Path, listed: list[_Category], used: list[int]) -> tuple[dict[str, int], list[str]]:
    """The id of each class, and the name of each of the `used` ids."""
    # Roboflow lists the data set itself as a category, which is the others' supercategory and has no objects.
    parents = {other.supercategory for other in listed if isinstance(other.supercategory, str)}
    listed = [each for each in listed if each.id in used or not (each.supercategory == "none" and each.name in parents)]
    names = {category.id: tidy(category.name) for category in listed}
    if len({(category.id, tidy(category.name)) for category in listed}) > len(names):
        raise UserError(f"{path} gives two categories the same id: give each its own.")
    if unknown := set(used) - set(names):
        raise UserError(f"{path} uses category {min(unknown)}, which it does not list: add it to categories.")
    if nameless := [number for number, name in names.items() if not 0 < len(name) <= limits.NAME_BYTES]:
        raise UserError(f"{path} has no name for category {nameless[0]}: give it one.")
    numbers = {name: number for number, name in sorted(names.items(), key=lambda item: item[0] in used)}
    if shared := [names[number] for number in used if numbers[names[number]] != number]:
        raise UserError(f"{path} uses two categories named {shared[0]!r}: rename one, or give them one id.")
    return numbers, [names[number] for number in used]


def _text(name: _Id) -> str:
    return str(int(name) if isinstance(name, float) and name.is_integer() else name).strip()
