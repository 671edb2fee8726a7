"""The protocol that the reader of each label format follows."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, Self

from ssd_lightning.data.checks import Problems
from ssd_lightning.data.records import Records, Scoring


@dataclass(frozen=True)
class LabelCandidates:
    """The files among which a reader looks for labels of its format.

    Attributes:
        root: The data set's top folder. The names of the folders below it may name splits.
        path: The folder or the single file that should hold the labels: `data.annotations`, or else `data.root`.
        files: The files below `path`, or `path` itself, by lower-case extension. An extension that is not there gives
            an empty list.
        root_files: The same for `root`, where lists of splits or classes may lie outside `path`.
        image_root: The folder that should hold the images: `data.images`, or else `root`.
        images: The image files below it.
    """

    root: Path
    path: Path
    files: Mapping[str, list[str]]
    root_files: Mapping[str, list[str]]
    image_root: Path
    images: list[str]


class LabelReader(Protocol):
    """Reads one label format. Finding the images, checking the boxes and splitting are the same for all formats.

    Attributes:
        format_name: What messages call the format, such as "VOC XML".
        one_file_per_image: Whether each image has a label file of its own, named like the image.
        finds_images: Whether `read` gives the images' own paths, and not names that are still to be looked for.
        boxes_are_fractions: Whether `read` gives boxes in fractions of the upright image's size, and not in pixels.
        splits: The names of the data set's splits, or `[layout.WHOLE_SET]` if it has none.
        categories: For each split read so far, its classes, with the id that its files give each, if any.
        scoring: The benchmark whose rules score the data set.
        label_files: All the label files, whichever split they belong to.
    """

    format_name: ClassVar[str]
    one_file_per_image: ClassVar[bool] = False
    finds_images: ClassVar[bool] = False
    boxes_are_fractions: ClassVar[bool] = False
    splits: list[str]
    categories: dict[str, dict[str, int | None]]
    scoring: Scoring
    label_files: list[str]

    @classmethod
    def detect(cls, candidates: LabelCandidates, problems: Problems) -> Self | None:
        """Returns a reader for the candidates that are in this format, or None if there are none."""

    def read(self, split: str) -> Records:
        """Returns one of `splits` as the files state it, with boxes as (x1, y1, x2, y2)."""
