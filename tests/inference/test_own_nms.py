from pathlib import Path

import pytest
import torch
from torchvision.ops import box_iou

from ssd_lightning import Detector, UserError
from ssd_lightning.data.generated import generated_set
from ssd_lightning.model import NMS
from ssd_lightning.settings import component
from tests.helpers import metrics


class OnlyTriangles(NMS):
    def __call__(self, boxes, scores):
        return super().__call__(boxes, scores * torch.tensor([0, 0, 1]))


@component
class OtherDefaults(NMS):
    top: int = 2
    unused: str = "a setting of its own"


def test_a_detector_runs_the_users_own_nms(trained, recwarn):
    photo = generated_set() / "JPEGImages" / "val-000.jpg"
    assert len(set(Detector(trained / "onnx/detector.onnx", score=0.01)(photo).names)) > 1
    assert set(Detector(trained, score=0.01, _target_=f"{__name__}.OnlyTriangles")(photo).names) == {"triangle"}
    assert not [warning for warning in recwarn if "slower" in str(warning.message)]


def test_an_nms_with_its_own_algorithm_is_neither_exported_nor_run_in_an_exported_file(ssd, trained):
    own, file = f"{__name__}.OnlyTriangles", trained / "onnx/detector.onnx"
    for command in (["export", f"checkpoint={trained}"], ["eval", f"checkpoint={file}"]):
        assert "only the standard NMS" in ssd(*command, f"nms._target_={own}", f"out={command[0]}", status=2).err
    assert not Path("export").exists()
    with pytest.raises(UserError, match="only the standard NMS"):
        Detector(file, _target_=own)


def test_an_nms_that_only_adds_settings_is_exported(ssd, trained):
    ssd("export", f"checkpoint={trained}", f"nms._target_={__name__}.OtherDefaults", "nms.top=2", "out=o")
    assert Detector("o/detector.onnx").nms.top == 2


def test_a_detector_takes_a_choice_of_nms(trained):
    photo = generated_set() / "JPEGImages" / "val-000.jpg"
    options = {"bfloat16": False, "score": 0.001, "top": 3000}
    found = {name: Detector(trained, nms=name, **options)(photo) for name in ("agnostic", "greedy", "soft")}
    assert len(found["agnostic"]) < len(found["greedy"]) < len(found["soft"])
    boxes = found["agnostic"].boxes
    assert box_iou(boxes, boxes).triu(diagonal=1).max() < 0.451
    with pytest.raises(UserError, match="did you mean soft"):
        Detector(trained, nms="sotf")


def test_predict_and_export_take_a_choice_of_nms(ssd, trained):
    photo = generated_set() / "JPEGImages" / "val-000.jpg"
    ssd("export", f"checkpoint={trained}", "nms=agnostic", "out=onnx")
    options = f"source={photo}", "bfloat16=false", "nms.score=0.001"
    ssd("predict", f"checkpoint={trained}", "nms=agnostic", *options, "out=chosen")
    ssd("predict", "checkpoint=onnx/detector.onnx", *options, "out=exported")
    ssd("predict", f"checkpoint={trained}", *options, "out=greedy")
    assert metrics("exported")["detections"] == metrics("chosen")["detections"] < metrics("greedy")["detections"]


def test_an_exported_file_runs_only_the_nms_that_it_was_exported_with(trained):
    with pytest.raises(UserError, match="export that with nms=agnostic"):
        Detector(trained / "onnx/detector.onnx", nms="agnostic")
    with pytest.raises(UserError, match="SoftNMS has an algorithm of its own"):
        Detector(trained / "onnx/detector.onnx", nms="soft")
