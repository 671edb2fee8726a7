"""The feature cache, through the command and through a user's own Trainer."""

import math
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import nn

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.cache import storage
from ssd_lightning.model import Anchors, Backbone, FusedHead, TimmBackbone
from ssd_lightning.training import Recipe, SSDModule
from tests.helpers import TINY, assert_same, metrics, quiet_trainer, voc_object, weights, write_voc
from tests.sweep.processes import Command, wait_until

WHOLE = tuple(text for text in TINY if "limit" not in text)  # a Trainer that reads part of a split fills nothing
FEW = (*WHOLE, "data.root=few")


@pytest.fixture(autouse=True)
def _empty_cache_and_a_few_images(ssd, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_voc(Path("few"), dict.fromkeys("abcdefghijkl", voc_object((9, 9, 70, 60))), train="abcdefghi", val="jkl")
    for number, path in enumerate(sorted(Path("few/JPEGImages").iterdir())):
        paint(path, number)


def paint(path, seed):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 10, 3), dtype=np.uint8)).resize((100, 80)).save(
        path
    )


def files():
    """Each shard, with what changes if it is written again."""
    return {path: path.stat().st_ino for path in storage.feature_folder().glob("*/*.maps")}


def size():
    return sum(path.stat().st_size for path in files())


def cached_images():
    """The most images that a folder holds, each counted as often as it is stored."""
    counts = Counter()
    for path in files():
        shape, kind = (path.parent / "about.txt").read_text().split()[-2:]
        each = math.prod(map(int, shape.split("x"))) * getattr(torch, kind).itemsize
        counts[path.parent] += path.stat().st_size // each
    return max(counts.values())


@pytest.mark.parametrize(
    "settings",
    [
        ("trainer.precision=32-true",),
        ("trainer.precision=bf16-mixed", "backbone.name=test_vit", "data.workers=2", "data.batch_size=9"),
        pytest.param(("trainer.devices=2",), marks=pytest.mark.slow),
    ],
    ids=["convolutional", "transformer", "ddp"],
)
def test_cold_warm_and_no_cache_train_the_same_detector(ssd, settings):
    ssd("train", *FEW, *settings, "out=cold")
    filled = files()
    assert cached_images() == 12
    assert "Caching" not in ssd("train", *FEW, *settings, "out=warm").out
    ssd("train", *FEW, *settings, "data.cache_gb=0", "out=none")
    assert files() == filled
    assert_same(weights("cold"), weights("warm"))
    assert_same(weights("cold"), weights("none"))
    assert metrics("cold") | {"seconds": 0} == metrics("none") | {"seconds": 0}


def test_a_warm_cache_spares_the_backbone_and_the_images(ssd, monkeypatch):
    ssd("train", *FEW)
    seen, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, images, *taps: seen.append(len(images)) or forward(self, images, *taps)
    )
    ssd("train", *FEW, "anchors.k=1")
    assert set(seen) == {1}  # the made-up images that measure and identify it


def test_edited_labels_keep_it_and_a_changed_image_is_redone_alone(ssd):
    ssd("train", *FEW)
    before = files()
    Path("few/Annotations/a.xml").write_text(f"<annotation>{voc_object((1, 1, 20, 20))}</annotation>")
    Path("few").rename("moved")
    assert "Caching" not in ssd("train", *WHOLE, "data.root=moved").out
    image = Path("moved/JPEGImages/b.jpg")
    stat = image.stat()
    paint(image, 99)
    os.utime(image, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "maps of 1 train images" in ssd("train", *WHOLE, "data.root=moved").out
    assert before.items() < files().items()
    assert cached_images() == 13


@pytest.mark.parametrize("change", ["seed=1", "data.size=96", "backbone.layers=[0,1]", "trainer.precision=bf16-mixed"])
def test_other_weights_sizes_layers_and_precisions_have_maps_of_their_own(ssd, change):
    vit = (*FEW, "backbone.name=test_vit", "backbone.layers=[0,2]", "trainer.precision=32-true")
    ssd("train", *vit)
    assert "maps of 9 train images" in ssd("train", *vit, change).out


def test_so_has_a_users_backbone_whose_option_is_not_in_its_weights():
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, images):
            return [self.factor * nn.functional.avg_pool2d(images, 16)]

    data = DetectionDataModule("few", size=64)
    for factor, count in ((1, 1), (2, 2), (1, 2)):
        module = SSDModule(Backbone(Scaled(factor), 64, frozen=True), data.classes, Recipe(Anchors([4]), FusedHead(8)))
        quiet_trainer().validate(module, data, verbose=False)
        assert len(files()) == count


