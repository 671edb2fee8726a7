"""The label formats, with one module for each.

To add a format, write a subclass of `reader.LabelReader` and list it in `READERS`.
"""

from pathlib import Path

from ssd_lightning.data.checks import Problems
from ssd_lightning.data.formats.coco import COCOReader
from ssd_lightning.data.formats.cvat import CVATReader
from ssd_lightning.data.formats.labelme import LabelmeReader
from ssd_lightning.data.formats.reader import LabelCandidates, LabelReader
from ssd_lightning.data.formats.voc import VOCReader
from ssd_lightning.data.formats.yolo import YOLOReader, are_strays
from ssd_lightning.errors import UserError, listing

# If a folder holds labels in several formats, the first of these is read.
READERS: list[type[LabelReader]] = [VOCReader, COCOReader, CVATReader, LabelmeReader, YOLOReader]


def open_reader(candidates: LabelCandidates, problems: Problems) -> LabelReader:
    """Returns a reader for the first format that recognises its files among the candidates."""
    for reader_class in READERS:
        if reader := reader_class.detect(candidates, problems):
            # LabelImg starts in VOC mode, so a set that was labelled in YOLO's format often has a few XML files too.
            if isinstance(reader, VOCReader) and are_strays(reader.label_files, candidates):
                return YOLOReader(candidates, problems)
            return reader
    formats = ", ".join(reader_class.format_name for reader_class in READERS)
    others = [Path(path).name for suffix in (".xml", ".json", ".txt", ".csv") for path in candidates.files[suffix]]
    only = f", only {listing(others)}" if others else ""
    raise UserError(f"{candidates.path} has no labels in a known format{only}: export them as one of {formats}.")
