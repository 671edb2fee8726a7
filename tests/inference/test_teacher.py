import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ssd_lightning import Detector, Teacher, UserError
from ssd_lightning.data import Catalog
from ssd_lightning.inference.checkpoint import Checkpoint
from tests.helpers import TINY, metrics, table, voc_object, write_voc
from tests.runs.scenes import write_scenes


@pytest.fixture
def images():
    """The folder of all the generated images: those that train, validate and test."""
    return Catalog().root


def taught(teacher, folder, **options):
    """Returns the catalog of a tenth of the generated training images, and the images that the teacher adds."""
    catalog = Catalog(fraction=0.1, teacher=Teacher(teacher, folder), **options)
    return catalog, catalog.split("train")[len(Catalog(fraction=0.1).split("train")) :]


def test_the_teachers_detections_become_the_labels(trained, images):
    catalog, added = taught(trained, images)
    detector = Detector(trained)
    assert len(added) > 20
    for record in list(added)[::10]:
        found = detector(record.image)
        assert list(record.names) == found.names
        torch.testing.assert_close(torch.from_numpy(record.boxes).float(), found.boxes)
    assert set(added.content_hashes.tolist()) <= set(catalog.trained_on())


def test_no_scored_image_is_labelled_nor_a_resized_copy_nor_one_that_has_labels(trained, images, tmp_path):
    folder = shutil.copytree(images, tmp_path / "unlabelled")
    plain = Catalog(fraction=0.1)
    for number, record in enumerate(list(plain.split("val"))[:10]):
        with Image.open(record.image) as image:
            image.resize((image.width * 2, image.height * 2)).save(folder / f"copy-{number}.png")
    catalog, added = taught(trained, folder)
    used = {hashed for records in plain.used().values() for hashed in records.content_hashes.tolist()}
    assert not used & set(added.content_hashes.tolist())
    assert not [record for record in added if record.id.startswith("copy")]
    assert catalog.fingerprint("val") == plain.fingerprint("val")


def test_an_image_is_labelled_once_wherever_it_lies(trained, images, tmp_path, monkeypatch):
    _, before = taught(trained, images)
    monkeypatch.setattr(Detector, "stream", None)
    _, after = taught(trained, shutil.copytree(images, tmp_path / "moved"))
    assert after.boxes.tolist() == before.boxes.tolist()


def test_the_teachers_classes_are_merged_and_dropped_as_the_labels_are(trained, images):
    _, plain = taught(trained, images)
    dropped, *merged = plain.classes
    _, added = taught(trained, images, merge={"other": merged}, drop=[dropped])
    assert added.classes == ["other"]
    assert len(added.labels) == (plain.labels > 0).sum()


def test_a_teacher_that_lacks_a_class_is_refused(trained, images, tmp_path):
    catalog = Catalog(write_scenes(tmp_path, range(10)), teacher=Teacher(trained, images))
    with pytest.raises(UserError, match="does not know cat"):
        catalog.split("train")


def test_a_fixed_cameras_images_are_not_taken_for_copies_of_the_scored_ones(tmp_path):
    class FixedTeacher:
        folder, classes, trained_on = tmp_path / "unlabelled", ("cat",), ()

        def label(self, images):
            rows = np.arange(len(images))
            boxes = np.tile([70.0, 50, 90, 70], (len(rows), 1))
            flags = dict.fromkeys(("difficult", "crowd"), rows < 0)
            return replace(images, image=rows, boxes=boxes, labels=0 * rows, area=rows, classes=["cat"], **flags)

    labels = {str(n): voc_object((1 + 12 * n, 1, 10 + 12 * n, 10)) for n in range(4)}
    root = write_voc(tmp_path / "set", labels, train="012", val="3")
    FixedTeacher.folder.mkdir()
    background = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 10, 3), dtype=np.uint8))
    paths = [*(root / "JPEGImages").iterdir(), FixedTeacher.folder / "a.jpg", FixedTeacher.folder / "b.jpg"]
    for number, path in enumerate(paths):
        background.resize((100, 80)).save(path, quality=90 + number)
    assert [record.id for record in Catalog(root, teacher=FixedTeacher()).split("train")] == list("012ab")


@pytest.mark.slow
def test_a_sweep_trains_with_and_without_a_teacher(ssd, trained, images):
    options = *TINY, "data.fraction=0.1", f"unlabelled={images}"
    said = ssd("train", "-m", *options, f"teacher=null,{trained}", "out=o")
    assert "The teacher labelled" in said.out + said.err
    runs = [Path("o", row["run"]) for row in table("o/results.csv")]
    alone, with_teacher = (Checkpoint.load(run / "best.ckpt") for run in runs)
    assert set(alone.trained_on) < set(with_teacher.trained_on)
    assert len(table("o/variants.csv")) == 2
    ssd("eval", f"checkpoint={runs[1]}", "trainer.limit_val_batches=2", "out=again")
    assert metrics("again")["val/map"] == pytest.approx(metrics(runs[1])["val/map"])
    assert "The teacher labelled" in "".join(vars(ssd("promote", "o", "top=2", *TINY[6:], "out=promoted")).values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["unlabelled=."], "add teacher=RUN"),
        (["teacher=voc"], "add unlabelled=DIR"),
        (["teacher=nowhere", "unlabelled=."], "There is no checkpoint"),
        (["teacher={trained}", "unlabelled=nowhere"], "is not a folder with images"),
    ],
)
def test_mistakes_are_named(ssd, trained, options, message):
    assert message in ssd("train", *TINY, *(each.format(trained=trained) for each in options), status=2).err
