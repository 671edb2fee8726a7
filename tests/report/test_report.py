import json
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest

from ssd_lightning.files import write_json
from ssd_lightning.report.study import Study
from ssd_lightning.runs.folder import Run
from tests.helpers import TINY, metrics, table, weights
from tests.report.conftest import CLASSES, made_up


def test_the_page_works_offline_sorts_and_keeps_text_as_text(swept, opened):
    page = opened(swept / "report.html")
    assert page.locator("#conclusion p").first.inner_text().startswith("The best variant is #1 (anchors.k=")
    assert "finished seeds. Positives per object" in page.locator(".note").first.inner_text()
    assert page.locator(".plot").count() == page.locator(".plot .main-svg:first-child").count() > 5
    assert sorted(page.locator("#classes tbody td:first-child").all_inner_texts()) == sorted(CLASSES)
    assert not page.locator("b", has_text="x").filter(has_not_text="#").count()
    page.locator(".updatemenu-header").click()
    assert set(CLASSES) <= set(page.locator(".updatemenu-dropdown-button").all_text_contents())
    assert page.locator("#examples svg.annotated").count() == 6 * 3

    place = page.locator("#variants th").all_inner_texts().index("anchors")
    for expected in (["60", "20", "", ""], ["20", "60", "", ""]):
        page.locator("#variants th").nth(place).click()
        assert page.locator(f"#variants td:nth-child({place + 1})").all_inner_texts() == expected
    assert "val/voc07_ap/=1+1" in table(swept / "results.csv")[0]


def test_seeds_are_one_row(swept):
    rows, runs = table(swept / "variants.csv"), table(swept / "results.csv")
    assert [(row["seeds"], row["status"]) for row in rows] == [("2", "finished")] * 2 + [("0", "diverged")] * 2
    own = [run for run in runs if run["anchors.k"] == rows[0]["anchors.k"] and run["status"] == "finished"]
    assert float(rows[0]["val/voc07_map"]) == pytest.approx(fmean(float(run["val/voc07_map"]) for run in own))


def test_every_kept_detection_has_its_grid_and_shape(swept):
    for path in swept.glob("*/evidence.json"):
        evidence = json.loads(path.read_text())
        counts, shapes = evidence["diagnosis"]["counts"], evidence["shapes"]
        assert sum(shape["true"] for shape in shapes) == counts["true"] == 8 - counts["missed"]
        assert sum(shape["false"] for shape in shapes) == sum(counts.values()) - 8


def test_a_moved_sweep_gives_the_same_report_without_its_data_or_weights(ssd, swept):
    shutil.copytree(swept, "sweep", ignore=shutil.ignore_patterns("*.ckpt", "groups", "report.html"))
    ssd("report", "sweep")
    assert Path("sweep/report.html").read_bytes() == (swept / "report.html").read_bytes()


def test_promotion_trains_the_backbone_from_the_best_weights(ssd, swept):
    short = "trainer.max_epochs=1", "trainer.limit_train_batches=1", "optimizer.lr=1e-9"
    said = ssd("promote", swept, "top=2", *short, "out=o").out
    before, after = table(swept / "variants.csv")[:2], table("o/variants.csv")
    assert sorted((row["# before"], row["before"], row["seeds"]) for row in after) == [
        (row["#"], row["val/voc07_map"], "2") for row in before
    ]
    assert "the order of the variants" in said
    assert not list(Path("o").rglob("wandb"))
    for row in table("o/results.csv"):
        config = Run.read(Path("o") / row["run"]).config
        old, new = (
            weights(folder)["locate.0.weight"] for folder in (Path(config["checkpoint"]).parent, f"o/{row['run']}")
        )
        assert old.allclose(new, atol=1e-6)
        assert (config["backbone"]["frozen"], config["seed"]) == (False, int(row["seed"]))


def test_the_conclusion_names_the_best_its_equals_and_the_cheapest(tmp_path):
    study = Study([made_up(tmp_path, [(1, 0, 0.3, 1), (2, 0, 0.49, 10.5), (3, 0, 0.495, 10), (4, 0, 0.5, 20)])])
    assert study.conclusion.splitlines() == [
        "The best variant is #1 (anchors.k=4), with val/map 0.500 ± 0.036.",
        "#2 (anchors.k=3) and #3 (anchors.k=2) are within the noise of #1: there is not enough evidence either way.",
        "#2 may be up to 0.055 behind. If its gap stays as it is, about 50,000 validation images and 101 seeds would "
        "settle it.",
        "The other variant is worse by more than the noise.",
        "The cheapest variant that is tied with #1 and within 3% of its score is #3 (anchors.k=2), "
        "which scores 0.010 less.",
        "#3 takes 10.5 ms per image, with 2 default boxes and 2 parameters. "
        "#1 takes 20.0 ms per image, with 4 default boxes and 4 parameters.",
        "anchors.k=2 over anchors.k=1: +19.0 points, from +14.2 to +23.8.",
        "anchors.k=3 over anchors.k=1: +19.5 points, from +14.6 to +24.4.",
        "anchors.k=4 over anchors.k=1: +20.0 points, from +15.1 to +24.9.",
        "With one seed, the intervals and verdicts include a cautious allowance for seed noise. "
        "Sweep seed=0,1,2 to measure that noise, which can separate closer variants.",
    ]


