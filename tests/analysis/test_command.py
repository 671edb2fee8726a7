from pathlib import Path

import pytest
import yaml
from PIL import Image

from tests.helpers import TINY, metrics, table


@pytest.mark.slow
def test_ssd300s_known_figures_on_voc_and_that_fitting_keeps_them(ssd, voc_labels):
    data = f"data.root={voc_labels}", "data.train=trainval", "data.val=test"
    assert "keeps the given" in ssd("anchors", "anchors=ssd300", *data, "fit=true", "out=o").out
    found = metrics("o")
    assert (found["anchors"], found["fitted/anchors"], found["objects"]) == (8732, 8732, 12608)
    assert (found["mean_best_iou"], found["recall"]) == pytest.approx((0.6786, 0.935), abs=1e-3)
    assert found["fitted/mean_best_iou"] == found["mean_best_iou"]
    ssd("anchors", "experiment=tutorial", *data, "out=t")
    assert (metrics("t")["mean_best_iou"], metrics("t")["recall"]) == pytest.approx((0.2334, 0.118), abs=1e-3)


def test_fitted_anchors_train_as_they_are(ssd):
    said = ssd("anchors", "anchors.grids=[4,2]", "fit=true", "budget=60", "out=my fit (1)").out
    fitted, file = metrics("my fit (1)"), "my fit (1)/anchors.yaml"
    assert file in said
    assert Image.open("my fit (1)/shapes.png").width > 1000
    ssd("anchors", "-m", f"anchors=tutorial,{file}", "out=again")
    assert table("again/results.csv")[1]["anchors_count"] == str(fitted["fitted/anchors"])
    assert float(table("again/results.csv")[1]["mean_best_iou"]) == fitted["fitted/mean_best_iou"]
    ssd("train", *(key for key in TINY if "anchors" not in key), f"anchors={file}", "out=run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["anchors"] == yaml.safe_load(Path(file).read_text())
    assert metrics("run")["anchors"] == fitted["fitted/anchors"] <= 60


def test_a_sweep_has_a_table_and_says_which_matcher_it_cannot_run(ssd):
    said = ssd("anchors", "-m", "matcher=ssd,task_aligned", "matcher.threshold=0.3,0.7", "out=o").out
    loose, strict, adaptive = table("o/results.csv")
    assert float(loose["positives_per_object"]) > float(strict["positives_per_object"])
    assert (adaptive["positives_per_object"], adaptive["mean_best_iou"]) == ("", loose["mean_best_iou"])
    assert "TaskAlignedMatcher needs predictions" in said
    assert "labels alone" in Path("o/report.html").read_text()


def test_a_sweep_of_fits_is_ranked_by_the_fitted_boxes(ssd):
    assert "#1 (budget=100)" in ssd("anchors", "-m", "anchors.grids=[4,2]", "fit=true", "budget=20,100", "out=o").out
    assert table("o/variants.csv")[1]["anchors"] == "20"


def test_zooming_out_shrinks_the_objects_that_are_judged(ssd):
    ssd("anchors", "anchors.grids=[4]", "out=plain")
    far = "augment=ssd", "augment.geometry.zoom_out.p=1", "augment.geometry.crop.ious=[null]"
    said = ssd("anchors", "anchors.grids=[4,1]", "augmented=true", *far, "out=far").out
    assert metrics("far")["objects"] == metrics("plain")["objects"]
    assert metrics("far")["mean_best_iou"] < metrics("plain")["mean_best_iou"] / 2
    assert "grid 1x1" in said.partition("Never matched")[2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("budget=100", "add fit=true"),
        ("fit=maybe", "fit should be"),
        ("fit=true budget=100", "less than one box for each of the 525 cells"),
        ("augment=ssd", "add augmented=true"),
        ("-m optimizer.lr=0.1,0.2", "optimizer.lr is not a setting"),
        ("anchors=nowhere.yaml", "is not a file"),
    ],
)
def test_mistakes(ssd, overrides, message):
    assert message in ssd("anchors", *overrides.split(), "out=o", status=2).err
