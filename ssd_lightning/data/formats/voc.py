"""The PASCAL VOC format: an XML file for each image, and optionally a text file that lists each split."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from lxml import etree

from ssd_lightning import limits
from ssd_lightning.data.checks import Problems
from ssd_lightning.data.formats.columns import LabelledImage, LabelledObject, to_columns
from ssd_lightning.data.formats.fields import parse_class_name, parse_flag
from ssd_lightning.data.formats.label_files import (
    by_folder,
    load_or_parse,
    parse_each,
    read_bytes,
    read_lines,
    splits_by_folder,
)
from ssd_lightning.data.formats.reader import LabelCandidates, LabelReader
from ssd_lightning.data.formats.shapes import NO_BOX, box_around_points, box_around_rotated
from ssd_lightning.data.image_finder import normalized_stem
from ssd_lightning.data.layout import folder_of, split_in_name, split_in_path, stem_of, system_name
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError

_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
# These tags are removed before parsing: LabelImg writes them in Windows' code page, whatever the file's encoding is.
_SKIPPED_TAGS = re.compile(rb"<(folder|path)>[^<]*</\1>")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SPLIT_LIST = re.compile(r"(?P<devkit>.*?)/ImageSets/(?:Main/)?(?P<split>[^/]+)\.txt", re.IGNORECASE)


class _SplitPart(NamedTuple):
    xml_files: list[str]
    split_list: str | None  # a text file that says which of the XML files belong to the split; None for all


def from_devkit(boxes: np.ndarray) -> np.ndarray:
    """Returns continuous coordinates for the devkit's, which count pixels from 1 with both ends included."""
    return boxes - (1, 1, 0, 0)


class VOCReader(LabelReader):
    """The `LabelReader` for VOC. A split comes from a list, and is named like `VOC2007/trainval`, or from a folder."""

    format_name: ClassVar[str] = "VOC XML"
    one_file_per_image: ClassVar[bool] = True

    def __init__(self, root: Path, xml_files: list[str], text_files: list[str], problems: Problems) -> None:
        self._root = root
        self._problems = problems
        self._parts = _find_splits(root, xml_files, text_files)
        self.splits = sorted(self._parts)
        self.categories = {}
        self.scoring = "voc"
        self.label_files = xml_files

    @classmethod
    def detect(cls, candidates: LabelCandidates, problems: Problems) -> Self | None:
        xml_files = []
        for paths in by_folder(candidates.files[".xml"]).values():
            if any(map(_is_voc_xml, paths[:20])):
                xml_files += paths
        return cls(candidates.root, xml_files, candidates.root_files[".txt"], problems) if xml_files else None

    def read(self, split: str) -> Records:
        paths = []
        for xml_files, split_list in self._parts[split]:
            paths += self._listed_files(split_list, xml_files) if split_list else xml_files
        columns = load_or_parse(
            (self._root, split), paths, lambda contents: to_columns(parse_each(paths, contents, _parse_xml))
        )
        records = Records.from_columns(columns)
        self.categories[split] = dict.fromkeys(records.classes)
        return records

    def _listed_files(self, split_list: str, xml_files: list[str]) -> list[str]:
        """Returns the XML files that a split's list names, in its order."""
        by_stem = defaultdict(list)
        for path in xml_files:
            by_stem[normalized_stem(path[: -len(".xml")])].append(path)
        listed: list[str] = []
        missing = []
        for line in _read_split_list(split_list):
            # A class's list has a flag after the name, and some tools write boxes there.
            names = line, line.rsplit(maxsplit=1)[0], line.split()[0]
            name = next((name for name in names if normalized_stem(name) in by_stem), line)
            matches = by_stem.get(normalized_stem(name), [])
            if len(matches) > 1:
                matches = [path for path in matches if f"/{Path(name).parent}/" in path] or matches
                exact = Path(name).name, Path(name).stem
                matches = [path for path in matches if stem_of(path) in exact] or matches
            listed += matches
            if not matches:
                missing.append(f"{split_list} ({line})")
        if listed or "test" not in Path(split_list).stem:  # a test split's labels may be kept secret, as VOC2012's are
            self._problems.add_names("Listed images left out, because they have no XML file", missing)
        return list(dict.fromkeys(listed))


def _find_splits(root: Path, xml_files: list[str], text_files: list[str]) -> dict[str, list[_SplitPart]]:
    """Returns the files of each split: by the lists where there are any, and by the folders' names elsewhere."""
    parts: dict[str, list[_SplitPart]] = defaultdict(list)
    devkits = _find_split_lists(root, xml_files, text_files)
    for devkit in sorted(devkits, reverse=True):  # a devkit inside another takes its files first
        if inside := [path for path in xml_files if path.startswith(devkit + os.sep)]:
            xml_files = [path for path in xml_files if not path.startswith(devkit + os.sep)]
            for name, split_list in devkits[devkit].items():
                parts[f"{Path(devkit).name}/{name}"].append(_SplitPart(inside, split_list))

    for split, paths in splits_by_folder(root, xml_files, bool(parts)).items():
        parts[split].append(_SplitPart(paths, None))
    return parts


