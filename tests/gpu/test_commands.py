"""A sweep, its kill and resume, and prediction, as a user runs them on a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from ssd_lightning.data.generated import generated_set
from tests.helpers import TINY, assert_same_sweeps, metrics, table
from tests.sweep.processes import ROOT, Command, wait_until

SMALL = [*(text for text in TINY if "limit" not in text), "data.workers=1", "trainer.max_epochs=6"]


@pytest.mark.parametrize("graphs", ["true", "false"])
@pytest.mark.parametrize("frozen", ["true", "false"])
def test_a_sweep_that_is_killed_and_resumed_ends_as_an_undisturbed_one(device, tmp_path, frozen, graphs):
    if device == "cpu" and graphs == "true":
        pytest.skip("needs a CUDA GPU")
    sweep = ("train", "-m", *SMALL, "anchors.k=1,4", "seed=0,1", f"backbone.frozen={frozen}")
    sweep += (f"trainer.accelerator={device}", f"cuda_graphs={graphs}")
    whole, killed = (Command(*sweep, f"out={tmp_path / name}") for name in ("whole", "resumed"))
    wait_until(lambda: any(tmp_path.glob("resumed/groups/*/last.ckpt")) or killed.poll() is not None)
    killed.kill()
    wait_until(lambda: not killed.descendants())
    for command in (whole, Command(*sweep, f"out={tmp_path / 'resumed'}")):
        assert command.wait() == 0, command.stdout.read() + "".join(map(Path.read_text, tmp_path.rglob("worker.log")))
    assert len(table(tmp_path / "whole/results.csv")) == 4
    assert_same_sweeps(tmp_path / "whole", tmp_path / "resumed")


def test_training_scoring_and_prediction_need_no_library_for_cpus_or_video(cuda, tmp_path):
    run, images = tmp_path / "run", generated_set() / "JPEGImages"
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "av", "openvino"]))  # importing them now raises
from ssd_lightning.cli.main import run
assert run({["train", *SMALL, f"out={run}"]}) == 0
assert run({["eval", f"checkpoint={run}", f"out={tmp_path / 'scored'}"]}) == 0
assert run({["predict", f"checkpoint={run}", f"source={images}", "nms.score=0.05", f"out={tmp_path / 'seen'}"]}) == 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    assert metrics(tmp_path / "scored")["val/voc07_map"] == metrics(run)["val/voc07_map"] > 0
    assert metrics(tmp_path / "seen")["frames"] == 320 < metrics(tmp_path / "seen")["detections"]
