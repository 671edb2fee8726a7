"""Any metric comes out of a run's stored detections as it does from the detector."""

import numpy as np
import pytest
import torch

from ssd_lightning.errors import UserError
from ssd_lightning.evaluation import Scorer
from ssd_lightning.evaluation.bootstrap import score_with_resamples
from ssd_lightning.evaluation.coco import error_costs
from ssd_lightning.evaluation.diagnosis import diagnose
from ssd_lightning.evaluation.metric_spec import MetricSpec
from ssd_lightning.evaluation.stored import read_detections, save_detections
from ssd_lightning.structures import Detections, Targets
from tests.evaluation.simulated import CLASSES, detect, split


def one_image(objects, detections, side=1000):
    """Objects are (box, label), and detections (box, label, score)."""
    boxes = torch.tensor([box for box, _ in objects], dtype=torch.float32)
    flags = torch.zeros(len(objects), dtype=torch.bool)
    targets = Targets(
        *(boxes, torch.tensor([label for _, label in objects]), flags.long(), flags, flags),
        *((boxes[:, 2:] - boxes[:, :2]).prod(dim=1), torch.tensor([0]), torch.tensor([[side, side]]), len(objects)),
    )
    found, labels, scores = map(torch.tensor, zip(*detections, strict=True))
    return Detections(found.float(), scores, labels, torch.zeros_like(labels)), targets


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_storing_changes_no_metric(tmp_path, dtype):
    objects, hardness = split(60, seed=1)
    found = detect(objects, hardness, 1, np.random.default_rng(0))
    found.boxes, found.scores = found.boxes.to(dtype), found.scores.to(dtype).round(decimals=2)  # which gives ties
    save_detections(tmp_path / "stored.npz", found, objects)
    stored = read_detections(tmp_path / "stored.npz")
    assert 0 < (stored.boxes == stored.boxes.round()).all(dim=1).sum() < len(found)
    expected = Scorer(CLASSES, "voc").score(found, objects) | Scorer(CLASSES, "coco").score(found, objects)
    assert len(expected) > 20
    for name, value in expected.items():
        assert score_with_resamples(name, stored, objects, CLASSES)[0] == pytest.approx(value, abs=1e-12), name


def test_no_detections_are_stored_and_a_damaged_file_is_named(tmp_path):
    objects, hardness = split(5, seed=1)
    path = tmp_path / "stored.npz"
    save_detections(path, detect(objects, hardness, 1, np.random.default_rng(0))[:0], objects)
    assert score_with_resamples("map", read_detections(path), objects, CLASSES)[0] == 0
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=r"stored\.npz is damaged"):
        read_detections(path)


def test_thirds_separate_objects_that_are_all_large_by_cocos_rule():
    boxes = [[0, 0, 100, 100], [200, 0, 350, 150], [500, 0, 700, 200]]
    found, objects = one_image([(box, 0) for box in boxes], [(boxes[1], 0, 0.9), (boxes[2], 0, 0.8)])
    scores = {
        size: score_with_resamples(f"mar_{size}", found, objects, ["a"])[0]
        for size in ("small_third", "middle_third", "large_third", "large", "small")
    }
    assert list(scores.values()) == pytest.approx([0, 1, 1, 2 / 3, np.nan], nan_ok=True)


def test_the_confusion_matrix_and_the_cost_of_a_wrong_class():
    cat, dog, other_dog = [0, 0, 100, 100], [200, 0, 300, 100], [400, 0, 500, 100]
    found, objects = one_image(
        [(cat, 0), (dog, 1), (other_dog, 1)], [(dog, 0, 0.9), ([0, 500, 50, 550], 1, 0.8), (cat, 0, 0.7)]
    )
    diagnosis, _, _ = diagnose(found, objects, ["cat", "dog"], "coco")
    assert diagnosis["confusion"] == [("cat", "cat", 1), ("dog", "cat", 1), ("dog", "", 2), ("", "dog", 1)]
    assert diagnosis["errors_by_image"] == [4]
    # Calling the first dog a dog takes the cats' AP from 0.5 to 1, and the dogs' from 0 to 51 of 101 recall levels.
    assert error_costs(found, objects, ["cat", "dog"])["class"] == pytest.approx((0.5 + 51 / 101) / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *(("map", "AP"), ("map_75", "AP75"), ("mar_10", "AR10"), ("voc07_map", "mAP (VOC07)")),
        *(("ap_small_third/a/b", "AP, small third, a/b"), ("voc_ap/dog", "AP (VOC), dog")),
        *((name, None) for name in ("loss", "ap", "map/dog", "map_60", "mar", "mar_0", "voc07_map_75", "voc_mar")),
    ],
)
def test_a_metrics_name_is_parsed_or_refused(name, label):
    spec = MetricSpec.parse(name)
    assert (spec and spec.label) == label


def test_scoring_a_few_classes_at_a_time_changes_nothing(monkeypatch):
    objects, hardness = split(30, seed=2)
    found = detect(objects, hardness, 1, np.random.default_rng(0))
    expected = Scorer([*CLASSES, "unseen"], "coco").score(found, objects)
    monkeypatch.setattr("ssd_lightning.evaluation.coco._CLASSES_AT_ONCE", 1)
    assert Scorer([*CLASSES, "unseen"], "coco").score(found, objects) == pytest.approx(expected, abs=1e-12)
    monkeypatch.setattr("ssd_lightning.evaluation.coco._GROUPS_AT_ONCE", 7)
    assert score_with_resamples("map", found, objects, CLASSES)[0] == pytest.approx(expected["map"], abs=1e-12)
