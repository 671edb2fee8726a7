"""Sweeps from Python, and under Hydra's own launchers."""

import subprocess
import sys
from pathlib import Path

import pytest

from ssd_lightning import UserError, load_sweep, run_sweep
from ssd_lightning.composition.composer import Composer
from ssd_lightning.training import SSDMatcher
from tests.helpers import TINY, assert_same_sweeps, table

SCRIPT = """
import gc, logging, os, signal, warnings
import hydra, pytorch_lightning
import ssd_lightning, ssd_lightning.commands.train, ssd_lightning.report.page

def state():
    lightning = logging.getLogger("pytorch_lightning").level
    handler = signal.getsignal(signal.SIGTERM)
    return list(warnings.filters), lightning, handler, gc.get_freeze_count(), os.getcwd(), hydra.compose()

print("started")
hydra.initialize(version_base=None)
before = state()
study = ssd_lightning.run_sweep({overrides}, out="python")
assert state() == before
assert sorted(study.table()["anchors.k"]) == [1, 4]
assert study.best.detector(trust=True).categories
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_gets_the_commands_sweep_and_keeps_its_process_as_it_was(ssd):
    Path("my_matcher.py").write_text("from ssd_lightning.training import SSDMatcher\nclass Mine(SSDMatcher): pass")
    overrides = [*TINY, "anchors.k=1,4"]
    script = Path("scripts/sweep.py")
    script.parent.mkdir()
    script.write_text(SCRIPT.format(overrides=[*overrides, "matcher._target_=my_matcher.Mine"]))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("started") == 1
    assert not any("started" in log.read_text() for log in Path().rglob("worker.log"))
    ssd("train", "-m", *overrides, "out=command")
    scores = [load_sweep(name).table()["val/voc07_map"].tolist() for name in ("python", "command")]
    assert scores[0] == scores[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["anchors.kk=1,4"], "did you mean anchors.k?"),
        (["anchors.k=1,0"], "anchors.k should be greater than 0"),
        ("anchors.k=1,4 seed=0", r"write \['anchors.k=1,4', 'seed=0'\]"),
        ([*TINY, "dry_run=true"], "leaves no study"),
        (["matcher._target_=__main__.Mine"], "move it to its own file"),
    ],
)
def test_a_mistake_raises_and_writes_nothing(tmp_path, monkeypatch, overrides, message):
    monkeypatch.setattr(sys.modules["__main__"], "Mine", SSDMatcher, raising=False)
    with pytest.raises(UserError, match=message):
        run_sweep(overrides, tmp_path / "o")
    assert not (tmp_path / "o").exists()


def test_out_may_be_null_or_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Composer("train", ["out=null"]).out.parent.name == "outputs"
    assert Composer("train", ["out=~/a ${b}"]).setting("hydra.sweep.dir") == f"{tmp_path}/a ${{b}}"


def test_a_folder_that_is_no_sweep_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not the folder of a sweep"):
        load_sweep(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_that_pickles_its_jobs_gives_our_launchers_results(ssd, launcher):
    sweep = ("train", "-m", *TINY, "anchors.k=1,4")
    ssd(*sweep, "out=ours")
    ssd(*sweep, f"hydra/launcher={launcher}", "out=theirs")
    assert [row["status"] for row in table("theirs/results.csv")] == ["finished"] * 2
    assert_same_sweeps("ours", "theirs")
