"""The reader protocol, and the arguments that the DataModule hands to its Catalog."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ssd_lightning.data import Catalog, DetectionDataModule, datamodule, formats
from ssd_lightning.data.layout import WHOLE_SET
from ssd_lightning.data.records import Records, text_column
from ssd_lightning.errors import UserError


class OneBoxReader(formats.LabelReader):
    """A made-up format: each image has a NAME.box file with `x1 y1 x2 y2`."""

    format_name = "one-box text"
    one_file_per_image = True

    def __init__(self, paths):
        self.paths = self.label_files = paths
        self.splits, self.categories, self.scoring = [WHOLE_SET], {WHOLE_SET: {"dog": None}}, "coco"

    @classmethod
    def detect(cls, candidates, problems):
        return cls(candidates.files[".box"]) if candidates.files[".box"] else None

    def read(self, split):
        count = len(self.paths)
        columns = {
            "ids": text_column([Path(path).stem for path in self.paths]),
            "label_files": text_column(self.paths),
            "image_files": text_column([""] * count),
            "sizes": np.zeros((count, 2), int),
            "image": np.arange(count),
            "boxes": np.array([np.loadtxt(path) for path in self.paths]),
            "labels": np.zeros(count, int),
            "classes": np.array(["dog"]),
        }
        return Records.from_columns(columns)


def test_a_new_format_needs_only_a_reader_and_gets_the_same_checks(tmp_path, monkeypatch):
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    (tmp_path / "a.box").write_text("5 5 50 20")
    with pytest.raises(UserError, match="no labels in a known format"):
        Catalog(tmp_path)
    monkeypatch.setattr(formats, "READERS", [*formats.READERS, OneBoxReader])
    catalog = Catalog(tmp_path)
    [record] = catalog.split("all")
    assert (record.image.name, record.size, record.names) == ("a.png", (40, 30), ["dog"])
    assert (record.boxes.tolist(), record.area.tolist()) == ([[5, 5, 40, 20]], [35 * 15])
    assert "Boxes clipped to their image: 1 (a.box)." in catalog.notes()


def test_the_datamodule_hands_on_every_argument_of_the_catalog_with_the_same_default(monkeypatch):
    defaults = {name: parameter.default for name, parameter in inspect.signature(Catalog).parameters.items()}
    monkeypatch.setattr(datamodule, "Catalog", dict)
    assert DetectionDataModule().catalog == defaults
