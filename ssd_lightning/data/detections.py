"""Reading another detector's saved detections: a COCO results file, or the VOC devkit's text files."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ssd_lightning.boxes import iou
from ssd_lightning.data.catalog import Catalog
from ssd_lightning.data.checks import Problems
from ssd_lightning.data.formats.coco import from_xywh, id_text
from ssd_lightning.data.formats.fields import parse_class_name
from ssd_lightning.data.formats.label_files import read_lines
from ssd_lightning.data.formats.voc import from_devkit
from ssd_lightning.data.image_lookup import LEFT_OUT, ImageLookup
from ssd_lightning.data.layout import split_in_name, system_name, walk
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import read_json
from ssd_lightning.structures import Detections

_SAMPLED_DETECTIONS = 200
_MIN_OVERLAPS = 8  # fewer detections on objects say nothing about how classes are numbered


class _FileDetections(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    image: np.ndarray


def detection_files(path: Path) -> list[Path]:
    """Returns the text files below `path` if it is a folder, and otherwise `path` itself."""
    files = [file for file in map(Path, walk(path)) if file.suffix.lower() == ".txt"] if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise UserError(f"detections={path} has no detections: name a COCO results file, or a folder of devkit files.")
    return files


def read_detections(path: Path, catalog: Catalog, split: str) -> Detections:
    """Returns the detections in pixels, with each one's image given as an index into the split's records.

    What had to be reconciled or left out is added to the catalog's problems.
    """
    images = ImageLookup(catalog, split)
    parts = []
    for file in detection_files(path):
        if file.suffix.lower() == ".json":
            part = _read_coco_results(file, catalog, split, images)
        else:
            part = _read_devkit_file(file, catalog.categories, images)
        if not (np.isfinite(part.boxes).all() and np.isfinite(part.scores).all()):
            raise UserError(f"{file} has a box or score that is not a number: correct it.")
        parts.append(part)
    found = _FileDetections(*map(np.concatenate, zip(*parts, strict=True)))
    rows = np.flatnonzero((found.labels != LEFT_OUT) & (found.image != LEFT_OUT))
    if images.has_joined_entries:  # a detector that ran once for each entry of an image repeats itself
        rows = rows[np.sort(np.unique(np.column_stack(found)[rows], axis=0, return_index=True)[1])]
    detections = Detections(*(torch.from_numpy(column[rows]) for column in found))
    return detections[detections.image.argsort(stable=True)]


def _read_coco_results(path: Path, catalog: Catalog, split: str, images: ImageLookup) -> _FileDetections:
    """Reads a list of detections, or a COCO file that has them as its annotations. Names count before ids."""
    content = read_json(path)
    try:
        entries = _with_names(content) if isinstance(content, dict) else list(content)
        boxes = np.array([entry["bbox"] for entry in entries], dtype=float).reshape(len(entries), 4)
        scores = np.array([entry["score"] for entry in entries], dtype=float)
        image = _image_indices(entries, path, images, catalog.problems)
        name_key = next((key for key in ("category", "category_name") if _all_have(entries, key)), None)
        if name_key:
            labels = _labels_from_names([entry[name_key] for entry in entries], path, catalog, split)
        else:
            labels = _labels_from_ids([int(float(entry["category_id"])) for entry in entries], path, catalog, split)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UserError(f"{path} should be a list of image_id, category_id, bbox and score: correct it.") from None
    found = _FileDetections(from_xywh(boxes), scores, labels, image)
    if not name_key:
        _refuse_renumbered_classes(found, catalog.split(split), path)
    return found


def _with_names(content: dict[str, Any]) -> list[Any]:
    """Returns a COCO file's annotations, each with the names that the file gives to its image and its category."""
    entries = list(content["annotations"])
    for key, id_key, listed, name_key in (
        ("file_name", "image_id", "images", "file_name"),
        ("category", "category_id", "categories", "name"),
    ):
        names = {id_text(each["id"]): each[name_key] for each in content.get(listed) or [] if name_key in each}
        for entry in entries if names else ():
            entry[key] = names.get(id_text(entry[id_key]))
    return entries


def _all_have(entries: list[Any], key: str) -> bool:
    return bool(entries) and all(key in entry and entry[key] for entry in entries)


