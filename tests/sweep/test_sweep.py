import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.helpers import (
    TINY,
    assert_same,
    assert_same_sweeps,
    metrics,
    quick_and_slow,
    table,
    voc_object,
    weights,
    write_voc,
)

GRID = ("anchors.grids=[4],[4,2,1]", "matcher.threshold=0.4,0.5", "nms.iou=0.3,0.6")


def test_a_sweep_gives_what_its_jobs_give_one_by_one(ssd):
    said = ssd("train", "-m", *TINY, *GRID, "out=together").out
    ssd("train", "-m", *TINY, *GRID, "out=alone", "hydra/launcher=basic")
    assert "Trainings: 4. Groups: 1." in said
    assert [len(list(Path(out).rglob("last.ckpt"))) for out in ("together", "alone")] == [1, 4]
    assert_same_sweeps("together", "alone")


def test_the_table_is_in_launch_order_and_the_screen_is_ranked(ssd):
    said = ssd("train", "-m", *TINY, *GRID, "out=o").out
    rows = table("o/results.csv")
    assert list(rows[0])[:6] == ["anchors.grids", "matcher.threshold", "nms.iou", "status", "run", "val/voc07_map"]
    assert [row["anchors.grids"] for row in rows] == ["[4]"] * 4 + ["[4,2,1]"] * 4
    assert [row["anchors"] for row in rows] == ["64"] * 4 + ["84"] * 4
    for row in rows:
        assert re.fullmatch(r"[A-Za-z0-9._-]+", row["run"])
        assert {name: float(row[name]) for name in metrics(f"o/{row['run']}")} == metrics(f"o/{row['run']}")
    shown = re.findall(r"^ *\d +\[\S+ +\S+ +\S+ +(\S+)", said, re.MULTILINE)
    assert shown == sorted((f"{float(row['val/voc07_map']):.4f}" for row in rows), reverse=True)
    assert_same(*(weights(f"o/{row['run']}") for row in rows[:2]))  # NMS never changes the weights
    assert rows[0]["val/mar_100"] != rows[1]["val/mar_100"]


@pytest.mark.parametrize("launcher", ["local", "basic"])
def test_a_variant_that_does_not_read_a_swept_key_runs_once(ssd, launcher):
    ssd("train", "-m", *TINY, "matcher=ssd,atss", "matcher.threshold=0.4,0.5", f"hydra/launcher={launcher}", "out=o")
    rows = [(row["matcher"], row["matcher.threshold"]) for row in table("o/results.csv")]
    assert rows == [("ssd", "0.4"), ("ssd", "0.5"), ("atss", "")]


def test_a_dry_run_prints_the_plan_and_writes_nothing(ssd, tmp_path):
    said = ssd("train", "-m", *TINY, *GRID, "seed=0,1", "dry_run=true").out
    assert "Runs: 16, of which done: 0. Trainings: 8. Groups: 2." in said
    assert "Group 2, on 1 x " in said
    assert not list(tmp_path.iterdir())


def test_a_sweep_may_be_written_in_a_users_own_yaml(ssd, tmp_path):
    (tmp_path / "mine" / "experiment").mkdir(parents=True)
    content = "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {anchors.k: '1,3'}}}"
    (tmp_path / "mine" / "experiment" / "ks.yaml").write_text(content)
    ssd("train", "--config-dir", "mine", "experiment=ks", *TINY, "out=o")
    assert [row["anchors.k"] for row in table("o/results.csv")] == ["1", "3"]


def test_a_glob_sweeps_the_choices_that_it_matches(ssd):
    ssd("anchors", "-m", "matcher=glob(*,exclude=t*)", "out=o")
    assert [row["matcher"] for row in table("o/results.csv")] == ["atss", "fast", "ssd"]


def test_seed_0_is_a_seed(ssd):
    for out, seed in (("a", 0), ("b", 0), ("c", 1)):
        torch.seed()
        ssd("train", *TINY, f"seed={seed}", f"out={out}")
    assert_same(weights("a"), weights("b"))
    assert not weights("a")["locate.0.weight"].equal(weights("c")["locate.0.weight"])


def test_a_runs_config_reruns_it(ssd):
    ssd("train", *TINY, "matcher=atss", "out=first")
    ssd("train", "--config-dir", "first", "--config-name", "config", "out=again")
    assert_same(weights("first"), weights("again"))
    assert yaml.safe_load(Path("first/environment.json").read_text())["libraries"]["torch"] in torch.__version__


@pytest.mark.parametrize("length", ["trainer.max_steps=3", "trainer.check_val_every_n_epoch=5"])
def test_the_last_weights_are_always_scored(ssd, length):
    ssd("train", *TINY, length, "out=o")
    assert table("o/history.csv")[-1]["val/loss"]
    assert metrics("o")["epoch"] in (1, 2)


