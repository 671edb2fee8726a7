"""What a checkpoint passes on to the commands that use it: its images, its NMS caps and its score."""

from pathlib import Path

import pytest
import torch

from ssd_lightning.cli.main import run
from ssd_lightning.commands.evaluate import scored_data
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.runs.folder import Run
from ssd_lightning.training import builders
from tests.helpers import TINY, assert_same, metrics, table, weights
from tests.runs.interrupt import INTERRUPT
from tests.runs.scenes import write_scenes

RUINOUS = ("optimizer.lr=1", "trainer.max_epochs=2", "trainer.limit_train_batches=2", "logger=csv")


def images(data, split):
    return {record.id for record in data.catalog.split(split)}


def trained_by(folder):
    return images(builders.build_data(Run.read(Path(folder)).config), "train")


def validated_by(folder):
    return images(builders.build_data(Run.read(Path(folder)).config), "val")


def test_a_stopped_run_is_scored_on_the_images_that_it_held_out(ssd):
    write_scenes(Path("scenes"), range(10, 40))
    Path("fault").touch()
    ssd("train", *TINY, "data.root=scenes", INTERRUPT, "out=stopped", status=130)
    held_out = validated_by("stopped")
    write_scenes(Path("scenes"), range(10))
    ssd("eval", "checkpoint=stopped", "out=o")
    assert (
        images(scored_data(Run.read(Path("o")).config, Checkpoint.load(Path("stopped/best.ckpt"))), "val") == held_out
    )


@pytest.mark.parametrize("stored_format", [1, 2])
def test_no_image_that_an_ancestor_trained_on_is_held_out(ssd, stored_format):
    write_scenes(Path("scenes"), range(30), train=range(20), val=range(20, 30), trainval=range(30))
    write_scenes(Path("others"), range(50, 60))
    ssd("train", *TINY, "data.root=scenes", "out=first")
    ssd("train", *TINY, "checkpoint=first", "data.root=others", "out=second")
    if stored_format == 1:
        for file in ("first/best.ckpt", "second/best.ckpt"):
            content = torch.load(file) | {"ssd_lightning": 1}
            torch.save({key: content[key] for key in content if key not in ("trained_on", "default_caps")}, file)
    ssd("train", *TINY, "checkpoint=second", "data.root=scenes", "data.train=trainval", "out=third")
    assert len(validated_by("third")) == 6
    assert not validated_by("third") & trained_by("first")


def caps(folder):
    nms = Run.read(Path(folder)).config["nms"]
    return nms["top"], nms["candidates"]


def test_the_default_caps_follow_the_data_and_typed_ones_stay(ssd):
    write_scenes(Path("ordinary"), range(5))
    write_scenes(Path("crowded"), range(5, 10), objects=400)
    dense = (*TINY, "anchors.grids=[16]", "nms.score=0", "trainer.max_epochs=1")
    ssd("train", *dense, "data.root=ordinary", "nms.candidates=2000", "out=first")
    assert caps("first") == (200, 2000)
    assert "nms.top=800" in ssd("eval", "checkpoint=first", "data.root=crowded", "out=scored").out
    assert caps("scored") == (800, 2000)

    ssd("train", *dense, "data.root=crowded", "nms.top=200", "out=typed")
    ssd("eval", "checkpoint=typed", "out=typed-scored")
    assert caps("typed") == caps("typed-scored") == (200, 12_000)


def test_the_best_epoch_is_chosen_under_the_caps_of_the_data(ssd, monkeypatch):
    write_scenes(Path("crowded"), range(5), objects=400)
    used = set()
    monkeypatch.setattr(
        "ssd_lightning.training.callbacks.progress.ProgressFile.on_validation_epoch_start",
        lambda self, trainer, module: used.update((nms.top, nms.candidates) for nms in module.members[0].nms_configs),
    )
    ssd("train", *TINY, "data.root=crowded", "out=o")
    saved = Checkpoint.load(Path("o/best.ckpt")).config["nms"]
    assert used == {(saved["top"], saved["candidates"])} == {(800, 12_000)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """One run that detects something, under NMS settings of its own."""
    folder = tmp_path_factory.mktemp("start")
    root = write_scenes(folder / "scenes", range(20))
    settings = (*TINY, f"data.root={root}", "trainer.max_epochs=6", "optimizer.lr=0.01", "nms.iou=0.6")
    assert run(["train", "-m", *settings, f"out={folder / 'sweep'}"]) == 0
    return folder / "sweep"


@pytest.fixture
def start(sweep):
    return sweep / table(sweep / "results.csv")[0]["run"]


def test_promote_keeps_a_detector_that_fine_tuning_ruins(ssd, sweep, start):
    ssd("promote", sweep, *RUINOUS, "out=o")
    promoted = Path("o") / table("o/results.csv")[0]["run"]
    first, *later = (float(row["val/voc07_map"]) for row in table(promoted / "history.csv"))
    assert max(later) < first == metrics(start)["val/voc07_map"] == metrics(promoted)["val/voc07_map"]
    assert metrics(promoted)["epoch"] == 0
    assert_same(weights(promoted), weights(start))


def test_the_start_is_still_a_candidate_after_a_resume(ssd, start):
    Path("fault").touch()
    command = ("train", f"checkpoint={start}", *RUINOUS, INTERRUPT, "out=o")
    ssd(*command, status=130)
    Path("fault").unlink()
    assert "best.ckpt keeps its weights" in ssd(*command).out
    assert [row["epoch"] for row in table("o/history.csv")] == ["0", "1", "2"]
    assert_same(weights("o"), weights(start))


@pytest.mark.parametrize("change", ["anchors.zoom=2", "data.root=others"])
def test_the_start_of_another_detector_or_of_other_data_is_no_candidate(ssd, start, change):
    write_scenes(Path("others"), range(50, 60))
    ssd("train", f"checkpoint={start}", *RUINOUS, change, "out=o")
    assert [row["epoch"] for row in table("o/history.csv")] == ["1", "2"]


@pytest.mark.slow
def test_a_resume_whose_best_checkpoint_is_gone_says_so_and_can_be_repeated(ssd, start):
    Path("fault").touch()
    command = ("train", f"checkpoint={start}", *RUINOUS, INTERRUPT, "out=o")
    ssd(*command, status=130)
    Path("fault").unlink()
    Path("o/best.ckpt").unlink()
    assert "best.ckpt is missing or damaged" in ssd(*command, status=1).out
    ssd(*command)
    assert_same(weights("o"), weights(start))


@pytest.mark.slow
def test_the_start_is_a_candidate_on_several_ranks(ssd, start):
    ssd("train", f"checkpoint={start}", *RUINOUS, "trainer.devices=2", "out=o")
    assert (metrics("o")["epoch"], metrics("o")["val/voc07_map"]) == (0, metrics(start)["val/voc07_map"])
    assert_same(weights("o"), weights(start))