def test_a_small_gap_separates_given_detectors_but_not_trainings_with_one_seed(tmp_path):
    runs = [(1, 0, 0.46, 1), (2, 0, 0.5, 1)]
    assert Study([made_up(tmp_path / "trained", runs)]).ranked[1].verdict == "tied"
    assert Study([made_up(tmp_path / "evaluated", runs, optimizer=None)]).ranked[1].verdict == "worse"


def test_merged_seeds_join_and_can_undo_a_verdict(tmp_path):
    first = made_up(tmp_path / "a", [(1, 0, 0.4, 1), (2, 0, 0.5, 1)])
    more = made_up(tmp_path / "b", [(1, 1, 0.5, 1), (2, 1, 0.45, 1)])
    assert [variant.verdict for variant in Study([first, first]).ranked] == ["best", "worse"]
    assert [(len(variant.runs), variant.verdict) for variant in Study([first, more]).ranked] == [
        (2, "best"),
        (2, "tied"),
    ]


def test_the_same_seed_from_other_code_gets_a_row_of_its_own(tmp_path):
    old, new = (made_up(tmp_path / name, [(1, 0, score, 1)]) for name, score in (("old", 0.4), ("new", 0.5)))
    assert [variant.score for variant in Study([old, new]).ranked] == [0.5, 0.4]


def test_a_merge_shows_what_else_differed(tmp_path):
    sweeps = [made_up(tmp_path / str(k), [(k, 0, 0.4, 1)], optimizer={"lr": lr}) for k, lr in ((1, 0.1), (2, 0.2))]
    assert [variant.name for variant in Study(sweeps).variants] == [
        "anchors.k=1 optimizer.lr=0.1",
        "anchors.k=2 optimizer.lr=0.2",
    ]


def test_variants_scored_on_other_images_get_no_verdict(tmp_path):
    study = Study([made_up(tmp_path / "a", [(1, 0, 0.1, 1)]), made_up(tmp_path / "b", [(2, 0, 0.9, 1)], "other")])
    assert not study.contenders
    assert "no verdict" in study.conclusion.splitlines()[1]


def test_runs_merge_and_mistakes_are_named(ssd, swept):
    for name, rate in (("a", 0.01), ("b", 0.02)):
        ssd("train", *TINY, f"optimizer.lr={rate}", f"out={name}")
    ssd("report", "a", "b", "out=both")
    assert {row["optimizer.lr"]: float(row["val/voc07_map"]) for row in table("both/variants.csv")} == {
        "0.01": metrics("a")["val/voc07_map"],
        "0.02": metrics("b")["val/voc07_map"],
    }
    assert "needs a sweep" in ssd("report", status=2).err
    assert "is not the folder of a sweep" in ssd("report", "nowhere", status=2).err
    assert "another report's folder" in ssd("report", "a", "b", "out=a", status=2).err
    assert "comes from the sweep" in ssd("promote", swept, "seed=0,1,2", status=2).err
    assert "top should be" in ssd("promote", swept, "top=0", status=2).err


def test_a_report_on_some_values_leaves_the_whole_one_alone(ssd, swept):
    whole = (swept / "report.html").read_bytes()
    ssd("report", swept, "optimizer.lr=1e-2", "anchors.grids=[4,2]", "seed=1")
    [part] = Path("outputs").iterdir()
    rows = table(part / "variants.csv")
    assert sorted((row["anchors.k"], row["optimizer.lr"]) for row in rows) == [("1", "0.01"), ("3", "0.01")]
    assert (part / "scores.png").exists()
    assert "another report's folder" in ssd("report", swept, "seed=1", f"out={swept}", status=2).err
    assert "No run has anchors.k=2" in ssd("report", swept, "anchors.k=1,2", status=2).err
    assert "did you mean anchors.k?" in ssd("report", swept, "anchor.k=1", status=2).err
    assert "cannot be parsed" in ssd("report", swept, "anchors.grids=[4", status=2).err
    assert (swept / "report.html").read_bytes() == whole


def test_a_sweep_over_anchors_keeps_both_their_names_and_their_counts(ssd):
    said = ssd("anchors", "-m", "anchors=tutorial,course", "out=o").out
    for name in ("results", "variants"):
        assert {row["anchors"]: row["anchors_count"] for row in table(f"o/{name}.csv")} == {
            "tutorial": "16",
            "course": "189",
        }
    assert re.search(r"course .* 189", said)


def test_a_backbone_that_was_timed_at_a_slow_moment_makes_no_variant_dearer(tmp_path):
    made_up(tmp_path, [(1, 0, 0.5, 151), (2, 0, 0.5, 130)])
    for name, backbone in (("1-0", 150), ("2-0", 100)):
        file = tmp_path / name / "evidence.json"
        write_json(file, json.loads(file.read_text()) | {"backbone_latency": backbone})
    study = Study([tmp_path])
    assert [variant.latency for variant in study.variants] == [101, 130]
    assert study.cheapest is study.variants[0]


def test_a_backbone_does_not_get_the_time_of_fewer_stages(tmp_path):
    made_up(tmp_path, [(1, 0, 0.5, 110), (2, 0, 0.5, 70)])
    for name, backbone, stages in (("1-0", 100, 5), ("2-0", 50, 3)):
        file = tmp_path / name / "evidence.json"
        write_json(file, json.loads(file.read_text()) | {"backbone_latency": backbone, "backbone_stages": stages})
    assert [variant.latency for variant in Study([tmp_path]).variants] == [110, 70]
