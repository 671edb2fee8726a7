"""CVAT's own format, "CVAT for images 1.1": one XML file with the shapes of many images."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from lxml import etree

from ssd_lightning.data.checks import Problems
from ssd_lightning.data.formats.columns import LabelledImage, LabelledObject, to_columns
from ssd_lightning.data.formats.fields import parse_flag, require_class_name
from ssd_lightning.data.formats.label_files import OTHER_SPLIT, as_text, files_of_format, read_bytes
from ssd_lightning.data.formats.reader import LabelCandidates, LabelReader
from ssd_lightning.data.formats.shapes import NO_BOX, box_around_points, box_around_rotated
from ssd_lightning.data.layout import WHOLE_SET, split_in_name, split_in_path
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError


class CVATReader(LabelReader):
    """The `LabelReader` for CVAT. A split is named by an image's subset, or else by the file or a folder above it."""

    format_name: ClassVar[str] = "CVAT XML"

    def __init__(self, root: Path, xml_files: list[str]) -> None:
        images: dict[str | None, list[LabelledImage]] = defaultdict(list)
        for path in xml_files:
            file_split = split_in_name(Path(path).stem) or split_in_path(path, root)
            for subset, image in _parse_file(path):
                images[split_in_name(subset) or file_split].append(image)
        default_split = OTHER_SPLIT if any(images) else WHOLE_SET
        self._images = {split or default_split: listed for split, listed in images.items()}
        self.splits = sorted(self._images)
        self.categories = {}
        self.scoring = "coco"
        self.label_files = xml_files

    @classmethod
    def detect(cls, candidates: LabelCandidates, problems: Problems) -> Self | None:
        xml_files = files_of_format(candidates.files[".xml"], _is_cvat_xml)
        return cls(candidates.root, xml_files) if xml_files else None

    def read(self, split: str) -> Records:
        records = Records.from_columns(to_columns(self._images[split]))
        self.categories[split] = dict.fromkeys(records.classes)
        return records


def _is_cvat_xml(path: str) -> bool:
    return bool(re.search(r"<annotations[\s>].*<(version|meta|image)[\s>]", as_text(read_bytes(path, 4096)), re.DOTALL))


def _parse_file(path: str) -> Iterator[tuple[str, LabelledImage]]:
    """Yields each image with the name of its subset."""
    try:
        with Path(path).open("rb") as file:
            for _, element in etree.iterparse(file, tag=("image", "track"), resolve_entities=False):
                if element.tag == "track":
                    raise UserError(f"{path} holds the tracks of a video: export it as 'CVAT for images 1.1'.")
                # A <tag> describes the whole image.
                shapes = [shape for shape in element.iterfind("*") if shape.tag != "tag"]
                objects = [_to_object(shape, path) for shape in shapes if not parse_flag(shape.get("outside"))]
                subset, name = element.get("subset", ""), element.get("name", "")
                file_name = f"{subset}/{name}" if subset else name  # a project's export has a folder for each subset
                size = element.get("width"), element.get("height")
                yield subset, LabelledImage(element.get("id", name), path, file_name, size, objects)
                element.clear()
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path} cannot be read as XML ({error.msg}): repair it or export it again.") from None


def _to_object(shape: Any, path: str) -> LabelledObject:
    name = require_class_name(shape.get("label"), path)
    try:
        box = _box(shape)
    except (KeyError, ValueError):
        raise UserError(
            f"{path} has a <{shape.tag}> without its numbers on line {shape.sourceline}: correct it."
        ) from None
    return LabelledObject(name, box, parse_flag(shape.findtext("attribute[@name='difficult']")))


def _box(shape: Any) -> Sequence[float]:
    def numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    rotation = float(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            return box_around_rotated(numbers("xtl", "ytl", "xbr", "ybr"), rotation)
        case "ellipse":
            x, y, x_radius, y_radius = numbers("cx", "cy", "rx", "ry")
            return box_around_rotated((x - x_radius, y - y_radius, x + x_radius, y + y_radius), rotation, True)
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return left, top, left + width, top + height
        case "polygon":
            coordinates = [float(number) for number in re.split("[,;]", shape.attrib["points"])]
            return box_around_points(coordinates[::2], coordinates[1::2])
    return NO_BOX
