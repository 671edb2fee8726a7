"""The PASCAL VOC format: an XML file for each image, and optionally a text file that lists each split."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from lxml import etree

from ssd_lightning import limits
from ssd_lightning.data.checks import Problems
from ssd_lightning.data.formats.fields import parse_class_name, parse_flag, parse_sizes
from ssd_lightning.data.formats.reader import LabelCandidates
from ssd_lightning.data.image_finder import normalized_stem
from ssd_lightning.data.index import Arrays, content_digest, load_or_compute
from ssd_lightning.data.layout import WHOLE_SET, folder_of, split_in_name, split_in_path
from ssd_lightning.data.records import Records, Scoring, text_column
from ssd_lightning.errors import UserError

_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
# These tags are removed before parsing: LabelImg writes them in Windows' code page, whatever the file's encoding is.
_SKIPPED_TAGS = re.compile(rb"<(folder|path)>[^<]*</\1>")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_SPLIT_LIST = re.compile(r"(?P<devkit>.*?)/ImageSets/(?:Main/)?(?P<split>[^/]+)\.txt", re.IGNORECASE)


class _SplitPart(NamedTuple):
    xml_files: list[str]
    split_list: str | None  # a text file that says which of the XML files belong to the split; None for all


class _XmlObject(NamedTuple):
    name: str
    corners: list[float]
    difficult: bool


class _XmlImage(NamedTuple):
    file_name: str
    size: tuple[str | None, str | None]
    objects: list[_XmlObject]


def from_devkit(boxes: np.ndarray) -> np.ndarray:
    """Returns continuous coordinates for the devkit's, which count pixels from 1 with both ends included."""
    return boxes - (1, 1, 0, 0)


class VOCReader:
    """The `LabelReader` for VOC. A split comes from a list, and is named like `VOC2007/trainval`, or from a folder."""

    format_name: ClassVar[str] = "VOC XML"
    one_file_per_image: ClassVar[bool] = True

    def __init__(self, root: Path, xml_files: list[str], text_files: list[str], problems: Problems) -> None:
        self._root = root
        self._problems = problems
        self._parts = _find_splits(root, xml_files, text_files)
        self.splits = sorted(self._parts)
        self.categories: dict[str, int | None] = {}
        self.scoring: Scoring = "voc"
        self.unread_files = xml_files

    @classmethod
    def detect(cls, candidates: LabelCandidates, problems: Problems) -> Self | None:
        xml_files = []
        for paths in _by_folder(candidates.files[".xml"]).values():
            if any(map(_is_voc_xml, paths[:20])):
                xml_files += paths
        return cls(candidates.root, xml_files, candidates.root_files[".txt"], problems) if xml_files else None

    def read(self, split: str) -> Records:
        paths = []
        for xml_files, split_list in self._parts[split]:
            paths += self._listed_files(split_list, xml_files) if split_list else xml_files
        contents = [_read_bytes(path) for path in paths]
        digest = content_digest(os.fsencode("\0".join(paths)), *contents)
        columns = load_or_compute((self._root, split), digest, lambda: _parse_files(paths, contents))
        records = Records.from_columns(columns)
        just_read = set(paths)
        self.unread_files = [path for path in self.unread_files if path not in just_read]
        self.categories |= dict.fromkeys(records.classes)
        return records

    def _listed_files(self, split_list: str, xml_files: list[str]) -> list[str]:
        """Returns the XML files that a split's list names, in its order."""
        by_stem = defaultdict(list)
        for path in xml_files:
            by_stem[normalized_stem(path[: -len(".xml")])].append(path)
        listed: list[str] = []
        missing = []
        for line in _read_split_list(split_list):
            first_word = line.split()[0]  # some tools write boxes after the name
            matches = by_stem.get(normalized_stem(line)) or by_stem.get(normalized_stem(first_word), [])
            if len(matches) > 1:
                matches = [path for path in matches if f"/{Path(line).parent}/" in path] or matches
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

    folders = _by_folder(xml_files)
    folder_splits = {folder: split_in_path(folder, root) for folder in folders}
    named_exactly = any(split_in_path(folder, root, exactly=True) for folder in folders)
    if len(set(folder_splits.values())) == 1 and not named_exactly:
        folder_splits = dict.fromkeys(folders)  # a lone folder called "blood test images" is not a test split
    default_split = "other" if parts or any(folder_splits.values()) else WHOLE_SET
    for folder, split in folder_splits.items():
        parts[split or default_split].append(_SplitPart(folders[folder], None))
    return parts


