"""Reading another detector's saved detections: a COCO results file, or the VOC devkit's text files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ssd_lightning.data.formats.coco import from_xywh
from ssd_lightning.data.formats.voc import from_devkit
from ssd_lightning.data.layout import split_in_name, walk
from ssd_lightning.data.records import Record
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import read_json
from ssd_lightning.structures import Detections


class _FileDetections(NamedTuple):
    image_ids: list[str]
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def detection_files(path: Path) -> list[Path]:
    """Returns the text files below `path` if it is a folder, and otherwise `path` itself."""
    files = [file for file in map(Path, walk(path)) if file.suffix.lower() == ".txt"] if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise UserError(f"detections={path} has no detections: name a COCO results file, or a folder of devkit files.")
    return files


def read_detections(path: Path, records: Sequence[Record], categories: Mapping[str, int]) -> Detections:
    """Returns the detections in pixels, with each one's image given as an index into `records`."""
    image_indices = {str(record.id): index for index, record in enumerate(records)}
    if len(image_indices) < len(records):
        raise UserError(f"The images of this split share ids, so {path} is ambiguous: score one split at a time.")
    # A JSON file that was converted from VOC has the id 4 for image 000004.
    unpadded = {image_id.lstrip("0") or "0": index for image_id, index in image_indices.items() if image_id.isdigit()}
    image_indices = unpadded | image_indices
    parts = []
    for file in detection_files(path):
        if file.suffix.lower() == ".json":
            image_ids, boxes, scores, labels = _read_coco_results(file, categories, records)
        else:
            image_ids, boxes, scores, labels = _read_devkit_file(file, categories)
        if unknown := sorted(set(image_ids) - set(image_indices)):
            raise UserError(f"{file} names images outside this split ({listing(unknown, 3)}): set split to theirs.")
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise UserError(f"{file} has a box or score that is not a number: correct it.")
        image = np.array([image_indices[image_id] for image_id in image_ids], dtype=np.int64)
        parts.append((boxes, scores, labels, image))
    detections = Detections(*(torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True)))
    return detections[detections.image.argsort(stable=True)]


def _read_coco_results(path: Path, categories: Mapping[str, int], records: Sequence[Record]) -> _FileDetections:
    entries = read_json(path)
    try:
        if entries and all("file_name" in entry and "category" in entry for entry in entries):
            entries = _with_dataset_ids(entries, categories, records)
        image_ids = [str(entry["image_id"]) for entry in entries]
        category_ids = [int(entry["category_id"]) for entry in entries]
        boxes = np.array([entry["bbox"] for entry in entries], dtype=float).reshape(len(entries), 4)
        scores = np.array([entry["score"] for entry in entries], dtype=float)
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} should be a list of image_id, category_id, bbox and score: correct it.") from None
    label_of = {category_id: label for label, category_id in enumerate(categories.values())}
    if unknown := sorted(set(category_ids) - set(label_of)):
        raise UserError(f"{path} has categories that data.root lacks ({listing(unknown)}): use the data set's ids.")
    labels = np.array([label_of[category_id] for category_id in category_ids], dtype=np.int64)
    return _FileDetections(image_ids, from_xywh(boxes), scores, labels)


def _with_dataset_ids(entries: list[Any], categories: Mapping[str, int], records: Sequence[Record]) -> list[Any]:
    """Returns the entries of `ssd predict` that belong to this split, with ids for their file and class names."""
    paths = [(record.id, record.image) for record in records if record.image]
    if not paths:
        return entries
    ids_by_name = defaultdict(list)  # an entry's `file_name` may be any tail of the image's path
    for image_id, path in paths:
        for start in range(len(path.parts)):
            ids_by_name["/".join(path.parts[start:])].append(image_id)
    entries = [entry for entry in entries if entry["file_name"] in ids_by_name and entry["category"] in categories]
    if not entries:
        raise UserError("No detection is of an image and a class of this split: check data.root and split.")

    folders = {part for _, path in paths for part in path.parts}
    for source in {entry.get("source", "") for entry in entries} - folders:
        if split_in_name(source) and any(split_in_name(folder, exactly=True) for folder in folders):
            raise UserError(
                f"These detections are of the folder {source}, and this split's images are not: check split."
            )
    for entry in entries:
        if len(ids_by_name[entry["file_name"]]) > 1:
            raise UserError(f"This split has several images named {entry['file_name']}: predict on the folder above.")
    return [
        entry | {"image_id": ids_by_name[entry["file_name"]][0], "category_id": categories[entry["category"]]}
        for entry in entries
    ]


def _read_devkit_file(path: Path, categories: Mapping[str, int]) -> _FileDetections:
    """Reads the detections of one class, whose name ends the file's name."""
    names = [name for name in categories if f"_{path.stem}".endswith(f"_{name}")]
    if not names:
        raise UserError(f"{path} does not end in a class of data.root: name it like det_test_CLASS.txt, or move it.")
    label = list(categories).index(max(names, key=len))
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    rows = [line.strip().rsplit(maxsplit=5) for line in lines if line.strip()]
    try:
        numbers = np.array([row[1:] for row in rows], dtype=float).reshape(len(rows), 5)
    except ValueError:
        raise UserError(f"{path} should have lines of 'id score xmin ymin xmax ymax': correct it.") from None
    image_ids = [row[0] for row in rows]
    return _FileDetections(image_ids, from_devkit(numbers[:, 1:]), numbers[:, 0], np.full(len(rows), label))