def test_the_best_epoch_is_kept_and_reported(ssd):
    ssd("train", *TINY, "trainer.max_epochs=6", "ema=0.9", "backbone.frozen=false", "monitor=val/mar_100", "out=o")
    best = max(reversed(table("o/history.csv")), key=lambda row: float(row["val/mar_100"]))
    assert {name: metrics("o")[name] for name in best if "train" not in name} == {
        name: float(value) for name, value in best.items() if "train" not in name
    }


def test_a_sweep_scored_on_test_names_no_winner(ssd):
    said = ssd("train", "-m", *TINY, "anchors.k=1,3", "data.val=test", "out=o").out
    assert "the variants are not ranked" in said
    assert "#" not in said
    run = f"o/{table('o/results.csv')[0]['run']}"
    assert "not ranked" in ssd("eval", "-m", f"checkpoint={run}", "nms.iou=0.3,0.6").out


def test_adding_a_value_trains_only_the_new_variants(ssd):
    ssd("train", "-m", *TINY, "anchors.k=1,3", "out=o")
    before = {path: path.stat().st_mtime_ns for path in Path("o").rglob("*.ckpt")}
    assert "done: 2. Trainings: 0." in ssd("train", "-m", *TINY, "anchors.k=1,3", "out=o").out
    assert "done: 2. Trainings: 1." in ssd("train", "-m", *TINY, "anchors.k=1,2,3", "out=o").out
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert [(row["anchors.k"], row["status"]) for row in table("o/results.csv")] == [(k, "finished") for k in "123"]


def test_adding_an_nms_value_trains_nothing(ssd):
    command = ("train", "-m", *TINY, "anchors.k=1,3")
    ssd(*command, "nms.iou=0.3,0.6", "out=at-once")
    ssd(*command, "nms.iou=0.3", "out=o")
    [last] = Path("o").rglob("last.ckpt")
    before = last.stat().st_mtime_ns
    ssd(*command, "nms.iou=0.3,0.6", "out=o")
    assert [path.stat().st_mtime_ns for path in Path("o").rglob("last.ckpt")] == [before]
    assert_same_sweeps("o", "at-once")


@pytest.mark.parametrize(
    "name",
    quick_and_slow(
        ["josé", "photos (1)", "a=b", "it's", "x,y", "${HOME}", "[1]", "back\\", "2024"],
        lambda name: name in ("it's", "${HOME}"),
    ),
)
def test_paths_need_no_quoting_beyond_the_shells(ssd, tmp_path, name):
    write_voc(tmp_path / name, dict.fromkeys("abcde", voc_object((1, 1, 50, 50))))
    ssd("train", "-m", *TINY, f"data.root={name}", "anchors.k=1,3", f"out=out {name}")
    run = Path(f"out {name}") / table(f"out {name}/results.csv")[0]["run"]
    ssd("eval", f"checkpoint={run}", "out=scored")
    ssd("train", "--config-dir", run, "--config-name", "config", "dry_run=true")
    assert metrics("scored")["val/loss"] == metrics(run)["val/loss"]


def test_it_writes_only_below_a_new_dated_folder(ssd, tmp_path):
    said = ssd("train", "-m", *TINY, "logger=wandb", "anchors.k=1,3").out
    [outputs] = tmp_path.iterdir()
    [out] = outputs.iterdir()
    assert re.match(r"outputs/\d{4}-\d\d-\d\d_", out.relative_to(tmp_path).as_posix())
    assert shlex.split(said.splitlines()[-1])[-2:] == [f"{out}/wandb/offline-run-*", f"{out}/*/wandb/offline-run-*"]


@pytest.mark.parametrize(("folder", "monitor"), [("bccd", "val/voc07_map"), ("coco-mini", "val/map")])
def test_real_sets_train_and_score(ssd, real, folder, monitor):
    ssd("train", *TINY, f"data.root={real / folder}", "trainer.limit_val_batches=1.0", "out=o")
    ssd("eval", "checkpoint=o", "out=scored")
    assert yaml.safe_load(Path("o/config.yaml").read_text())["monitor"] == monitor
    assert metrics("scored").items() <= metrics("o").items()


@pytest.mark.slow
def test_workers_run_the_installed_package_and_not_one_in_the_current_folder(tmp_path):
    (tmp_path / "ssd_lightning").mkdir()
    (tmp_path / "ssd_lightning/__init__.py").write_text("open('imported', 'w')")
    command = [Path(sys.executable).with_name("ssd"), "train", "-m", *TINY, "anchors.k=1,2", "out=o"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert not (tmp_path / "imported").exists()
