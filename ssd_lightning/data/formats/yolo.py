"""The YOLO format: a text file for each image, with a row for each object, in fractions of the image's size.

A row is a class number followed by a box (centre x, centre y, width, height) or by a polygon's points, and perhaps by a
confidence or keypoints. `yolo_config` reads the files that name classes and splits, and `yolo_layout` finds the images.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from ssd_lightning.data.checks import Problems
from ssd_lightning.data.formats.label_files import as_text, by_folder, load_or_parse, parse_each
from ssd_lightning.data.formats.reader import LabelCandidates, LabelReader
from ssd_lightning.data.formats.shapes import box_around_points
from ssd_lightning.data.formats.yolo_config import CONFIG_SUFFIXES, ClassNames, find_config
from ssd_lightning.data.formats.yolo_layout import YOLOLayout, starts_with_row, usual_label_folders
from ssd_lightning.data.index import Arrays
from ssd_lightning.data.layout import folder_of, stem_of
from ssd_lightning.data.records import Records, text_column
from ssd_lightning.errors import UserError

_MAX_FRACTION = 2  # a box may run past its image, but a larger number is in pixels
_MAX_CLASS_NUMBER = 100_000
_SAMPLED_FILES = 200
_ROW_FORM = "a class number and then x y width height, or a polygon's points"
# Spreadsheets and scripts put these between or around the numbers.
_SEPARATORS = re.compile(r"[,;\"'\[\]()\0\x1a\ufeff\u200b]")
_DECIMAL_COMMAS = re.compile(r"\d+([\s;]+\"?-?\d+(,\d+)?([eE]-?\d+)?\"?){4,}[\s;]*")


class YOLOReader(LabelReader):
    """The `LabelReader` for YOLO. An image whose label file is empty or missing has no objects."""

    format_name: ClassVar[str] = "YOLO text"
    one_file_per_image: ClassVar[bool] = True
    finds_images: ClassVar[bool] = True
    boxes_are_fractions: ClassVar[bool] = True

    def __init__(self, candidates: LabelCandidates, problems: Problems) -> None:
        config = find_config(candidates)
        self._root = candidates.root
        self._problems = problems
        self._has_keypoints = bool(config and config.has_keypoints)
        self._names = ClassNames(config, candidates)
        self._layout = YOLOLayout(candidates, config, problems)
        self.splits = sorted(self._layout.splits)
        self.categories = {}
        self.scoring = "coco"
        self.label_files = self._layout.label_files

    @classmethod
    def detect(cls, candidates: LabelCandidates, problems: Problems) -> Self | None:
        if candidates.path.is_file():
            is_config = candidates.path.suffix.lower() in CONFIG_SUFFIXES
            return cls(replace(candidates, files=candidates.root_files), problems) if is_config else None
        return cls(candidates, problems) if _has_rows(candidates.files[".txt"]) or find_config(candidates) else None

    def read(self, split: str) -> Records:
        images = self._layout.splits[split]
        label_files = [self._layout.label_of.get(image) for image in images]
        paths = [path for path in label_files if path]
        parse = partial(_parse_files, paths, self._has_keypoints)
        rows = load_or_parse((self._root, split, "yolo", self._has_keypoints), paths, parse)
        unlabelled = [image for image, path in zip(images, label_files, strict=True) if not path]
        self._problems.add_names("Images with no label file, taken to have no objects", unlabelled)

        labels, self.categories[split] = self._to_labels(paths, rows["file_index"], rows["number"])
        columns = {
            "ids": text_column([stem_of(image) for image in images]),
            "label_files": text_column([path or image for image, path in zip(images, label_files, strict=True)]),
            "image_files": text_column(images),
            "sizes": np.zeros((len(images), 2), int),
            "image": np.flatnonzero([bool(path) for path in label_files])[rows["file_index"]],
            "boxes": rows["boxes"],
            "labels": labels,
            "classes": np.array(list(self.categories[split]), dtype=str),
        }
        return Records.from_columns(columns)

    def _to_labels(
        self, paths: list[str], files: np.ndarray, numbers: np.ndarray
    ) -> tuple[np.ndarray, dict[str, int | None]]:
        """Returns each row's label, and the number of each class by name. Each folder may have its own names."""
        folders, folder_indices = np.unique([folder_of(path) for path in paths], return_inverse=True)
        row_folders = folder_indices[files]
        categories: dict[str, int | None] = {}
        labels = np.zeros(len(numbers), int)
        for index, folder in enumerate(folders.tolist()):
            rows = np.flatnonzero(row_folders == index)
            used, used_indices = np.unique(numbers[rows], return_inverse=True)
            source, names = self._names.for_folder(folder)
            if not names:
                names = {number: str(number) for number in used.tolist()}
                problem = "Classes named by their numbers, since no data.yaml or classes.txt names them"
                self._problems.add_names(problem, names.values())
            if unknown := set(used.tolist()) - set(names):
                path = paths[files[rows[numbers[rows] == min(unknown)][0]]]
                raise UserError(
                    f"{path} has class {min(unknown)}, for which {source} has no name (classes count from 0, and it "
                    f"names {len(names)}): add the name there, or correct the row."
                )
            for number, name in names.items():
                categories.setdefault(name, number)
            label_of = {name: label for label, name in enumerate(categories)}
            labels[rows] = np.array([label_of[names[number]] for number in used.tolist()], dtype=int)[used_indices]
        return labels, categories


