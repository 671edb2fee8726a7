"""PASCAL VOC: an XML file for each image, and perhaps a list for each split."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from lxml import etree

from ssd_lightning import limits
from ssd_lightning.data.checks import Problems
from ssd_lightning.data.classes import tidy
from ssd_lightning.data.image_finder import stem
from ssd_lightning.data.index import Arrays, content_of, remembered
from ssd_lightning.data.layout import WHOLE_SET, folder_of, split_named, split_of
from ssd_lightning.data.records import HASH_WORDS, Records, Scoring, as_sizes, is_set, text_column
from ssd_lightning.errors import UserError

_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
# LabelImg writes these in Windows' code page, whatever the rest is in.
_UNREAD = re.compile(rb"<(folder|path)>[^<]*</\1>")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_LIST = re.compile(r"(.*?)/ImageSets/(?:Main/)?([^/]+)\.txt", re.IGNORECASE)


def from_devkit(boxes: np.ndarray) -> np.ndarray:
    """Continuous coordinates from the devkit's, which count pixels from 1 with both ends included."""
    return boxes - (1, 1, 0, 0)


class VOCReader:
    """Splits come from lists, and are named like `VOC2007/trainval`; or else from folders' names."""

    scoring: Scoring = "voc"
    own_names = True

    def __init__(self, root: Path, labels: list[str], texts: list[str], problems: Problems) -> None:
        self._root, self._problems = root, problems
        self.categories: dict[str, int | None] = {}
        self._parts: dict[str, list[tuple[list[str], str | None]]] = defaultdict(list)  # XML files, and their list
        self.unread = dict.fromkeys(labels)
        for kit, lists in sorted(_kits(root, labels, texts).items(), reverse=True):  # one inside another comes first
            if inside := [path for path in labels if path.startswith(kit + os.sep)]:
                labels = [path for path in labels if not path.startswith(kit + os.sep)]
                for name, path in lists.items():
                    self._parts[f"{Path(kit).name}/{name}"].append((inside, path))
        folders = _by_folder(labels)
        named = {folder: split_of(folder, root) for folder in folders}
        if len(set(named.values())) == 1 and not any(split_of(folder, root, exactly=True) for folder in folders):
            named = dict.fromkeys(folders)  # "blood test images" is no split
        rest = "other" if self._parts or any(named.values()) else WHOLE_SET
        for folder, split in named.items():
            self._parts[split or rest].append((folders[folder], None))
        self.splits = sorted(self._parts)

    def read(self, split: str) -> Records:
        paths = [
            path for files, listed in self._parts[split] for path in (self._listed(listed, files) if listed else files)
        ]
        contents = [_content(path) for path in paths]
        content = content_of(os.fsencode("\0".join(paths)), *contents)
        arrays: Any = remembered((self._root, split), content, lambda: _parsed(paths, contents))
        for path in paths:
            self.unread.pop(path, None)
        records = Records(**arrays | {"classes": arrays["classes"].tolist()})
        self.categories |= dict.fromkeys(records.classes)
        return records

    def _listed(self, path: str, files: list[str]) -> list[str]:
        by_stem = defaultdict(list)
        for file in files:
            by_stem[stem(file[:-4])].append(file)
        content = _content(path)
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        lines = content.decode(encoding, "replace").splitlines()
        found, missing = dict[str, None](), []
        for line in filter(None, (re.sub(r"(?i)\.xml$", "", line.strip()).replace("\\", "/") for line in lines)):
            named = by_stem.get(stem(line)) or by_stem.get(stem(line.split()[0]), [])  # boxes may follow the name
            named = [file for file in named if len(named) > 1 and f"/{Path(line).parent}/" in file] or named
            found |= dict.fromkeys(named)
            if not named:
                missing.append(f"{path} ({line})")
        if found or "test" not in Path(path).stem:  # a test split's labels may be kept secret, as VOC2012's are
            self._problems.name("Listed images left out, because they have no XML file", missing)
        return list(found)


def voc_files(paths: list[str]) -> list[str]:
    """Those in folders where some XML file is VOC's."""

    def is_voc(path: str) -> bool:
        return bool(re.search(rb"<annotation[\s>/]", _content(path, 4096).replace(b"\0", b"")))

    return [path for files in _by_folder(paths).values() if any(map(is_voc, files[:20])) for path in files]


def _by_folder(paths: list[str]) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for path in paths:
        folders[folder_of(path)].append(path)
    return folders


