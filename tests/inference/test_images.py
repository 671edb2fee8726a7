import hashlib
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pillow_heif
import pytest
import torch
from PIL import Image
from torchvision.models import detection

from ssd_lightning import Detections, Detector, UserError, draw
from ssd_lightning.colours import colour
from ssd_lightning.data.generated import generated_set
from ssd_lightning.data.images import IMAGE_SUFFIXES, as_pixels
from ssd_lightning.pretrained import locate
from tests.helpers import metrics, quick_and_slow, serving, snapshot, write_coco, write_image


@pytest.fixture(scope="module")
def detector(trained):
    return Detector(trained / "onnx/detector.onnx", score=0.05)


@pytest.fixture
def photo():
    return generated_set() / "JPEGImages" / "val-000.jpg"


def test_predicted_and_exported_detections_score_as_the_run_does(ssd, trained):
    data = generated_set()
    said = ssd(
        "predict", f"checkpoint={trained}", f"source={data}", "nms.score=0.01", "bfloat16=false", "out=found"
    ).out
    assert said.endswith("frames a second\n")
    assert len(list(Path("found/annotated/JPEGImages").iterdir())) == metrics("found")["frames"] == 320
    ssd("eval", "detections=found/detections.json", f"data.root={data}", "out=json")
    ssd("eval", f"checkpoint={trained / 'onnx/detector.onnx'}", "out=onnx")
    assert metrics(trained)["val/voc07_map"] > 0.02
    for name in ("val/voc07_map", "val/map", "val/mar_100"):
        assert [metrics(out)[name] for out in ("json", "onnx")] == pytest.approx([metrics(trained)[name]] * 2, abs=1e-3)


def test_in_bfloat16_the_detections_differ_only_by_rounding(trained, detector, photo):
    exact, found = Detector(trained / "onnx/detector.onnx", bfloat16=False, score=0.05)(photo)[:3], detector(photo)
    assert torch.cdist(exact.boxes, found.boxes).amin(dim=1).max() < 2
    torch.testing.assert_close(found.scores[:3], exact.scores, atol=0.01, rtol=0)


def test_results_have_the_users_category_ids_and_are_read_back_by_file_name(ssd, trained, photo):
    content = torch.load(trained / "best.ckpt")
    torch.save(content | {"categories": {"x": 7, "y": 0, "z": 90}}, "own.ckpt")
    Path("set").mkdir()
    path = write_coco(Path("set/labels.json"), [], [], {7: "x", 0: "y", 90: "z"})
    shutil.copy(photo, "set/photo (1).jpg")
    ssd("predict", "checkpoint=own.ckpt", "source=set", "nms.score=0.01", "out=found")
    found = json.loads(Path("found/detections.json").read_text())
    assert {entry["category_id"] for entry in found} == {7, 0, 90}
    truth = {"images": [{"id": 5, "file_name": "photo (1).jpg"}], "annotations": [found[0] | {"image_id": 5}]}
    path.write_text(json.dumps(json.loads(path.read_text()) | truth))
    ssd("eval", "detections=found/detections.json", "data.root=set", "out=scored")
    assert metrics("scored")["val/map"] == pytest.approx(1)


@pytest.mark.parametrize("suffix", sorted(IMAGE_SUFFIXES))
def test_every_kind_of_file_that_counts_as_an_image_can_be_read(tmp_path, suffix):
    pillow_heif.register_heif_opener()  # to write one
    write_image(tmp_path / f"a{suffix}", size=(100, 80))
    assert as_pixels(tmp_path / f"a{suffix}").shape == (80, 100, 3)


