"""COCO: an instances JSON file for each split. VOC converted to this form marks difficult objects with `ignore`."""

import os
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ssd_lightning.data.records import WHOLE_SET, Record, Scoring, is_set, visible
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import read_json

_SPLIT = re.compile(r"(?<![a-z])(trainval|train|validation|valid|val|test)(\d{4})?(?![a-z])")
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")


def from_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


class COCOReader:
    def __init__(self, files: dict[str, Path], search: list[Path]) -> None:
        """`search` are the folders below which to look for the images, in turn."""
        self.splits = list(files)
        self.scoring: Scoring = "coco"
        self._files, self._search = files, search
        self._categories: dict[str, int] = {}

    @classmethod
    def find(cls, root: Path, images: Path | None) -> "COCOReader | None":
        if root.is_file():
            # In COCO's own layout the images lie beside the folder of annotations.
            near = [root.parent, root.parent.parent] if root.parent.name.lower() == "annotations" else [root.parent]
            return cls({WHOLE_SET: root}, [images] if images else near)
        folders = [root, *filter(Path.is_dir, visible(root))]
        paths = [path for folder in folders for path in visible(folder) if path.suffix.lower() == ".json"]
        paths = [path for path in paths if not path.name.startswith(_OTHER_TASKS)]
        found = defaultdict(list)
        for path in paths:
            if split := _SPLIT.search(path.stem.lower()) or (path.parent != root and _SPLIT.search(path.parent.name)):
                found[split[0]].append(path)
        files = {}
        for name, candidates in (found or {WHOLE_SET: paths}).items():
            if len(candidates) > 1:
                candidates = [path for path in candidates if _is_instances(read_json(path))]
            if len(candidates) > 1:
                raise UserError(f"{root} has rival annotation files ({listing(candidates)}): set data.root to one.")
            if candidates:
                files[name] = candidates[0]
        return cls(files, [images or root]) if files else None

    @property
    def categories(self) -> dict[str, int]:
        return dict(sorted(self._categories.items(), key=lambda item: item[1]))

    def read(self, split: str) -> list[Record]:
        path = self._files[split]
        content = read_json(path)
        if not _is_instances(content):
            raise UserError(f"{path} lacks the lists images and categories: use a COCO instances file.")
        try:
            return self._records(path, split, content)
        except KeyError as error:
            raise UserError(f"{path} has an entry without {error}: add it, or export the file again.") from None
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise UserError(f"{path} has an entry of the wrong form ({error}): correct it.") from None

    def _records(self, path: Path, split: str, content: dict[str, Any]) -> list[Record]:
        annotations = content.get("annotations") or []
        names = self._class_names(path, content["categories"], {int(entry["category_id"]) for entry in annotations})
        objects: dict[str, list[dict[str, Any]]] = {str(image["id"]): [] for image in content["images"]}
        if len(objects) < len(content["images"]):
            raise UserError(f"{path} gives two images the same id: give each its own.")
        for entry in annotations:
            if (image_id := str(entry["image_id"])) not in objects:
                raise UserError(f"{path} labels image {image_id}, which it does not list: add it to images.")
            if len(entry["bbox"]) != 4:
                raise UserError(f"{path} has a bbox in image {image_id} that is not four numbers: correct it.")
            objects[image_id].append(entry)
        files = [PurePosixPath(image.get("file_name", "").replace("\\", "/")) for image in content["images"]]
        records = []
        for image, file in zip(content["images"], self._locate(path, split, files), strict=True):
            entries = objects[str(image["id"])]
            size = int(image.get("width") or 0), int(image.get("height") or 0)
            record = Record(
                id=image["id"],
                source=path,
                image=file,
                size=size if min(size) > 0 else None,
                boxes=from_xywh(np.array([entry["bbox"] for entry in entries], dtype=float).reshape(-1, 4)),
                names=[names[int(entry["category_id"])] for entry in entries],
                difficult=np.array([is_set(entry.get("ignore")) for entry in entries], dtype=bool),
                crowd=np.array([is_set(entry.get("iscrowd")) for entry in entries], dtype=bool),
                area=np.array([entry.get("area") or np.nan for entry in entries], dtype=float),
            )
            if (record.difficult & ~record.crowd).any():
                self.scoring = "voc"
            records.append(record)
        # COCO breaks ties between scores by image id.
        return sorted(records, key=lambda record: (isinstance(record.id, str), record.id))

    def _class_names(self, path: Path, categories: list[dict[str, Any]], used: set[int]) -> dict[int, str]:
        names = {int(category["id"]): str(category["name"]).strip() for category in categories}
        if unknown := used - set(names):
            raise UserError(f"{path} uses category {min(unknown)}, which it does not list: add it to categories.")
        numbers = {name: number for number, name in sorted(names.items(), key=lambda item: item[0] in used)}
        if shared := [names[number] for number in used if numbers[names[number]] != number]:
            raise UserError(f"{path} uses two categories named {shared[0]!r}: rename one, or merge them.")
        self._categories |= numbers
        return names

    def _locate(self, path: Path, split: str, files: list[PurePosixPath]) -> list[Path | None]:
        """Where each image is. The file says their names but not their folder, which is found by a sample."""
        sample = files[:: max(1, len(files) // 16)]
        for top in self._search:
            folders = _folders(top, depth=3)
            for tail in (str, lambda file: file.name):
                hits = {folder: sum((folder / tail(file)).is_file() for file in sample) for folder in folders}
                if not (most := max(hits.values())):
                    continue
                best = [folder for folder in folders if hits[folder] == most]
                if len(best) > 1 and not (sample[0].is_absolute() and tail is str):
                    best = [f for f in best if f == path.parent or f.name in (split, *path.stem.split("_"))] or best
                    if len(best) > 1:
                        raise UserError(f"The images of {path} could be in {listing(best)}: choose with data.images.")
                return [image if (image := best[0] / tail(file)).is_file() else None for file in files]
        return [None] * len(files)


def _is_instances(content: Any) -> bool:
    return isinstance(content, dict) and all(isinstance(content.get(key), list) for key in ("images", "categories"))


def _folders(top: Path, depth: int) -> list[Path]:
    """`top` and the folders that can be opened below it, shallowest first."""
    levels = [[top]]
    for _ in range(depth):
        entries = (entry for folder in levels[-1] if os.access(folder, os.R_OK) for entry in os.scandir(folder))
        levels.append(sorted(Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith(".")))
    return [folder for level in levels for folder in level if os.access(folder, os.X_OK)]