def _kits(root: Path, labels: list[str], texts: list[str]) -> dict[str, dict[str, str]]:
    """For each folder that has lists of its splits, those lists by name."""
    kits: dict[str, dict[str, str]] = defaultdict(dict)
    for found in filter(None, map(_LIST.fullmatch, texts)):
        kits[found[1]][found[2].lower()] = found[0]
    if not kits and not any(split_of(folder, root) for folder in _by_folder(labels)):
        loose = {path: split for path in texts if (split := split_named(Path(path).stem, exactly=True))}
        if len({folder_of(path) for path in loose}) == 1 and any("train" in split for split in loose.values()):
            kits[str(root)] = {split: path for path, split in loose.items()}
    # The devkit also has a list for each class and split, such as cat_train.txt.
    return {
        kit: {name: path for name, path in lists.items() if not any(name.endswith(f"_{other}") for other in lists)}
        for kit, lists in kits.items()
        if any(map(split_named, lists))
    }


def _content(path: str, most: int = limits.XML_BYTES + 1) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = file.read(min(most, os.fstat(file.fileno()).st_size))
    except OSError as error:
        raise UserError(f"{path} cannot be opened ({error.strerror}): restore it or remove it.") from None
    if len(content) > limits.XML_BYTES and path.lower().endswith(".xml"):
        raise UserError(f"{path} is past the limit of {limits.XML_BYTES // 10**6} MB for an XML file: remove it.")
    return content


def _parsed(paths: list[str], contents: list[bytes]) -> Arrays:
    images, errors = [], []
    for path, content in zip(paths, contents, strict=True):
        try:
            images.append(_image(path, content))
        except UserError as error:
            errors.append(error.text)
    if errors:
        more = f" {len(errors) - 1:,} more XML files have faults." if len(errors) > 1 else ""
        raise UserError(errors[0] + more)
    objects = [each for _, _, own in images for each in own]
    classes, labels = np.unique(np.array([name for name, _, _ in objects], dtype=str), return_inverse=True)
    boxes = np.array([corners for _, corners, _ in objects]).reshape(-1, 2, 2)
    # The smaller corner moves by a pixel. A stray click stays empty, and so is dropped.
    lower = np.stack([boxes[:, 0] < boxes[:, 1], boxes[:, 1] < boxes[:, 0]], axis=1)
    return {
        "ids": text_column([Path(path).stem for path in paths]),
        "sources": text_column(paths),
        "files": text_column([file[-limits.NAME_BYTES // 4 :] for file, _, _ in images]),
        "sizes": as_sizes([size for _, size, _ in images]),
        "contents": np.zeros(len(paths), np.uint64),
        "perceptual_hashes": np.zeros((len(paths), HASH_WORDS), np.uint64),
        "image": np.repeat(np.arange(len(paths)), [len(own) for _, _, own in images]).astype(int),
        "boxes": (boxes - lower).reshape(-1, 4),
        "labels": labels,
        "difficult": np.array([difficult for _, _, difficult in objects], dtype=bool),
        "crowd": np.zeros(len(objects), dtype=bool),
        "area": np.full(len(objects), np.nan),
        "classes": classes,
    }


def _image(path: str, content: bytes) -> tuple[str, tuple[Any, Any], list[tuple[str, list[float], bool]]]:
    """The stated file name and size, and each object's name, corners and difficulty."""
    try:
        root = etree.fromstring(_UNREAD.sub(b"", content).lstrip(), _PARSER)
    except etree.XMLSyntaxError as error:
        reason = " ".join(str(error.msg).split())
        raise UserError(f"{path} cannot be read as XML ({reason}): repair it or remove it.") from None
    if root.tag != "annotation":
        raise UserError(f"{path} holds <{root.tag}> and not VOC's <annotation>: export it as PASCAL VOC, or move it.")
    objects = []
    for element in root.iterfind("object"):
        parts = {part.tag: part for part in element}
        name = tidy(parts["name"].text) if "name" in parts and len(parts["name"]) == 0 else ""
        if not 0 < len(name) <= limits.NAME_BYTES:
            raise UserError(f"{path} has an object with no <name> in plain text: give it its class.")
        try:
            sides = {side.tag: side.text for side in parts["bndbox"]}
            corners = [float(sides[side]) for side in _CORNERS]
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path} has a <bndbox> without numbers for {', '.join(_CORNERS)}: correct it.") from None
        objects.append((name, corners, "difficult" in parts and is_set(parts["difficult"].text)))
    return root.findtext("filename") or "", (root.findtext("size/width"), root.findtext("size/height")), objects
