"""Another detector's saved detections: COCO results JSON, or the devkit's text files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssd_lightning.data.formats.coco import from_xywh
from ssd_lightning.data.formats.voc import from_devkit
from ssd_lightning.data.layout import split_named, walk
from ssd_lightning.data.records import Record
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import read_json
from ssd_lightning.structures import Detections

_Columns = tuple[list[str], np.ndarray, np.ndarray, np.ndarray]  # image ids, boxes, scores, labels


def detection_files(path: Path) -> list[Path]:
    """`path` itself, or the text files of that folder."""
    files = [file for file in map(Path, walk(path)) if file.suffix.lower() == ".txt"] if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise UserError(f"detections={path} has no detections: name a COCO results file, or a folder of devkit files.")
    return files


def read_detections(path: Path, records: Sequence[Record], categories: Mapping[str, int]) -> Detections:
    """In pixels, with each one's image given by its place in `records`."""
    places = {str(record.id): place for place, record in enumerate(records)}
    if len(places) < len(records):
        raise UserError(f"The images of this split share ids, so {path} is ambiguous: score one split at a time.")
    # JSON made from VOC has 4 for image 000004.
    places = {name.lstrip("0") or "0": place for name, place in places.items() if name.isdigit()} | places
    parts = []
    for file in detection_files(path):
        is_json = file.suffix.lower() == ".json"
        ids, boxes, scores, labels = _json(file, categories, records) if is_json else _text(file, categories)
        if unknown := sorted(set(ids) - set(places)):
            raise UserError(f"{file} names images outside this split ({listing(unknown, 3)}): set split to theirs.")
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise UserError(f"{file} has a box or score that is not a number: correct it.")
        parts.append((boxes, scores, labels, np.array([places[name] for name in ids], dtype=np.int64)))
    detections = Detections(*(torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True)))
    return detections[detections.image.argsort(stable=True)]


def _json(path: Path, categories: Mapping[str, int], records: Sequence[Record]) -> _Columns:
    entries = read_json(path)
    labels = {number: label for label, number in enumerate(categories.values())}
    try:
        if entries and all("file_name" in entry and "category" in entry for entry in entries):
            entries = _by_names(entries, categories, records)
        ids, numbers = [str(entry["image_id"]) for entry in entries], [int(entry["category_id"]) for entry in entries]
        boxes = np.array([entry["bbox"] for entry in entries], dtype=float).reshape(len(entries), 4)
        scores = np.array([entry["score"] for entry in entries], dtype=float)
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} should be a list of image_id, category_id, bbox and score: correct it.") from None
    if unknown := sorted(set(numbers) - set(labels)):
        raise UserError(f"{path} has categories that data.root lacks ({listing(unknown)}): use the data set's ids.")
    return ids, from_xywh(boxes), scores, np.array([labels[number] for number in numbers], dtype=np.int64)


def _by_names(entries: list[Any], categories: Mapping[str, int], records: Sequence[Record]) -> list[Any]:
    """`ssd predict` knows files and class names, but not a data set's ids. It may have seen other splits too."""
    if not any(record.image for record in records):
        return entries
    ids = defaultdict(list)
    for record, parts in ((record, record.image.parts) for record in records if record.image):
        for start in range(len(parts)):
            ids["/".join(parts[start:])].append(record.id)
    ours = [entry for entry in entries if entry["file_name"] in ids and entry["category"] in categories]
    folders = {part for record in records if record.image for part in record.image.parts}
    for source in {entry.get("source", "") for entry in ours} - folders:
        if split_named(source) and any(split_named(folder, exactly=True) for folder in folders):
            raise UserError(
                f"These detections are of the folder {source}, and this split's images are not: check split."
            )
    for entry in ours:
        if len(ids[entry["file_name"]]) > 1:
            raise UserError(f"This split has several images named {entry['file_name']}: predict on the folder above.")
    if not ours:
        raise UserError("No detection is of an image and a class of this split: check data.root and split.")
    return [e | {"image_id": ids[e["file_name"]][0], "category_id": categories[e["category"]]} for e in ours]


def _text(path: Path, categories: Mapping[str, int]) -> _Columns:
    names = [name for name in categories if f"_{path.stem}".endswith(f"_{name}")]
    if not names:
        raise UserError(f"{path} does not end in a class of data.root: name it like det_test_CLASS.txt, or move it.")
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    rows = [line.strip().rsplit(maxsplit=5) for line in lines if line.strip()]
    try:
        numbers = np.array([row[1:] for row in rows], dtype=float).reshape(len(rows), 5)
    except ValueError:
        raise UserError(f"{path} should have lines of 'id score xmin ymin xmax ymax': correct it.") from None
    label = list(categories).index(max(names, key=len))
    return [row[0] for row in rows], from_devkit(numbers[:, 1:]), numbers[:, 0], np.full(len(rows), label)
