"""Strides, the input's shape, tiles and the advised command, from the command line."""

import json
import shlex
from pathlib import Path

import pytest
import torch

from ssd_lightning import Detector, UserError
from ssd_lightning.analysis.advice import advise
from ssd_lightning.commands.advice import training_command
from ssd_lightning.data import Catalog
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.model import Anchors
from ssd_lightning.training import builders
from tests.data.test_tiling import write_set
from tests.helpers import TINY, composed, metrics, quiet_trainer, table, weights

WHOLE_SPLITS = [text for text in TINY if "limit_" not in text]
TILED = (*WHOLE_SPLITS, "data.root=set", "data.tile=60", "trainer.precision=32-true")
WITHOUT_GRIDS = [text for text in TINY if not text.startswith(("anchors.grids", "data.size"))]


@pytest.fixture
def small_set(tmp_path):
    return write_set(tmp_path / "set", [30, 10, 40, 30], [5, 40, 30, 30])


def test_strides_give_the_grids_of_any_input():
    assert Anchors(strides=[14, 28, 56]).for_input(280).boxes().equal(Anchors().boxes())
    assert Anchors(strides=[8, 16], k=[1, 3]).for_input((300, 160)).cells == [(38, 20), (19, 10)]
    with pytest.raises(UserError, match="smallest stride first"):
        Anchors(strides=[16, 8])


def test_the_input_takes_the_images_shape_and_the_grids_follow(ssd, small_set):
    ssd(
        "train",
        *WITHOUT_GRIDS,
        "data.root=set",
        "data.size=96",
        "data.keep_aspect=true",
        "anchors.strides=[16,32]",
        "out=o",
    )
    assert Checkpoint.load(Path("o/best.ckpt")).config["data"]["size"] == [80, 96]  # 76.8, to a multiple of 16
    assert metrics("o")["anchors"] == 4 * (5 * 6 + 3 * 3)
    ssd("eval", "checkpoint=o", "out=scored")
    assert metrics("scored")["val/loss"] == pytest.approx(metrics("o")["val/loss"])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["data.keep_aspect=true"], "add 'anchors.strides=[16,32]'"),
        (["anchors.strides=[8]"], "anchors.grids has no effect"),
        (["data.tile_overlap=0.1"], "add data.tile="),
        (["data.tile=50", "data.tile_overlap=20"], "data.tile_overlap should be"),
    ],
)
def test_a_mistake_names_its_remedy(ssd, small_set, arguments, said):
    assert said in ssd("train", *TINY, "data.root=set", *arguments, status=2).err


def test_ssd_anchors_follows_strides_and_tiles(ssd, small_set):
    ssd("anchors", "data.root=set", "data.size=64", "anchors.strides=[16]", "data.tile=[80,60]", "out=o")
    assert metrics("o")["anchors"] == 4 * 4 * 4
    assert metrics("o")["objects"] == 2 * (2 + 1 + 2)  # the left tile, the right one and the whole image


def test_a_tiled_detector_finds_the_same_in_validation_prediction_and_its_export(ssd, small_set):
    assert "10 train tiles" in ssd("train", *TILED, "nms.top=5", "out=o").out
    checkpoint = Checkpoint.load(Path("o/best.ckpt"))
    config = checkpoint.config | {"checkpoint": "o/best.ckpt"}
    data = builders.build_data(config | {"data": config["data"] | {"test": "val", "val": "train"}})
    module = builders.build_module([config], data)
    ssd("export", "checkpoint=o", "out=deploy")
    detector = Detector("deploy/detector.onnx", bfloat16=False, score=0.01)
    module.members[0].use_nms([detector.nms])

    quiet_trainer().test(module, data, verbose=False)
    scored, objects = module.members[0].scored[0]
    assert objects.sizes.tolist() == [[100, 80]] * 2
    [[predicted], _] = quiet_trainer().predict(module, data)
    assert len(predicted) == 5
    for found in (predicted, detector(small_set / "val/3.jpg")):
        torch.testing.assert_close(found.boxes, scored[scored.image == 0].boxes, atol=0.01, rtol=0)

    ssd("eval", "checkpoint=deploy/detector.onnx", "out=scored")
    assert metrics("scored")["val/map_50"] == pytest.approx(metrics("o")["val/map_50"], abs=1e-4)


