"""A sweep's folder only grows. Most cases judge anchors, which is the quickest command that sweeps."""

import json
import shutil
from pathlib import Path

import pytest

from ssd_lightning.cli.main import run
from ssd_lightning.report.study import Study
from tests.helpers import TINY, snapshot, table
from tests.runs.wandb_files import offline_run

JUDGE = ("anchors", "-m", "anchors.k=1,3")


def settings(path):
    """Returns the columns of `results.csv` that come before `status`, for each row."""
    rows = table(path)
    keys = list(rows[0])[: list(rows[0]).index("status")]
    return [{key: row[key] for key in keys} for row in rows]


def test_a_later_command_adds_to_the_table_the_report_and_the_summary(ssd):
    command = ("train", "-m", *TINY, "logger=wandb", "hydra/launcher=basic", "out=o")
    ssd(*command, "anchors.k=1,3", "nms.iou=0.3")
    summary = json.loads(Path("o/sweep.json").read_text()).get("tracking_id")
    ssd(*command, "anchors.k=2", "nms.iou=0.3")
    checkpoints = {path: path.stat().st_mtime_ns for path in Path("o").rglob("last.ckpt")}
    ssd(*command, "anchors.k=3", "nms.iou=0.6")

    expected = [("1", "0.3"), ("3", "0.3"), ("2", "0.3"), ("3", "0.6")]
    assert [(row["anchors.k"], row["nms.iou"]) for row in table("o/results.csv")] == expected
    assert sorted((row["anchors.k"], row["nms.iou"]) for row in table("o/variants.csv")) == sorted(expected)
    [logged] = offline_run(Path("o")).files.rglob("variants*.table.json")
    assert len(json.loads(logged.read_text())["data"]) == 4
    assert [path.name.endswith(summary) for path in Path("o/wandb").glob("offline-run-*")] == [True]
    # The last command only scored a training of the first.
    assert {path: path.stat().st_mtime_ns for path in Path("o").rglob("last.ckpt")} == checkpoints


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        pytest.param(
            ["anchors.k=1,3", "anchors.zoom=1,2"],
            ["anchors.k anchors.zoom", "1 3.0", "3 3.0", "4 1", "4 2"],
            id="other keys",
        ),
        pytest.param(
            ["anchors.k=1,3", "anchors.k=3"], ["anchors.k", "1", "3"], id="a run that it has", marks=pytest.mark.slow
        ),
        pytest.param(
            ["anchors.k=1,3", "anchors.k=2 matcher.threshold=0.3"],
            ["anchors.k matcher.threshold", "1 0.5", "3 0.5", "2 0.3"],
            id="a fixed key",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["matcher=ssd,atss", "anchors.k=2"],
            ["matcher anchors.k", "ssd 4", "atss 4", "ssd 2"],
            id="a group that is no longer swept",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["anchors.k=1", "anchors.k=1 matcher=atss matcher.cells=3"],
            ["matcher matcher.cells", "ssd ", "atss 3"],
            id="a choice and one of its settings",
        ),
    ],
)
def test_a_row_shows_every_setting_in_which_the_runs_differ(ssd, commands, expected):
    for command in commands:
        ssd("anchors", "-m", *command.split(), "out=o")
    rows = settings("o/results.csv")
    assert [" ".join(rows[0]), *(" ".join(row.values()) for row in rows)] == expected
    reported = [" ".join(row[key] for key in rows[0]) for row in table("o/variants.csv")]
    assert sorted(reported) == sorted(expected[1:])


def test_a_setting_that_was_edited_in_a_yaml_file_is_named_and_shown(ssd):
    command = ("anchors", "-m", "anchors=mine.yaml", "anchors.k=1,3", "out=o")
    Path("mine.yaml").write_text("zoom: 1")
    ssd(*command)
    Path("mine.yaml").write_text("zoom: 2")
    assert "2 finished runs from before a change to anchors.zoom (from 1 to 2)" in ssd(*command).out
    assert [tuple(row.values()) for row in settings("o/results.csv")] == [
        ("1", "1"),
        ("3", "1"),
        ("1", "2"),
        ("3", "2"),
    ]


def test_a_table_that_no_sweep_wrote_is_kept(ssd):
    Path("o").mkdir()
    Path("o/results.csv").write_text("mine")
    ssd("anchors", "-m", "anchors.k=1,3", "out=o")
    assert [path.read_text() for path in Path("o").glob("results-*.csv")] == ["mine"]


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    out = tmp_path_factory.mktemp("judged")
    assert run([*JUDGE, f"out={out}"]) == 0
    return out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.yaml", None, "config.yaml is missing"),
        ("config.yaml", "a: [", "config.yaml is damaged"),
        ("config.yaml", "", "config.yaml is damaged"),
        ("run.json", None, "run.json is missing"),
        ("run.json", '{"format": 2, "ident', "run.json is damaged"),
        ("run.json", "[]", "run.json is damaged"),
        ("run.json", '{"format": 2, "identity": "a", "sweep": "o", "swept": 3}', "run.json is damaged"),
        ("run.json", '{"format": 99}', "upgrade ssd_lightning"),
    ],
)
def test_a_damaged_run_gets_a_sentence_and_removing_it_mends_the_sweep(ssd, judged, name, content, message):
    shutil.copytree(judged, "o")
    [folder] = Path("o").glob("k-1_*")
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_text(content)
    before = snapshot("o")
    for reported in ("o", folder):
        assert message in ssd("report", reported, status=2).err
    assert snapshot("o") == before
    shutil.rmtree(folder)
    assert [variant.name for variant in Study([Path("o")]).variants] == ["anchors.k=3"]


def test_the_command_that_made_a_run_restores_its_lost_config(ssd, judged):
    shutil.copytree(judged, "o")
    [config] = Path("o").glob("k-1_*/config.yaml")
    before = config.read_text()
    config.unlink()
    assert "done: 2." in ssd(*JUDGE, "out=o").out
    assert config.read_text() == before


def test_a_run_that_was_made_inside_the_folder_is_not_one_of_the_sweeps(ssd, judged):
    shutil.copytree(judged, "o")
    ssd("anchors", "anchors.k=2", "out=o/other")
    assert len(Study([Path("o")]).variants) == 2