def _find_split_lists(root: Path, xml_files: list[str], text_files: list[str]) -> dict[str, dict[str, str]]:
    """Returns, for each devkit folder such as `VOC2007`, the path of each split's list."""
    devkits: dict[str, dict[str, str]] = defaultdict(dict)
    for path in text_files:
        if match := _SPLIT_LIST.fullmatch(path):
            devkits[match["devkit"]][match["split"].lower()] = path
    if not devkits and not any(split_in_path(folder, root) for folder in _by_folder(xml_files)):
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
    content = _read_bytes(path)
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    lines = content.decode(encoding, "replace").splitlines()
    names = [re.sub(r"(?i)\.xml$", "", line.strip()).replace("\\", "/") for line in lines]
    return [name for name in names if name]


def _is_voc_xml(path: str) -> bool:
    start = _read_bytes(path, 4096).replace(b"\0", b"")  # UTF-16 has a zero byte beside each ASCII one
    return bool(re.search(rb"<annotation[\s>/]", start))


def _by_folder(paths: list[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for path in paths:
        folders[folder_of(path)].append(path)
    return folders


def _read_bytes(path: str, max_bytes: int = limits.XML_BYTES + 1) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = file.read(min(max_bytes, os.fstat(file.fileno()).st_size))
    except OSError as error:
        raise UserError(f"{path} cannot be opened ({error.strerror}): restore it or remove it.") from None
    if len(content) > limits.XML_BYTES and path.lower().endswith(".xml"):
        raise UserError(f"{path} is past the limit of {limits.XML_BYTES // 10**6} MB for an XML file: remove it.")
    return content


def _parse_files(paths: list[str], contents: list[bytes]) -> Arrays:
    """Returns the columns of `Records` for these XML files."""
    images = []
    errors = []
    for path, content in zip(paths, contents, strict=True):
        try:
            images.append(_parse_xml(path, content))
        except UserError as error:
            errors.append(error.text)
    if errors:
        more = f" {len(errors) - 1:,} more XML files have errors." if len(errors) > 1 else ""
        raise UserError(errors[0] + more)

    objects = [obj for image in images for obj in image.objects]
    classes, labels = np.unique(np.array([obj.name for obj in objects], dtype=str), return_inverse=True)
    corners = np.array([obj.corners for obj in objects]).reshape(-1, 2, 2)
    # As in `from_devkit`, the smaller coordinate moves by a pixel, even if the corners are swapped.
    # Equal coordinates come from a stray click: that box stays empty, and is dropped later.
    is_smaller = np.stack([corners[:, 0] < corners[:, 1], corners[:, 1] < corners[:, 0]], axis=1)
    return {
        "ids": text_column([Path(path).stem for path in paths]),
        "label_files": text_column(paths),
        "image_files": text_column([image.file_name[-limits.NAME_BYTES // 4 :] for image in images]),
        "sizes": parse_sizes([image.size for image in images]),
        "image": np.repeat(np.arange(len(paths)), [len(image.objects) for image in images]).astype(int),
        "boxes": (corners - is_smaller).reshape(-1, 4),
        "labels": labels,
        "difficult": np.array([obj.difficult for obj in objects], dtype=bool),
        "classes": classes,
    }


def _parse_xml(path: str, content: bytes) -> _XmlImage:
    try:
        root = etree.fromstring(_SKIPPED_TAGS.sub(b"", content).lstrip(), _PARSER)
    except etree.XMLSyntaxError as error:
        reason = " ".join(str(error.msg).split())
        raise UserError(f"{path} cannot be read as XML ({reason}): repair it or remove it.") from None
    if root.tag != "annotation":
        raise UserError(f"{path} holds <{root.tag}> and not VOC's <annotation>: export it as PASCAL VOC, or move it.")
    objects = []
    for element in root.iterfind("object"):
        tags = {child.tag: child for child in element}
        has_plain_name = "name" in tags and len(tags["name"]) == 0
        name = parse_class_name(tags["name"].text) if has_plain_name else ""
        if not 0 < len(name) <= limits.NAME_BYTES:
            raise UserError(f"{path} has an object with no <name> in plain text: give it its class.")
        try:
            coordinates = {child.tag: child.text for child in tags["bndbox"]}
            corners = [float(coordinates[corner]) for corner in _CORNERS]
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} has a <bndbox> without numbers for {', '.join(_CORNERS)}: correct it.") from None
        difficult = "difficult" in tags and parse_flag(tags["difficult"].text)
        objects.append(_XmlObject(name, corners, difficult))
    size = root.findtext("size/width"), root.findtext("size/height")
    return _XmlImage(root.findtext("filename") or "", size, objects)
