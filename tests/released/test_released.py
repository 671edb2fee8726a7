"""Files that version 0.1.0 wrote give the results that it stored. README.md says how they were made."""

import json
from pathlib import Path

import pytest
import torch

from ssd_lightning import Detector
from tests.helpers import metrics, table, weights

FROZEN = "sweep/seed-0_k-1_0b2428d875f3"


def scores(folder):
    return {name: value for name, value in metrics(folder).items() if name.startswith(("val/map", "val/ap/"))}


def test_a_stored_sweep_is_reported_on(ssd):
    stored = {row["anchors.k"]: float(row["val/map"]) for row in table("sweep/results.csv") if row["val/map"]}
    ssd("report", "sweep")
    reported = {row["anchors.k"]: float(row["val/map"]) for row in table("sweep/variants.csv")}
    assert reported == stored == pytest.approx({"1": 0.21598, "2": 0.13639}, abs=1e-5)
    assert "0.216" in Path("sweep/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("checkpoint", "run"), [("run", "run"), ("detector.onnx", "run"), (FROZEN, FROZEN)])
def test_a_stored_detector_gets_its_stored_scores(ssd, checkpoint, run):
    ssd("eval", f"checkpoint={checkpoint}", "out=scored")
    assert scores("scored") == pytest.approx(scores(run), abs=1e-4)


@pytest.mark.parametrize("checkpoint", ["run", "detector.onnx"])
def test_a_stored_detector_gives_its_stored_detections(checkpoint):
    [stored] = json.loads(Path("detections.json").read_text())
    x, y, width, height = stored["bbox"]
    found = Detector(checkpoint, bfloat16=False)("shapes/images/00.jpg")
    assert [found.classes[label] for label in found.labels] == [stored["category"]]
    assert found.scores.tolist() == pytest.approx([stored["score"]], abs=1e-3)
    assert found.boxes[0].tolist() == pytest.approx([x, y, x + width, y + height], abs=0.05)


@pytest.mark.parametrize("run", ["run", FROZEN])
def test_a_stored_run_is_fine_tuned_from_its_weights(ssd, run):
    ssd("train", f"checkpoint={run}", "data.root=shapes", "optimizer.lr=1e-5", "trainer.max_epochs=1", "out=tuned")
    before, after = weights(run), weights("tuned")
    learned = [name for name in before if name.endswith((".weight", ".bias"))]
    assert learned
    for name in learned:
        torch.testing.assert_close(after[name], before[name], rtol=0, atol=1e-3)
    assert metrics("tuned")["val/map"] > 0.7 * metrics(run)["val/map"]