def _find_split_lists(root: Path, xml_files: list[str], text_files: list[str]) -> dict[str, dict[str, str]]:
    """Returns, for each devkit folder such as `VOC2007`, the path of each split's list."""
    devkits: dict[str, dict[str, str]] = defaultdict(dict)
    for path in text_files:
        if match := _SPLIT_LIST.fullmatch(path):
            devkits[match["devkit"]][match["split"].lower()] = path
    if not devkits and not any(split_in_path(folder, root) for folder in by_folder(xml_files)):
        # With no ImageSets folder, files such as train.txt and val.txt count if they all lie in one folder.
        loose = {path: split for path in text_files if (split := split_in_name(Path(path).stem, exactly=True))}
        if len({folder_of(path) for path in loose}) == 1 and any("train" in split for split in loose.values()):
            devkits[str(root)] = {split: path for path, split in loose.items()}
    # The devkit also has a list for each class and split, such as cat_train.txt. Those are not splits.
    return {
        devkit: {name: path for name, path in lists.items() if not any(name.endswith(f"_{other}") for other in lists)}
        for devkit, lists in devkits.items()
        if any(map(split_in_name, lists))
    }


def _read_split_list(path: str) -> list[str]:
    """Returns the list's lines that are not empty, with forward slashes and without `.xml`."""
    names = [re.sub(r"(?i)\.xml$", "", system_name(line)).replace("\\", "/") for line in read_lines(path)]
    return [name for name in names if name.strip()]


def _is_voc_xml(path: str) -> bool:
    start = read_bytes(path, 4096).replace(b"\0", b"")  # UTF-16 has a zero byte beside each ASCII one
    return bool(re.search(rb"<annotation[\s>/]", start))


def _parse_xml(path: str, content: bytes) -> LabelledImage:
    try:
        root = etree.fromstring(_SKIPPED_TAGS.sub(b"", content).lstrip(), _PARSER)
    except etree.XMLSyntaxError as error:
        reason = " ".join(str(error.msg).split())
        raise UserError(f"{path} cannot be read as XML ({reason}): repair it or remove it.") from None
    if root.tag != "annotation":
        raise UserError(f"{path} holds <{root.tag}> and not VOC's <annotation>: export it as PASCAL VOC, or move it.")
    # Whatever has a box is an object, however it is tagged or nested, except a <part> such as a person's hand.
    elements = dict.fromkeys(
        each if each.tag == "object" else each.getparent() for each in root.iter("object", "bndbox")
    )
    objects = [obj for element in elements if element.tag != "part" for obj in _parse_object(element, path)]
    size = root.findtext("size/width"), root.findtext("size/height")
    return LabelledImage(stem_of(path), path, root.findtext("filename") or "", size, objects)


def _parse_object(element: Any, path: str) -> list[LabelledObject]:
    """Returns an object for each <bndbox> of the element or, if it has none, for each of its other shapes."""
    children = defaultdict(list)
    for child in element:
        children[child.tag].append(child)
    if any(parse_flag(flag.text) for flag in children["deleted"]):
        return []
    names = [parse_class_name(name.text) if len(name) == 0 else "" for name in children["name"]]
    if not names or not all(0 < len(name) <= limits.NAME_BYTES for name in names):
        raise UserError(f"{path} has an object with no <name> in plain text: give it its class.")
    difficult = any(parse_flag(flag.text) for flag in children["difficult"])
    rotation = element.findtext("attributes/attribute[name='rotation']/value") if children["attributes"] else None

    boxes = []
    for shape in children["bndbox"] or children["robndbox"] or children["polygon"]:
        try:
            boxes.append(box_around_rotated(_parse_shape(shape), float(rotation or 0)))
        except (KeyError, TypeError, ValueError):
            wanted = ", ".join(_CORNERS) if shape.tag == "bndbox" else "its coordinates"
            raise UserError(f"{path} has a <{shape.tag}> without numbers for {wanted}: correct it.") from None
    boxes = boxes or [NO_BOX]
    if len(set(names)) == 1:
        names = names[:1] * len(boxes)
    elif len(names) != len(boxes):
        raise UserError(f"{path} has an object with several names ({', '.join(names)}): give each box one.")
    return [LabelledObject(name, box, difficult) for name, box in zip(names, boxes, strict=True)]


def _parse_shape(shape: Any) -> Sequence[float]:
    """Returns the box around a <bndbox>, a <polygon> or roLabelImg's <robndbox>, in continuous coordinates."""
    values = {child.tag: child.text for child in shape}
    if "cx" in values:
        x, y, width, height, radians = (float(values[tag]) for tag in ("cx", "cy", "w", "h", "angle"))
        return box_around_rotated((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(radians))
    if shape.tag == "bndbox" and "x1" not in values:
        x1, y1, x2, y2 = (float(values[corner]) for corner in _CORNERS)
    else:  # points such as <x1>, <x_left_top> or <pt><x>
        xs, ys = ([float(each.text) for each in shape.iter("*") if each.tag.startswith(axis)] for axis in "xy")
        x1, y1, x2, y2 = box_around_points(xs, ys)
    # As in `from_devkit`, the smaller coordinate moves by a pixel, even if the corners are swapped.
    # Equal coordinates come from a stray click: that box stays empty, and is dropped later.
    return x1 - (x1 < x2), y1 - (y1 < y2), x2 - (x2 < x1), y2 - (y2 < y1)
