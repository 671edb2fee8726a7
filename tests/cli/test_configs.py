"""Every shipped YAML composes and takes a training step."""

import inspect
from importlib.resources import files
from pathlib import Path

import pytest

from ssd_lightning.config import label, target_of
from tests.helpers import TINY, composed, metrics, quick_and_slow, voc_object, write_coco, write_voc

CONF = Path(str(files("ssd_lightning.conf")))
CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in CONF.glob("*/*.yaml"))
HEAVY = (
    "experiment=ssd",
    "experiment=fast",
    "experiment=mobile",
    "experiment=tutorial",
    "anchors=ssd",
    "backbone=",
    "data=voc",
)
ONE_STEP = ("trainer.max_steps=1", "trainer.limit_val_batches=1", "data.batch_size=2", "backbone.pretrained=false")


@pytest.mark.parametrize("choice", quick_and_slow(CHOICES, quick=lambda choice: not choice.startswith(HEAVY)))
def test_a_choice_takes_a_training_step(ssd, tmp_path, choice):
    group = choice.partition("=")[0]
    small = ["logger=csv"] if group == "experiment" else [text for text in TINY if not text.startswith(group)]
    if choice == "data=coco":
        objects = [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 50, 50]}]
        for split in ("train2017", "val2017"):
            file = tmp_path / f"coco/annotations/instances_{split}.json"
            write_coco(file, [1], objects, {1: "cat"}, tmp_path / "coco" / split)
    if choice.startswith("data=voc"):
        for year in ("VOC2007", "VOC2012"):
            images = dict.fromkeys("abcd", voc_object((1, 1, 50, 50)))
            write_voc(tmp_path / "VOCdevkit" / year, images, trainval="abc", test="d")
        small.append("data.root=VOCdevkit")
    ssd("train", *small, *ONE_STEP, choice, "out=o")
    assert metrics("o")["val/loss"] > 0


def test_yaml_defaults_are_the_constructors():
    config = composed()
    for group in ("data", "backbone", "head", "anchors", "matcher", "coder", "loss", "optimizer", "schedule", "nms"):
        parameters = inspect.signature(target_of(config[group], group)).parameters
        for name, value in config[group].items():
            default = value if name == "_target_" else parameters[name].default
            assert label(value) == label(list(default) if isinstance(default, tuple) else default), f"{group}.{name}"


def test_a_presets_settings_do_not_leak_into_another_choice():
    assert (
        composed("experiment=tutorial", "matcher=atss", "loss=focal")["matcher"] == composed("matcher=atss")["matcher"]
    )


def test_a_file_with_settings_alone_changes_the_groups_default_choice(tmp_path):
    (tmp_path / "mine.yml").write_text("size: 96")
    assert composed(f"data={tmp_path / 'mine.yml'}") == composed("data.size=96")


def test_an_experiment_may_have_a_key_of_its_own_that_others_refer_to(ssd):
    Path("mine.yaml").write_text("boxes: 3\nanchors: {grids: [2], k: '${boxes}'}")
    ssd("anchors", "experiment=mine.yaml", "out=o")
    assert metrics("o")["anchors"] == 2 * 2 * 3
