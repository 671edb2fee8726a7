"""With a login, against a stand-in for the service."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
import yaml

from tests.helpers import TINY, metrics, table
from tests.runs.wandb_files import offline_run
from tests.runs.wandb_server import WandbServer
from tests.sweep.processes import ROOT, Command

SWEEP = ("train", "-m", *TINY, "logger=wandb", "anchors.k=1,3", "out=o")


@pytest.fixture
def server(monkeypatch):
    wandb.teardown()  # this process logs the summary, and would keep an earlier test's settings
    monkeypatch.setattr("ssd_lightning.runs.wandb_logger._unreachable", False)
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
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
        ("anchors.k=1", "o"),
        ("anchors.k=3", "o"),
        ("summary", "o"),
    ]
    for run, row in zip(server.runs, table("o/results.csv"), strict=False):
        assert epochs(server.history(run)) == [1, 2]
        assert metrics(Path("o") / row["run"]).items() <= server.summary(run).items()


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
