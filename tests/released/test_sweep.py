"""Today's commands, on the folders that version 0.1.0 wrote."""

import json
from pathlib import Path

from tests.helpers import table

COMMON = (
    *("data.size=64", "data.batch_size=8", "head.channels=8", "trainer.precision=32-true", "logger=csv"),
    "optimizer.lr=0.01",
)
SWEEP = (
    *("train", "-m", *COMMON, "anchors.grids=[8,4]", "backbone.name=mobilenetv4_conv_small.e2400_r224_in1k"),
    *("trainer.max_epochs=12", "seed=0,1", "anchors.k=1,2", "out=sweep"),
)


def test_a_sweep_says_that_the_version_changed_and_that_its_moved_data_did_not(ssd):
    Path("shapes").rename("moved")
    said = ssd(*SWEEP, "data.root=moved", "dry_run=true").out
    assert "2 finished runs from before a change to the version of ssd_lightning." in said
    assert "done: 0." in said


def test_reuse_keeps_its_finished_runs_and_resumes_the_others(ssd):
    before = table("sweep/results.csv")
    ssd(*SWEEP, "data.root=shapes", "reuse=true")
    after = table("sweep/results.csv")
    assert [(row["run"], row["status"]) for row in after] == [(row["run"], "finished") for row in before]
    assert [row["val/map"] for row in after[:2]] == [row["val/map"] for row in before[:2]]
    assert [(row["seeds"], row["reused runs"]) for row in table("sweep/variants.csv")] == [("2", "2")] * 2


def test_a_report_finds_the_runs_that_a_later_command_dropped_from_the_list(ssd):
    index = json.loads(Path("sweep/sweep.json").read_text())
    Path("sweep/sweep.json").write_text(json.dumps({"keys": [], "runs": index["runs"][:1]}))
    ssd("report", "sweep")
    assert sorted(row["run"] for row in table("sweep/results.csv")) == sorted(index["runs"])
    assert sorted(row["anchors.k"] for row in table("sweep/variants.csv")) == ["1", "2"]


def test_a_single_run_can_be_reused(ssd):
    command = ("train", *COMMON, "data.root=shapes", "anchors.grids=[16,8]", "backbone.name=test_efficientnet")
    command += (
        "backbone.pretrained=false",
        "backbone.frozen=false",
        "trainer.max_epochs=60",
        "augment=none",
        "out=run",
    )
    weights = Path("run/best.ckpt").read_bytes()
    assert "add reuse=true" in ssd(*command, status=2).err
    assert "This run is reused" in ssd(*command, "reuse=true").out
    assert Path("run/best.ckpt").read_bytes() == weights