def _image_indices(entries: list[Any], path: Path, images: ImageLookup, problems: Problems) -> np.ndarray:
    if not _all_have(entries, "file_name"):
        return images.from_ids([id_text(entry["image_id"]) for entry in entries], path)
    for source in {entry.get("source", "") for entry in entries} - images.folders:
        if split_in_name(source) and any(split_in_name(folder, exactly=True) for folder in images.folders):
            raise UserError(
                f"These detections are of the folder {source}, and this split's images are not: check split."
            )
    indices = images.from_names([str(entry["file_name"]) for entry in entries], path)
    # `ssd predict`, which writes a source, knows nothing of the data set's ids.
    pairs = {
        (id_text(entry["image_id"]), index)
        for entry, index in zip(entries, indices.tolist(), strict=True)
        if "image_id" in entry and "source" not in entry
    }
    if any(index != LEFT_OUT and not images.has_id(index, image_id) for image_id, index in pairs):
        problems.add_names("Results matched by file name, since their image ids are not the split's", [str(path)])
    return indices


def _labels_from_names(stated_names: list[Any], path: Path, catalog: Catalog, split: str) -> np.ndarray:
    label_of = {name: label for label, name in enumerate(catalog.categories)}
    before_merging = {
        stated: label_of.get(name or "", LEFT_OUT) for stated, name in catalog.category_ids(split).values()
    }
    label_of = before_merging | label_of
    names = list(map(parse_class_name, stated_names))
    if label_of.keys().isdisjoint(names):
        raise UserError(f"{path} has no class of data.root, only {listing(sorted(set(names)))}: rename them.")
    unknown = sorted(set(names) - set(label_of))
    catalog.problems.add_names("Classes whose detections are not scored, because data.root lacks them", unknown)
    return np.array([label_of.get(name, LEFT_OUT) for name in names], dtype=np.int64)


def _labels_from_ids(ids: list[int], path: Path, catalog: Catalog, split: str) -> np.ndarray:
    label_of = {name: label for label, name in enumerate(catalog.categories)}
    categories = catalog.category_ids(split)
    if unknown_ids := sorted(set(ids) - set(categories)):
        known = listing((f"{id_} is {stated}" for id_, (stated, _) in sorted(categories.items())), 3)
        raise UserError(f"{path} has categories that data.root lacks ({listing(unknown_ids)}): use its ids ({known}).")
    if catalog.renumbers_classes(split):
        problem = f"Results read with the category ids of the {split} split's own file, which are not the other splits'"
        catalog.problems.add_names(problem, [str(path)])
    label_of_id = {id_: label_of.get(name or "", LEFT_OUT) for id_, (_, name) in categories.items()}
    return np.array([label_of_id[id_] for id_ in ids], dtype=np.int64)


def _read_devkit_file(path: Path, categories: Mapping[str, int], images: ImageLookup) -> _FileDetections:
    """Reads the detections of one class, whose name ends the file's name."""
    names = [name for name in categories if f"_{path.stem}".endswith(f"_{system_name(name)}")]
    if not names:
        raise UserError(f"{path} does not end in a class of data.root: name it like det_test_CLASS.txt, or move it.")
    label = list(categories).index(max(names, key=len))
    rows = [line.rsplit(maxsplit=5) for line in read_lines(str(path))]
    try:
        numbers = np.array([row[1:] for row in rows], dtype=float).reshape(len(rows), 5)
    except ValueError:
        raise UserError(f"{path} should have lines of 'id score xmin ymin xmax ymax': correct it.") from None
    image = images.from_ids([row[0] for row in rows], path)
    return _FileDetections(from_devkit(numbers[:, 1:]), numbers[:, 0], np.full(len(rows), label), image)


def _refuse_renumbered_classes(found: _FileDetections, records: Records, path: Path) -> None:
    """Raises a `UserError` if the best detections lie on objects, but each class's on those of one other class."""
    scored = np.flatnonzero((found.labels != LEFT_OUT) & (found.image != LEFT_OUT))
    pairs: Counter[tuple[int, int]] = Counter()
    for row in scored[np.argsort(-found.scores[scored], kind="stable")[:_SAMPLED_DETECTIONS]]:
        label, objects = int(found.labels[row]), records.object_rows(found.image[row])
        overlaps = iou(torch.from_numpy(found.boxes[row]), torch.from_numpy(records.boxes[objects])).numpy()
        if overlapped := records.labels[objects][overlaps > 0.5].tolist():
            pairs[label, label if label in overlapped else overlapped[0]] += 1
    usual = {label: other for (label, other), _ in reversed(pairs.most_common())}
    wrong = {label: other for label, other in usual.items() if label != other}
    explained = sum(pairs[pair] for pair in wrong.items())
    if len(set(wrong.values())) > 1 and explained >= max(_MIN_OVERLAPS, 0.9 * pairs.total()):
        cases = listing((f"{records.classes[label]} on {records.classes[other]}" for label, other in wrong.items()), 3)
        raise UserError(
            f"The detections in {path} lie on objects of other classes ({cases}), so they are numbered differently: "
            "use the ids of the split's own labels, or give each detection its class's name as category."
        )
