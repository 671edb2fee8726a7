from pathlib import Path

import pytest
import torch

from ssd_lightning.cli.main import run
from ssd_lightning.runs.folder import Run
from tests.helpers import TINY, metrics, voc_object, weights, write_voc

STILL = ("optimizer.lr=1e-12", "trainer.max_epochs=1", "trainer.limit_train_batches=1", "logger=csv")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    out = tmp_path_factory.mktemp("start")
    assert run(["train", *TINY, "backbone.frozen=false", "anchors.k=2", f"out={out}"]) == 0
    return out


def test_classes_carry_over_by_name_and_new_ones_are_named(ssd, start):
    objects = voc_object((1, 1, 50, 50), "triangle") + voc_object((9, 9, 70, 70), "zebra")
    write_voc(Path("voc"), dict.fromkeys("abcde", objects))
    assert (
        "newly initialised: the scores of zebra."
        in ssd("train", f"checkpoint={start}", "data.root=voc", *STILL, "out=o").out
    )
    old, new = (weights(folder)["classify.1.weight"].unflatten(0, (2, -1)) for folder in (start, "o"))
    torch.testing.assert_close(new[:, :2], old[:, [0, 3]])  # the background, and the last of three classes
    torch.testing.assert_close(weights("o")["locate.0.weight"], weights(start)["locate.0.weight"])


def test_a_grid_with_other_boxes_starts_anew(ssd, start):
    said = ssd("train", f"checkpoint={start}", "anchors.k=[2,3]", *STILL, "out=o").out
    assert "newly initialised: the class predictors of 2x2; the box predictors of 2x2." in said
    torch.testing.assert_close(weights("o")["classify.0.weight"], weights(start)["classify.0.weight"])
    assert Run.read(Path("o")).config["head"]["channels"] == 8


def test_a_trained_backbone_that_is_then_frozen_stays_in_the_checkpoint(ssd, start):
    frozen = "backbone.frozen=true", "ema=0.9"
    assert "newly initialised" not in ssd("train", f"checkpoint={start}", *frozen, *STILL, "out=o").out
    torch.testing.assert_close(*(torch.load(Path(folder) / "best.ckpt")["backbone"] for folder in (start, "o")))
    ssd("eval", "checkpoint=o", "out=scored")
    assert metrics("scored").items() <= metrics("o").items()


def test_a_shipped_detector_with_its_16_bit_weights_can_be_fine_tuned(ssd):
    write_voc(Path("voc"), dict.fromkeys("abcde", voc_object((1, 1, 50, 50), "dog")))
    said = ssd("train", "checkpoint=voc_mobile", "data.root=voc", "logger=csv", "dry_run=true").out
    assert "Trainings: 1" in said
    assert "newly initialised" not in said