def test_cached_tiles_train_as_their_pixels_do(ssd, small_set):
    ssd("train", *TILED, "out=cached")
    ssd("train", *TILED, "data.cache_gb=0", "out=pixels")
    torch.testing.assert_close(weights("cached"), weights("pixels"), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_tiles_and_sizes_are_swept_and_compared_on_the_same_images(ssd, small_set):
    ssd(
        "train",
        "-m",
        *WITHOUT_GRIDS,
        "data.root=set",
        "anchors.strides=[16]",
        "data.size=32,64",
        "data.tile=null,60",
        "out=o",
    )
    rows = table("o/results.csv")
    assert [(row["status"], row["anchors"]) for row in rows] == [("finished", "16")] * 2 + [("finished", "64")] * 2
    assert len({json.loads(Path("o", row["run"], "evidence.json").read_text())["split"] for row in rows}) == 1


@pytest.mark.slow
def test_tiles_score_the_same_on_three_devices(ssd, small_set):
    ssd("train", *TILED, "trainer.max_epochs=20", "out=o")
    ssd("eval", "checkpoint=o", "trainer.devices=3", "trainer.accelerator=cpu", "out=scored")
    assert metrics("scored")["val/map_50"] == pytest.approx(metrics("o")["val/map_50"])
    assert metrics("o")["val/map_50"] > 0


# The smallest default box is 42 pixels of 280 wide, so it reaches a square of over 42 / sqrt(2) = 29.7 pixels.
@pytest.mark.parametrize(
    ("image", "side", "expected"),
    [
        ((500, 500), 60, {}),
        ((500, 500), 35, {"data.size": 448, "anchors.strides": [14, 28, 56, 112]}),
        ((4000, 3000), 60, {"data.size": 280, "anchors.strides": [14, 28, 56], "data.tile": 544}),
        ((1600, 400), 100, {"data.size": 560, "anchors.strides": [14, 28, 56], "data.keep_aspect": True}),
    ],
)
def test_the_advice_is_the_cheapest_input_that_reaches_the_objects(tmp_path, image, side, expected):
    records = Catalog(write_set(tmp_path, [0, 0, 10, 10])).split("train")
    records.sizes[:], records.boxes[:] = image, (0, 0, side, side)
    advice = advise(records)
    assert (advice.settings, advice.too_small) == (expected, 0)


def test_ssd_data_and_ssd_train_print_one_command_which_runs(ssd, tmp_path):
    write_set(tmp_path / "my set, 1", [30, 10, 6, 6])
    data = "data.root=my set, 1", "data.merge={pet:[cat]}"
    [command] = [line for line in ssd("data", *data, "out=checked").out.splitlines() if line.startswith("ssd train")]
    assert "data.size=448" in command
    said = ssd("train", *TINY, *data, "dry_run=true").out
    assert f"100% of the training objects are too small for these anchors, and 0% with: {command}\n" in said
    assert "too small" not in ssd(*shlex.split(command)[1:], *WITHOUT_GRIDS, "dry_run=true").out


def test_the_command_gives_back_awkward_values(small_set):
    data = {
        "root": "/a b/it's",
        "val": None,
        "train": ["2007", "x/y"],
        "group_by": r"^(\d+)_",
        "keep": ["null", "a, b"],
    }
    data["merge"] = {"road sign": ["stop sign"]}
    _, _, *overrides = shlex.split(training_command(data, advise(Catalog(small_set).split("train"))))
    assert composed(*overrides)["data"] == composed()["data"] | data
