"""With a login, against a stand-in for the service."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import wandb
import yaml

from ssd_lightning.runs.folder import Run
from ssd_lightning.runs.loggers import RunResult
from ssd_lightning.runs.wandb_logger import WandbLogger
from tests.helpers import TINY, assert_same, composed, metrics, table, weights
from tests.runs.scenes import write_scenes
from tests.runs.wandb_files import offline_run
from tests.runs.wandb_server import KEY, WandbServer
from tests.sweep.processes import ROOT, Command

SWEEP = ("train", "-m", *TINY, "logger=wandb", "anchors.k=1,3", "out=o")


@pytest.fixture
def server(monkeypatch):
    wandb.teardown()  # this process logs the summary, and would keep an earlier test's settings
    monkeypatch.setattr("ssd_lightning.runs.wandb_logger._unreachable", False)
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        yield server
        wandb.teardown()
        server.shutdown()


def epochs(history):
    return [row["epoch"] for row in history if "epoch" in row]


def test_each_variant_is_one_run_that_a_resume_continues(ssd, server):
    Path("fault").touch()
    faulty = ("matcher._target_=tests.faults.Faulty", "matcher.fault=die", "matcher.after=7")
    ssd(*SWEEP, *faulty, status=1)
    assert "wandb sync" not in ssd(*SWEEP, *faulty).out
    assert [(run["displayName"], run["groupName"]) for run in server.runs.values()] == [
        ("k=1", "o"),
        ("k=3", "o"),
        ("summary", "o"),
    ]
    for run, row in zip(server.runs, table("o/results.csv"), strict=False):
        assert epochs(server.history(run)) == [1, 2]
        assert metrics(Path("o") / row["run"]).items() <= server.summary(run).items()

    [view] = server.views  # the second command leaves it alone
    [runs] = json.loads(view["spec"])["section"]["runSets"]
    assert view["displayName"] == "o"
    assert runs["grouping"] == [{"section": "config", "name": "variant.value"}]
    for wanted in ("Parallel Coordinates Plot", "Scatter Plot", "config:swept.value.anchors_k", "train/loss"):
        assert wanted in view["spec"]
    config = json.loads(next(iter(server.runs.values()))["config"])
    assert (config["variant"]["value"][:5], config["swept"]["value"]["anchors_k"]) == ("k=1 #", 1)


@pytest.mark.parametrize(
    "when",
    [
        "during the run",
        *(pytest.param(when, marks=pytest.mark.slow) for when in ("from the start", "with nothing listening")),
    ],
)
def test_when_the_service_fails_training_goes_on_and_nothing_is_lost(ssd, server, when):
    server.down = lambda path: when == "from the start" or "file_stream" in path
    if when == "with nothing listening":
        server.shutdown()
        server.server_close()
    assert "wandb sync" in ssd(*SWEEP, "logger.patience=2").out
    for row in table("o/results.csv"):
        logged = offline_run(Path("o") / row["run"])
        assert epochs(logged.history) == [1, 2]
        assert metrics(Path("o") / row["run"]).items() <= logged.summary.items()


@pytest.mark.slow
@pytest.mark.parametrize("down", ["/", "file_stream"])
def test_a_single_run_exits_when_the_service_fails(ssd, server, down):
    server.down = lambda path: down in path
    command = Command("train", *TINY, "logger=wandb", "logger.patience=2", "out=o")
    assert "wandb sync" in command.communicate(timeout=90)[0]
    assert (command.returncode, epochs(offline_run(Path("o")).history)) == (0, [1, 2])


@pytest.mark.slow
def test_a_sweep_agent_drives_the_command(ssd, server):
    sweep = yaml.safe_load((ROOT / "experiments/search/wandb-sweep.yaml").read_text())
    sweep["command"] += [*TINY, "logger=wandb"]
    server.sweep = yaml.safe_dump(sweep)
    values = {"anchors.zoom": {"value": 2.5}, "matcher.threshold": {"value": 0.45}}
    server.commands = [{"type": "run", "run_id": "trial", "program": "", "args": values}]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["wandb", "agent", "--count", "1", "lab/ssd_lightning/s"], env=environment, check=True, timeout=120)
    [run] = Path("outputs").iterdir()
    assert yaml.safe_load((run / "config.yaml").read_text())["anchors"]["zoom"] == 2.5
    assert server.runs["trial"]["sweep"] == "s"
    assert server.summary("trial")[sweep["metric"]["name"]] == metrics(run)["val/voc07_map"]


def test_wandb_gets_no_pixels_and_no_paths(ssd, server, tmp_path):
    roots = [write_scenes(tmp_path / folder / "scenes", range(start, 10)) for start, folder in enumerate("ab")]
    ssd("train", "-m", *TINY, "logger=wandb", f"data.root={roots[0]},{roots[1]}", "out=o")
    sent = b"\n".join(server.bodies)
    assert b"conclusion/variants" in sent
    assert b"val/voc07_map" in sent
    assert b"examples/" not in sent
    assert b"\xff\xd8\xff" not in sent  # how a JPEG starts
    for private in (tmp_path.parent, ROOT, sys.prefix):
        assert str(private).encode() not in sent
    assert len({run["displayName"] for run in server.runs.values()}) == 3


@pytest.mark.parametrize(
    ("key", "entity", "message"),
    [
        ("1" * 40, "lab", "W&B refuses your API key"),
        ("short", "lab", "W&B refuses your API key"),
        (KEY, "lba", "no user or team named lba"),
        (KEY, "strangers", "check logger.entity"),
    ],
)
def test_a_bad_key_or_entity_is_named_before_training(ssd, server, monkeypatch, key, entity, message):
    monkeypatch.setenv("WANDB_API_KEY", key)
    assert message in ssd("train", *TINY, "logger=wandb", f"logger.entity={entity}", "out=o", status=2).err
    assert not Path("o/last.ckpt").exists()


def test_an_error_in_training_finishes_the_live_run(ssd, server):
    Path("fault").touch()
    faulty = ("matcher._target_=tests.faults.Faulty", "matcher.fault=error", "matcher.after=5")
    with pytest.raises(ZeroDivisionError):
        ssd("train", *TINY, "logger=wandb", *faulty, "out=o")
    assert server.exit_codes == {Run.read(Path("o")).tracking_id: 1}


def started(folder):
    folder.mkdir()
    run, logger = Run(folder, folder.name, "sweep", {}), WandbLogger()
    run.write_config(composed())
    logger.start(run)
    return run, logger


def test_a_failure_in_one_live_run_leaves_the_others_online(server, tmp_path):
    (broken, its_logger), (run, logger) = started(tmp_path / "a"), started(tmp_path / "b")
    its_logger.update(broken, [{"epoch": 1, (): "W&B takes only strings as keys"}])
    logger.finish(run, [{"epoch": 1}], RunResult("finished", {}, [], []))
    its_logger.close()
    assert server.exit_codes == {run.tracking_id: 0, broken.tracking_id: 1}
    assert epochs(server.history(run.tracking_id)) == [1]


def test_the_step_is_asked_for_once(server, tmp_path, monkeypatch):
    asked, step = [], wandb.Run.step
    monkeypatch.setattr(wandb.Run, "step", property(lambda live: asked.append(1) or step.fget(live)))
    run, logger = started(tmp_path / "a")
    history = [{"epoch": epoch} for epoch in range(4)]
    for length in range(4):
        logger.update(run, history[:length])
    logger.finish(run, history, RunResult("finished", {}, [], []))
    assert (len(asked), epochs(server.history(run.tracking_id))) == (1, [0, 1, 2, 3])


def await_three_stops(callback, trainer, module):
    """Holds the second epoch back until W&B has passed on the stops, which it learns of as it uploads the first."""
    [tracker] = (each for each in trainer.callbacks if hasattr(each, "loggers"))
    deadline = time.monotonic() + 60
    while trainer.current_epoch == 1 and sum(logger.stop_requested for logger in tracker.loggers.values()) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_stop_button_stops_that_variant_alone(ssd, server, monkeypatch):
    """Two trainings have two NMS settings each. One run of the first is stopped, and both runs of the second."""
    settings = (*TINY, "anchors.k=1,3", "nms.iou=0.4,0.6")
    server.stopped = {"k=1 iou=0.4", "k=3 iou=0.4", "k=3 iou=0.6"}
    with monkeypatch.context() as patch:
        patch.setattr("ssd_lightning.commands.train.Train.in_process", True)  # so that it trains in this process
        patch.setattr("ssd_lightning.training.callbacks.progress.ProgressFile.on_train_epoch_start", await_three_stops)
        patch.setitem(wandb.sdk.lib.run_stopping.RunStopChecker.__init__.__kwdefaults__, "poll_interval", 0.1)
        ssd("train", "-m", *settings, "logger=wandb", "out=o")
    rows = table("o/results.csv")
    assert [row["status"] for row in rows] == ["stopped", "finished", "stopped", "stopped"]
    assert set(server.exit_codes) == set(server.runs)
    ssd("train", *TINY, "anchors.k=1", "out=alone")
    assert_same(weights(Path("o") / rows[1]["run"]), weights("alone"))
    assert "Trainings: 0" in ssd("train", "-m", *settings, "out=o").out


@pytest.mark.slow
def test_the_stop_button_stops_a_training_on_several_ranks(ssd, server):
    server.stopped = {"o"}
    ssd(
        "train",
        *TINY,
        "logger=wandb",
        "trainer.devices=2",
        "trainer.max_epochs=5000",
        "trainer.check_val_every_n_epoch=2",
        "out=o",
    )
    assert Run.read(Path("o")).status == "stopped"
    assert list(server.exit_codes.values()) == [0]
    ssd("eval", "checkpoint=o", "out=scored")