def test_an_unreadable_file_is_named_and_the_rest_are_done(ssd, trained):
    for name in ("a.JPG", "sub/a.png", "b.gif"):
        write_image(Path("in") / name)
    Path("in/bad.jpg").write_bytes(b"")
    before = snapshot("in")
    for _ in range(2):  # its own copies are no input the second time
        assert (
            "bad.jpg" in ssd("predict", f"checkpoint={trained}/onnx/detector.onnx", "source=in", "out=in", status=1).err
        )
        assert metrics("in")["frames"] == 3
    assert before.items() <= snapshot("in").items()
    assert "would replace source" in ssd("predict", "source=in/annotated", "out=in", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict", "needs a source"),
        ("predict source=nowhere", "does not exist"),
        ("predict sorce=a.jpg", "did you mean source?"),
        ("predict source=a.jpg checkpoint=vco", "one of voc, voc_mobile, ssd300_coco"),
        ("predict source=a.jpg checkpoint=half.ckpt", "is damaged"),
        ("predict source=a.jpg checkpoint=half.onnx", "is damaged"),
        ("predict source=a.jpg checkpoint=foreign.pth", "is not a detector of ours"),
        ("predict source=a.jpg checkpoint={run} nms.score=2", "nms.score should be"),
        ("predict source=a.jpg checkpoint={run} device=toaster", "is not available"),
        ("predict source=a.jpg out={run}", "choose another out"),
        ("predict source=half.ckpt checkpoint={run}/onnx/detector.onnx", "as an image or a video"),
        ("export checkpoint=half.onnx", "is exported"),
        ("eval checkpoint={run}/onnx/detector.onnx data.size=32", "is fixed"),
    ],
)
def test_mistakes(ssd, trained, arguments, message):
    write_image(Path("a.jpg"))
    Path("half.ckpt").write_bytes((trained / "best.ckpt").read_bytes()[:9000])
    Path("half.onnx").write_bytes((trained / "onnx/detector.onnx").read_bytes()[:9000])
    torch.save({"weight": torch.ones(1)}, "foreign.pth")
    assert message in ssd(*arguments.format(run=trained).split(), status=2).err


def test_every_form_of_an_image_gives_the_same_detections(detector, photo, tmp_path):
    image, exif = Image.open(photo), Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(turned := tmp_path / "turned.png", exif=exif)
    image.save(plain := tmp_path / "plain.png")
    array, expected = np.array(image), detector(plain)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    forms = [str(plain), turned, Image.open(turned), image.convert("RGBA"), array, array / 255, tensor, tensor / 255]
    assert len(expected) > 3
    for found in [*detector(forms), *detector(torch.stack([tensor, tensor]))]:
        torch.testing.assert_close(found.boxes, expected.boxes)
    for wrong in (array.astype(float), array.transpose(2, 0, 1), torch.from_numpy(array)):
        with pytest.raises(UserError, match=r"ambiguous|not an image"):
            detector(wrong)


def test_filtering():
    found = Detections(
        torch.zeros(3, 4), torch.tensor([0.9, 0.5, 0.2]), torch.tensor([1, 0, 1]), torch.zeros(3), classes=("a", "b")
    )
    assert (found.filter(0.5).names, found.filter(classes="b").scores.tolist()) == (
        ["b", "a"],
        pytest.approx([0.9, 0.2]),
    )
    with pytest.raises(UserError, match="not a class"):
        found.filter(classes=["c"])


