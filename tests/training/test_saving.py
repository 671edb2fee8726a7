"""A module that was trained in the user's own Trainer becomes a checkpoint like any run's."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from ssd_lightning import Detector, UserError
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.model import Anchors, FusedHead, TimmBackbone
from ssd_lightning.training import AdamW, Recipe, SSDMatcher, SSDModule
from tests.helpers import assert_same, metrics, quiet_trainer, table
from tests.runs.scenes import write_scenes

RECIPE = Recipe(Anchors([4, 2], k=3), FusedHead(8), optimizer=AdamW(0.01), ema=0.9)


def trained(recipes, *data):
    module = SSDModule(TimmBackbone("test_resnet", False, False, size=64), data[0].classes, recipes)
    for each in data:
        quiet_trainer(max_epochs=2).fit(module, each)
    return module


def scenes(**options):
    if not Path("scenes").exists():
        write_scenes(Path("scenes"), range(20))
    return DetectionDataModule("scenes", size=64, batch_size=8, **options)


def all_images(data):
    return {image for split in ("train", "val") for image in data.catalog.split(split).content_hashes.tolist()}


def test_a_saved_member_detects_scores_exports_and_trains_on(ssd):
    data = scenes()
    module = trained([replace(RECIPE, anchors=Anchors([2], k=1)), RECIPE], data)
    member = module.members[1]
    before = {name: value.clone() for name, value in member.head.state_dict().items()}
    module.save_detector("mine.ckpt", member=1)
    assert_same(member.head.state_dict(), before)

    saved = Checkpoint.load(Path("mine.ckpt"))
    assert (saved.epoch, len(saved.held_out)) == (2, 4)
    assert set(saved.trained_on) & all_images(data) == all_images(data) - set(saved.held_out)
    assert len(Detector("mine.ckpt", score=0.01)(Image.new("RGB", (100, 80)))) > 0

    ssd("eval", "checkpoint=mine.ckpt", "out=scored")
    assert metrics("scored")["val/loss"] == pytest.approx(member.figures[0]["loss"], rel=1e-5)  # that of the averages
    assert metrics("scored")["val/map"] == pytest.approx(member.figures[0]["map"])

    ssd(
        "train",
        "checkpoint=mine.ckpt",
        "anchors.k=3",
        "trainer.max_epochs=1",
        "trainer.precision=32",
        "logger=csv",
        "out=more",
    )
    start = table("more/history.csv")[0]
    assert (start["epoch"], float(start["val/loss"])) == ("0", pytest.approx(member.figures[0]["loss"], rel=1e-5))


@pytest.mark.slow
def test_a_saved_member_can_be_exported(ssd):
    module = trained(RECIPE, scenes())
    module.save_detector("mine.ckpt")
    ssd("export", "checkpoint=mine.ckpt", "out=deploy")
    ssd("eval", "checkpoint=deploy/detector.onnx", "out=scored")
    assert metrics("scored")["val/map"] == pytest.approx(module.members[0].figures[0]["map"], abs=1e-3)


def test_an_image_that_an_earlier_fit_trained_on_does_not_count_as_held_out(ssd):
    first, second = scenes(seed=0), scenes(seed=1)
    trained(RECIPE, first, second).save_detector("mine.ckpt")
    saved = Checkpoint.load(Path("mine.ckpt"))
    never_trained_on = set(first.catalog.held_out()) & set(second.catalog.held_out())
    assert set(saved.held_out) == never_trained_on
    assert len(never_trained_on) < 4
    assert set(saved.trained_on) & all_images(first) == all_images(first) - never_trained_on


class Forgetful:
    def __init__(self, threshold=0.5):
        self.matcher = SSDMatcher(threshold)

    def __call__(self, anchors, targets, predictions):
        return self.matcher(anchors, targets, predictions)


class Remembering(Forgetful):
    def __init__(self, threshold=0.5):
        super().__init__(threshold)
        self.threshold = threshold


def test_a_users_class_is_saved_by_its_attributes(tmp_path):
    def save(matcher):
        backbone = TimmBackbone("test_resnet", False, size=64)
        SSDModule(backbone, ["cat"], replace(RECIPE, matcher=matcher)).save_detector(tmp_path / "mine.ckpt")

    save(Remembering(0.4))
    config = torch.load(tmp_path / "mine.ckpt")["config"]
    assert config["matcher"] == {"_target_": f"{__name__}.Remembering", "threshold": 0.4}
    assert "root" not in config["data"]  # it has seen none
    with pytest.raises(UserError, match="argument 'threshold' of Forgetful"):
        save(Forgetful())
    with pytest.raises(UserError, match="make it a class at the top level"):
        save(lambda *arguments: None)