def are_strays(other_label_files: list[str], candidates: LabelCandidates) -> bool:
    """Returns whether the label files of another format are only a few, among YOLO's or among their images."""
    folders = {usual for folder in by_folder(other_label_files) for usual in usual_label_folders(folder)}
    text_files = [path for path in candidates.files[".txt"] if folder_of(path) in folders]
    return len(text_files) > 4 * len(other_label_files) and _has_rows(text_files)


def _has_rows(text_files: list[str]) -> bool:
    """Returns whether any file starts with one of YOLO's rows, judging each folder by a sample."""
    samples = (paths[:: len(paths) // _SAMPLED_FILES + 1] for paths in by_folder(text_files).values())
    return any(starts_with_row(path) for sample in samples for path in sample)


def _parse_files(paths: list[str], has_keypoints: bool, contents: list[bytes]) -> Arrays:
    """Returns for each row its `file_index`, its class `number`, and its box as fractions."""
    tables = list(parse_each(paths, contents, partial(_parse_file, has_keypoints=has_keypoints)))
    rows = np.concatenate([np.zeros((0, 5)), *tables])
    return {
        "file_index": np.repeat(np.arange(len(paths)), [len(table) for table in tables]).astype(int),
        "number": rows[:, 0].astype(int),
        "boxes": rows[:, 1:],
    }


def _parse_file(path: str, content: bytes, has_keypoints: bool) -> np.ndarray:
    """Returns a row (class number, x1, y1, x2, y2) for each object."""
    rows = []
    for line_number, line in enumerate(as_text(content).splitlines(), 1):
        try:
            if numbers := _parse_numbers(line):
                rows.append(_parse_row(numbers, has_keypoints))
        except _PixelsError:
            raise UserError(
                f"{path} has pixels on line {line_number} ({line.strip()[:60]!r}), where YOLO has fractions: "
                "divide them by the image's width and height."
            ) from None
        except ValueError:
            raise UserError(
                f"{path} has {line.strip()[:60]!r} on line {line_number}, and not {_ROW_FORM}: correct it."
            ) from None
    return np.array(rows, dtype=float).reshape(-1, 5)


class _PixelsError(ValueError):
    """A row's coordinates are too large to be fractions."""


def _parse_numbers(line: str) -> list[float]:
    try:
        return list(map(float, line.split()))
    except ValueError:
        line = line.partition("#")[0].strip().replace("\u2212", "-")
        if _DECIMAL_COMMAS.fullmatch(line):
            line = line.replace(",", ".")
        return list(map(float, _SEPARATORS.sub(" ", line).split()))


def _parse_row(numbers: list[float], has_keypoints: bool) -> Sequence[float]:
    class_number, *values = numbers
    if len(values) < 4 or not class_number.is_integer() or not 0 <= class_number <= _MAX_CLASS_NUMBER:
        raise ValueError
    if len(values) <= 5 or has_keypoints or _ends_in_keypoints(values):
        x, y, width, height = coordinates = values[:4]
        box: Sequence[float] = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        coordinates = values[: len(values) // 2 * 2]  # an odd number at the end is a confidence
        box = box_around_points(coordinates[::2], coordinates[1::2])
    if _MAX_FRACTION < max(coordinates) < np.inf:
        raise _PixelsError
    return class_number, *box


def _ends_in_keypoints(values: list[float]) -> bool:
    """Returns whether a box is followed by triples (x, y, visibility), whose visibility is 0, 1 or 2."""
    if len(values) % 3 != 1:
        return False
    visibilities = set(values[6::3])
    return visibilities <= {0, 1, 2} and (2 in visibilities or not any(values[4:]))
