"""What a report says of its numbers is true of them."""

import re

import pytest
from rich.console import Console

from ssd_lightning.report.page import write_report
from ssd_lightning.report.plots.interactive import study_plots
from ssd_lightning.report.study import Study
from ssd_lightning.report.table import table_rows
from ssd_lightning.report.terminal import metrics_table
from tests.report.conftest import made_up


def test_each_class_table_names_the_ap_that_it_holds(tmp_path):
    coco = made_up(tmp_path / "coco", [(1, 0, 0.5, 1)], metrics={"val/ap/cat": 0.321})
    voc = made_up(tmp_path / "voc", [(2, 0, 0.4, 1)], "voc", {"val/voc07_ap/cat": 0.654, "val/voc_ap/cat": 0.987})
    write_report(Study([coco, voc]), tmp_path)
    page = (tmp_path / "report.html").read_text()
    tables = re.findall(r"score in percent, by (.*?)</p>(.*?)</tbody>", page, re.DOTALL)
    [(first, first_cells), (second, second_cells)] = [(text, re.findall(r">([\d.]+)<", body)) for text, body in tables]
    assert ("from 0.5 to 0.95" in first, first_cells) == (True, ["32.1"])
    assert ("11-point AP at IoU 0.5" in second, second_cells) == (True, ["65.4"])


def test_a_cap_that_is_not_cocos_is_named_and_never_compared_with_another(tmp_path):
    old = made_up(tmp_path / "old", [(1, 0, 0.2, 1)])
    new = made_up(tmp_path / "new", [(2, 0, 0.9, 1)], metrics={"val/max_detections": 1000.0})
    assert "detections of a class" not in Study([old]).conclusion
    assert "up to 1,000 detections of a class" in Study([new]).conclusion
    assert not Study([old, new]).contenders
    console = Console(record=True)
    console.print(metrics_table(Study([new]).variants[0].runs[0]))
    assert "up to 1,000 detections of a class" in " ".join(console.export_text().split())


@pytest.mark.parametrize(
    "other",
    [(1, 0, 0.499, 10.5), (1, 0, 0.475, 5)],
    ids=["smaller-but-slower", "faster-and-tied-but-far-behind"],
)
def test_the_cheapest_is_neither_slower_than_the_best_nor_far_behind(tmp_path, other):
    study = Study([made_up(tmp_path, [(2, 0, 0.5, 10), other])])
    assert [variant.verdict for variant in study.ranked] == ["best", "tied"]
    assert study.cheapest is study.ranked[0]
    assert "No cheaper variant" in study.conclusion


def test_latencies_from_other_hardware_are_neither_mixed_nor_compared(tmp_path):
    cpu = made_up(tmp_path / "cpu", [(1, 0, 0.5, 100)], environment={"cpu": "EPYC", "gpus": []})
    gpu = made_up(tmp_path / "gpu", [(2, 0, 0.5, 5)], environment={"cpu": "EPYC", "gpus": ["H100"]})
    for folder, backbone in ((cpu, 90), (gpu, 3)):
        [file] = folder.glob("*/evidence.json")
        file.write_text(file.read_text().replace("{", f'{{"backbone_latency": {backbone}, ', 1))
    study = Study([cpu, gpu])
    assert [variant.latency for variant in study.variants] == [100, 5]
    assert study.cheapest is None


@pytest.mark.parametrize("highest", [0.0, 0.0002])
def test_a_sweep_in_which_every_variant_scores_zero_has_no_winner(tmp_path, highest):
    study = Study([made_up(tmp_path, [(1, 0, 0.0, 1), (2, 0, highest, 2)])])
    assert study.conclusion.splitlines()[0] == "Every variant has val/map 0.000, so none is the best."
    assert "verdict" not in table_rows(study)[0]
    assert study.cheapest is None


def test_equal_scores_share_the_lead(tmp_path):
    study = Study([made_up(tmp_path, [(1, 0, 1.0, 1), (2, 0, 1.0, 2), (3, 0, 0.2, 2)])])
    assert study.conclusion.splitlines()[0].startswith("#1 (anchors.k=1) and #2 (anchors.k=2) share the highest score")


def test_a_training_without_its_evidence_is_not_said_to_come_from_the_labels(tmp_path):
    made_up(tmp_path, [(1, 0, 0.5, 1), (2, 0, 0.4, 2)])
    (tmp_path / "1-0" / "evidence.json").unlink()
    assert "lost their evidence.json" in write_report(Study([tmp_path]), tmp_path).conclusion[1]


def test_the_number_of_default_boxes_is_of_those_that_were_scored(tmp_path):
    metrics = {"mean_best_iou": 0.5, "fitted/mean_best_iou": 0.6, "fitted/anchors": 60}
    for monitor, count in (("mean_best_iou", 100), ("fitted/mean_best_iou", 60)):
        folder = made_up(tmp_path / str(count), [(100, 0, 0, None)], metrics=metrics, monitor=monitor)
        (folder / "100-0" / "evidence.json").unlink()
        assert table_rows(Study([folder]))[0]["anchors"] == count


def test_a_run_that_kept_its_starting_weights_says_so(tmp_path):
    study = Study([made_up(tmp_path, [(1, 0, 0.5, 1)], metrics={"epoch": 0})])
    assert "Fine-tuning did not improve #1, so the starting weights were kept." in study.conclusion.splitlines()


def test_a_legend_never_cuts_a_value_short(tmp_path):
    [variant] = Study([made_up(tmp_path, [(1, 0, 0.5, 1)])]).variants
    variant.swept = {"anchors.grids": "[38,19,10,5,3,1]", "matcher.threshold": 0.45, "optimizer.lr": 0.0003}
    assert variant.short_name == "#1 grids=[38,19,10,5,3,1] threshold=0.45 …"


def test_runs_of_other_code_are_marked_and_join_no_mean(tmp_path):
    old = made_up(tmp_path / "old", [(1, 0, 0.1, 1), (2, 0, 0.2, 1)], code="old")
    new = made_up(tmp_path / "new", [(1, 1, 0.5, 1), (2, 1, 0.6, 1)], code="new")
    study = Study([old, new])
    assert [(row["code_version"], row["val/map"]) for row in table_rows(study)] == [
        (2, 0.6),
        (2, 0.5),
        (1, 0.2),
        (1, 0.1),
    ]
    assert "2 versions of the code" in study.conclusion
    assert study_plots(study)["effects"]["anchors.k"]["data"][0]["y"] == [0.5, 0.6]


@pytest.mark.parametrize(
    ("split", "is_test"),
    [
        *[(name, True) for name in ("test", "Test", "VOC2007/test", "test-dev2017", "minitest", ["val", "test"])],
        *[(name, False) for name in ("val", "latest", "contest_val", "shortest")],
    ],
)
def test_only_a_split_that_is_named_test_gives_test_scores(tmp_path, split, is_test):
    study = Study([made_up(tmp_path, [(1, 0, 0.5, 1), (2, 0, 0.4, 1)], data={"val": split})])
    assert ("These are test scores" in study.conclusion.splitlines()[0]) == is_test