def test_it_holds_the_maps_of_what_the_data_module_would_give():
    backbone, losses = TimmBackbone("test_vit", pretrained=False, size=64), []
    for cache_gb in (1, 0):
        data = DetectionDataModule("few", size=32, cache_gb=cache_gb)
        module = SSDModule(backbone, data.classes, Recipe(Anchors([4]), FusedHead(8)))
        losses.append(quiet_trainer().validate(module, data, verbose=False)[0]["val/loss"])
    assert files()
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_a_transform_that_needs_pixels_trains_from_images(ssd):
    said = ssd("train", *FEW, "augment.transforms.blur._target_=albumentations.Blur").out
    assert ("train images:" in said, "val images:" in said) == (False, True)


def test_a_trained_backbone_or_a_part_of_an_epoch_fills_nothing(ssd):
    ssd("train", *FEW, "backbone.frozen=false")
    ssd("train", *FEW, "trainer.max_steps=1", "trainer.limit_val_batches=1")
    assert not files()


def test_a_set_too_large_trains_from_images_and_says_so(ssd):
    ssd("train", *FEW, "out=cached")
    cap = size() / 2
    ssd("cache", "clear=true")
    [note] = [
        line for line in ssd("train", *FEW, f"data.cache_gb={cap / 1e9}", "out=o").out.splitlines() if "exceed" in line
    ]
    assert note.startswith("The feature maps of the 9 train images")
    assert cached_images() == 3
    assert_same(weights("o"), weights("cached"))
    tight = f"data.cache_gb={1.6 * cap / 1e9}"  # room for the training images, and not for all
    ssd("train", *FEW, tight)
    assert size() <= 1.6 * cap
    assert "Caching" not in ssd("train", *FEW, tight).out


def test_the_least_recently_used_maps_make_room(ssd):
    ssd("train", *FEW, "seed=0")
    first, cap = set(files()), f"data.cache_gb={(2 * size() + 1) / 1e9}"
    ssd("train", *FEW, "seed=1", cap)
    ssd("train", *FEW, "seed=0", cap)
    second = set(files()) - first
    ssd("train", *FEW, "seed=2", cap)
    assert (first <= set(files()), second & set(files()), len(files())) == (True, set(), 2 * len(first))


def test_a_full_disk_or_an_unwritable_cache_does_not_stop_training(ssd, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=10**9))
    assert "do not fit on the disk" in ssd("train", *FEW).out
    shutil.rmtree(storage.feature_folder())
    storage.feature_folder().touch()
    assert "cannot be written" in ssd("train", *FEW).out


@pytest.mark.parametrize("damage", ["cut short", "overwritten", "emptied"])
def test_a_damaged_file_is_made_again(ssd, damage):
    ssd("train", *FEW, "out=whole")
    largest = max(files(), key=lambda path: path.stat().st_size)
    content = largest.read_bytes()
    largest.write_bytes({"cut short": content[:-10], "overwritten": bytes(99) + content[99:], "emptied": b""}[damage])
    assert "maps of 9 train" in ssd("train", *FEW, "out=o").out
    assert_same(weights("o"), weights("whole"))


class Clear(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        storage.clear(storage.list_folders())


def test_clearing_it_during_a_training_changes_nothing_but_the_time(ssd):
    ssd("train", *FEW, "out=kept")
    with pytest.warns(UserWarning, match="removed from the cache"):
        ssd("train", *FEW, f"trainer.callbacks._target_={__name__}.Clear", "out=o")
    assert_same(weights("o"), weights("kept"))


@pytest.mark.slow
def test_a_killed_filling_is_resumed_and_two_commands_share_one(ssd):
    slow = (*WHOLE, "data.size=256", "trainer.max_epochs=1")
    killed = Command("train", *slow, "out=a")
    wait_until(files)
    killed.kill()
    killed.wait()
    kept = cached_images()
    commands = [Command("train", *slow, f"out={out}") for out in "ab"]
    assert [command.wait() for command in commands] == [0, 0]
    assert cached_images() == 192 + 64 > kept
    ssd("train", *slow, "data.cache_gb=0", "out=none")
    for out in "ab":
        assert_same(weights(out), weights("none"))


def test_one_command_lists_and_clears_it(ssd):
    assert ssd("cache").out.startswith("0.0 MB in ")
    ssd("train", *FEW, "backbone.name=test_vit", "trainer.precision=32-true")
    [line, _] = ssd("cache").out.splitlines()
    assert line.split()[:4] == [f"{12 * 4 * 4 * 128 * 4 / 1e6:.1f}", "MB", "2", "files"]
    assert line.endswith("test_vit at 64x64: 4x4x128 float32")
    assert "clear=true" in ssd("cache", "clear", status=2).err
    assert files()
    ssd("cache", "clear=true")
    assert not files()
