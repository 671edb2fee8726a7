"""The labelme format: a JSON file for each image, with a list of shapes."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, ClassVar, Self

from ssd_lightning.data.checks import Problems
from ssd_lightning.data.formats.columns import LabelledImage, LabelledObject, to_columns
from ssd_lightning.data.formats.fields import parse_flag, require_class_name
from ssd_lightning.data.formats.label_files import as_text, files_of_format, parse_each, read_bytes, splits_by_folder
from ssd_lightning.data.formats.reader import LabelCandidates, LabelReader
from ssd_lightning.data.formats.shapes import NO_BOX, box_around_points
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError

_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class LabelmeReader(LabelReader):
    """The `LabelReader` for labelme. A split is named by a folder."""

    format_name: ClassVar[str] = "labelme JSON"
    one_file_per_image: ClassVar[bool] = True

    def __init__(self, root: Path, json_files: list[str]) -> None:
        self._files = splits_by_folder(root, json_files)
        self.splits = sorted(self._files)
        self.categories = {}
        self.scoring = "coco"
        self.label_files = json_files

    @classmethod
    def detect(cls, candidates: LabelCandidates, problems: Problems) -> Self | None:
        json_files = files_of_format(candidates.files[".json"], _has_shapes)
        return cls(candidates.root, json_files) if json_files else None

    def read(self, split: str) -> Records:
        paths = self._files[split]
        records = Records.from_columns(to_columns(parse_each(paths, map(read_bytes, paths), _parse_json)))
        self.categories[split] = dict.fromkeys(records.classes)
        return records


def _has_shapes(path: str) -> bool:
    """Looks at the file's start and, since the image may be embedded there, only then at all of it."""
    start = as_text(read_bytes(path, 4096))
    return '"shapes"' in start or ('"imageData"' in start and '"shapes"' in as_text(read_bytes(path)))


def _parse_json(path: str, content: bytes) -> LabelledImage:
    try:
        file = json.loads(content)
        parts = defaultdict(list)  # shapes with the same label and group are the parts of one object
        for number, shape in enumerate(file["shapes"]):
            group = ("shape", number) if shape.get("group_id") is None else ("group", shape["group_id"])
            if shape.get("shape_type") in (*_SHAPES_WITHOUT_AREA, "rectangle"):
                group = ("shape", number)
            parts[require_class_name(shape["label"], path), group].append(shape)
        objects = [_to_object(name, shapes) for (name, _), shapes in parts.items()]
        size = file.get("imageWidth"), file.get("imageHeight")
        return LabelledImage(Path(path).stem, path, str(file.get("imagePath") or ""), size, objects)
    except KeyError as error:
        raise UserError(f"{path} has an entry with no {error}: correct it, or save it again in labelme.") from None
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as labelme's JSON ({error}): repair it or remove it.") from None


def _to_object(name: str, shapes: list[dict[str, Any]]) -> LabelledObject:
    if shapes[0].get("shape_type") in _SHAPES_WITHOUT_AREA:
        return LabelledObject(name, NO_BOX)
    points = []
    for shape in shapes:
        corners = [(float(x), float(y)) for x, y in shape["points"]]
        if shape.get("shape_type") == "circle":
            (x, y), radius = corners[0], math.dist(*corners)
            corners = [(x - radius, y - radius), (x + radius, y + radius)]
        points += corners
    box = box_around_points([x for x, _ in points], [y for _, y in points])
    return LabelledObject(name, box, parse_flag(shapes[0].get("difficult")))
