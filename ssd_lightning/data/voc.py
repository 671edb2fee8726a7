"""PASCAL VOC: an XML file for each image, and a list for each split."""

from functools import cached_property
from pathlib import Path

import numpy as np
from lxml import etree

from ssd_lightning.data.images import IMAGE_SUFFIXES
from ssd_lightning.data.records import WHOLE_SET, Record, Scoring, is_set, visible
from ssd_lightning.errors import UserError

_PARSER = etree.XMLParser(resolve_entities=False)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def from_devkit(boxes: np.ndarray) -> np.ndarray:
    """Continuous coordinates from the devkit's, which count pixels from 1 with both ends included."""
    return boxes - (1, 1, 0, 0)


class VOCReader:
    """One year's folder, or several side by side, whose splits are then named like `VOC2007/trainval`."""

    scoring: Scoring = "voc"

    def __init__(self, years: list["_Year"]) -> None:
        self._splits = {
            f"{year.folder.name}/{split}" if len(years) > 1 else split: (year, split)
            for year in years
            for split in year.lists or [WHOLE_SET]
        }
        self.splits = list(self._splits)
        self._names: set[str] = set()

    @classmethod
    def find(cls, root: Path, images: Path | None) -> "VOCReader | None":
        for pattern in ("", "*", "*/VOC*"):
            folders = sorted(root.glob(f"{pattern}/")) if pattern else [root]
            years = [_Year(folder, images) for folder in folders if not folder.name.startswith((".", "__MACOSX"))]
            if years := [year for year in years if year.annotations]:
                return cls(years)
        return None

    @property
    def categories(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(sorted(self._names), start=1)}

    def read(self, split: str) -> list[Record]:
        year, name = self._splits[split]
        records = year.read(name)
        self._names.update(name for record in records for name in record.names)
        return records


class _Year:
    def __init__(self, folder: Path, images: Path | None) -> None:
        self.folder = folder
        inside = {path.name.lower(): path for path in visible(folder)}
        self._image_folder = images or inside.get("jpegimages") or inside.get("images") or folder
        xml_folder = inside.get("annotations", folder)
        self.annotations = _by_stem(xml_folder, {".xml"})
        self.lists = _by_stem(folder / "ImageSets" / "Main", {".txt"})
        # The devkit also has a list for each class and split, such as cat_train.txt.
        self.lists = {name: path for name, path in self.lists.items() if name.partition("_")[2] not in self.lists}

    @cached_property
    def _images(self) -> dict[str, Path]:
        return _by_stem(self._image_folder, IMAGE_SUFFIXES)

    def read(self, split: str) -> list[Record]:
        if not self.lists:
            return [self._record(path) for path in self.annotations.values()]
        lines = self.lists[split].read_text(encoding="utf-8-sig", errors="replace").splitlines()
        stems = dict.fromkeys(line.strip() for line in lines if line.strip())
        if missing := [stem for stem in stems if stem not in self.annotations]:
            if split == "test" and len(missing) == len(stems):
                return []  # its labels are kept secret, as VOC2012's are
            raise UserError(
                f"{self.lists[split]} lists {missing[0]!r}, which has no XML file: add it or drop the line."
            )
        return [self._record(self.annotations[stem]) for stem in stems]

    def _record(self, path: Path) -> Record:
        try:
            root = etree.fromstring(path.read_bytes(), _PARSER)
        except (etree.XMLSyntaxError, OSError) as error:
            raise UserError(f"{path} cannot be read as XML ({error.args[-1]}): repair it or remove it.") from None
        if root.tag != "annotation":
            raise UserError(f"{path} holds <{root.tag}> and not VOC's <annotation>: export it as PASCAL VOC.")
        objects = root.findall("object")
        names = [(element.findtext("name") or "").strip() for element in objects]
        if not all(names):
            raise UserError(f"{path} has an object with no <name>: give it its class.")
        try:
            corners = [[float(element.find("bndbox").findtext(side)) for side in _CORNERS] for element in objects]
        except (AttributeError, TypeError, ValueError):
            raise UserError(f"{path} has a <bndbox> without numbers for {', '.join(_CORNERS)}: correct it.") from None
        points = np.sort(np.array(corners).reshape(-1, 2, 2), axis=1)
        boxes = points.reshape(-1, 4)
        stray_click = (points[:, 0] == points[:, 1]).any(axis=1, keepdims=True)  # stays empty, and so is dropped
        stated = Path((root.findtext("filename") or "").strip().replace("\\", "/")).stem
        return Record(
            id=path.stem,
            source=path,
            image=self._images.get(path.stem) or self._images.get(stated),
            size=_size(root),
            boxes=np.where(stray_click, boxes, from_devkit(boxes)),
            names=names,
            difficult=np.array([is_set(element.findtext("difficult")) for element in objects], dtype=bool),
            crowd=np.zeros(len(objects), dtype=bool),
            area=np.full(len(objects), np.nan),
        )


def _size(root: etree._Element) -> tuple[int, int] | None:
    try:
        width, height = (int(float(root.findtext(f"size/{side}"))) for side in ("width", "height"))
    except (TypeError, ValueError, OverflowError):
        return None
    return (width, height) if min(width, height) > 0 else None


def _by_stem(folder: Path, suffixes: set[str]) -> dict[str, Path]:
    return {path.stem: path for path in visible(folder) if path.suffix.lower() in suffixes} if folder.is_dir() else {}