@pytest.mark.parametrize("side", [8, 200, 4000])
def test_a_box_is_drawn_in_its_colour_with_a_label_that_grows_with_the_image(side):
    box = torch.tensor([[0.25, 0.5, 0.75, 1]]) * side
    drawn = np.array(
        draw(np.zeros((side, side), np.uint8), Detections(box, torch.ones(1), torch.tensor([2]), torch.zeros(1)))
    )
    assert drawn.any()
    if side > 8:
        assert tuple(drawn[3 * side // 4, side // 4]) == colour(2)
        assert drawn[: side // 2].any(axis=(1, 2)).sum() >= max(12, side // 50)


def test_the_onnx_file_stands_alone_with_any_batch_and_with_nothing_found(trained, photo):
    file = trained / "onnx/detector.onnx"
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == ["ellipse", "rectangle", "triangle"]
    image = np.array(Image.open(photo).resize((64, 64)))
    boxes, _, _, places = session.run(None, {"images": np.stack([image] * 5)})
    assert set(places) == set(range(5))
    np.testing.assert_allclose(boxes[places == 4], session.run(None, {"images": image[None]})[0], atol=1e-5)
    assert [len(Detector(source, score=1.0)(photo).filter(0.5)) for source in (file, trained)] == [0, 0]


def test_an_export_that_differs_from_torch_is_refused(ssd, trained, monkeypatch):
    monkeypatch.setattr(
        "ssd_lightning.inference.export._FloatDefaultBoxes.boxes", property(lambda self: self._boxes + 0.1)
    )
    assert "does not give torch's results" in ssd("export", f"checkpoint={trained}", "out=o", status=2).err
    assert not Path("o").exists()


@pytest.mark.parametrize(
    "preset",
    [
        "tutorial",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("null", "fast", "ssd300", "ssd512", "mobilenet_v1", "ssdlite320")
        ),
    ],
)
def test_every_preset_exports(ssd, preset):
    one_step = "trainer.max_steps=1", "trainer.limit_val_batches=1", "data.batch_size=2", "backbone.pretrained=false"
    ssd("train", *[f"experiment={preset}"] * (preset != "null"), *one_step, "logger=csv", "out=run")
    assert "gives torch's results" in ssd("export", "checkpoint=run", "out=o").out


def test_torchvisions_coco_weights_come_by_name_with_cocos_classes(monkeypatch, photo):
    model, file = detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None), io.BytesIO()
    torch.save(model.state_dict(), file)
    name = f"ssdlite-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.pth"
    with serving({name: file.getvalue(), "ssdlite-00000000.pth": b"other"}) as (address, requests):
        published = SimpleNamespace(url=f"{address}/ssdlite-00000000.pth")
        monkeypatch.setattr(detection, "SSDLite320_MobileNet_V3_Large_Weights", SimpleNamespace(COCO_V1=published))
        with pytest.raises(UserError, match="cannot be fetched"):
            Detector("ssdlite320_coco")
        published.url = f"{address}/{name}"
        categories = Detector("ssdlite320_coco").categories
    assert (categories["person"], categories["stop sign"], categories["toothbrush"], len(requests)) == (1, 13, 90, 2)


@pytest.mark.parametrize("name", quick_and_slow(["voc", "voc_mobile"], lambda name: name == "voc_mobile"))
def test_a_shipped_detector_finds_the_known_objects_of_a_photograph(voc_mini, name):
    from ssd_lightning.boxes import iou
    from ssd_lightning.data import Catalog

    records, detector, hits = Catalog(voc_mini).split("test")[:4], Detector(name), []
    for record, found in zip(records, detector([record.image for record in records]), strict=True):
        for box, kind in zip(*((easy := record.select_objects(~record.difficult)).boxes, easy.names), strict=True):
            hits.append(bool((iou(found.filter(classes=kind).boxes, torch.tensor(box)[None].float()) > 0.5).any()))
    assert np.mean(hits) >= 0.6


@pytest.mark.slow
def test_the_shipped_detector_scores_the_same_exported(ssd, voc_mini):
    ssd("export", "out=o")
    ssd("eval", "checkpoint=o/detector.onnx", f"data.root={voc_mini}", "split=test", "out=onnx")
    ssd("eval", "checkpoint=voc", f"data.root={voc_mini}", "split=test", "trainer.precision=32", "out=torch")
    scores = [metrics(out)["test/voc07_map"] for out in ("onnx", "torch")]
    print(scores)
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert scores[0] > 0.75


def test_the_real_time_detector_is_small_and_holds_its_backbone():
    file = locate("voc_mobile")
    assert file.stat().st_size <= 12e6
    assert isinstance(torch.load(file, weights_only=True)["backbone"], dict)


def test_python_loads_no_hydra_lightning_or_telemetry(trained, photo):
    code = f"import sys, ssd_lightning as s; s.Detector({str(trained)!r})({str(photo)!r}); print(*sys.modules)"
    assert not {"hydra", "pytorch_lightning", "openvino_telemetry", "openvino.tools.ovc"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
