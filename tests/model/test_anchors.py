import math

import pytest
import torch

from ssd_lightning import UserError
from ssd_lightning.boxes import iou, sizes
from ssd_lightning.config import build
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.records import pack
from ssd_lightning.model import Anchors, DefaultBoxes
from tests.helpers import composed


def preset(override):
    return build(composed(override)["anchors"], "anchors")


@pytest.mark.parametrize(
    ("override", "count"),
    [
        ("experiment=tutorial", 16),
        ("anchors=course", 189),
        ("experiment=mobilenet_v1", 1917),
        ("experiment=ssdlite320", 3234),
        ("experiment=ssd300", 8732),
        ("experiment=ssd512", 24564),
    ],
)
def test_presets_have_the_published_number_of_boxes(override, count):
    assert preset(override).boxes().shape == (count, 4)


@pytest.mark.parametrize(
    ("k", "ratios"),
    [
        (1, [1]),
        (2, [1, 1]),
        (3, [1, 2, 1 / 2]),
        (6, [1, 1, 2, 1 / 2, 3, 1 / 3]),
        (7, [1, 2, 1 / 2, 3, 1 / 3, 4, 1 / 4]),
    ],
)
def test_k_alone_decides_the_shapes(k, ratios):
    width, height = Anchors(grids=[8], k=k, zoom=2).shapes(0).T
    assert (width / height).tolist() == pytest.approx(ratios)
    larger = [math.sqrt(2) if k % 2 == 0 and box == 1 else 1 for box in range(k)]
    assert (width * height).sqrt().tolist() == pytest.approx([0.25 * factor for factor in larger])


def test_dropping_a_grid_leaves_the_others_as_they_were():
    assert Anchors(grids=[4, 2, 1], k=6).boxes()[:96].equal(Anchors(grids=[4], k=6).boxes())


def test_a_box_is_at_most_the_image():
    assert Anchors(grids=[1], k=1, zoom=3).boxes().tolist() == [[0, 0, 1, 1]]


def test_rows_and_columns_may_differ():
    assert Anchors(grids=[(1, 2)], k=1, zoom=1).boxes().tolist() == [[0, 0, 0.5, 1], [0.5, 0, 1, 1]]


def test_ssd300_starts_with_the_papers_sizes_in_pixels():
    boxes = preset("experiment=ssd300").boxes()[:2] * 300
    assert boxes[0].tolist() == pytest.approx([-11, -11, 19, 19], abs=1e-4)
    assert sizes(boxes[1]).tolist() == pytest.approx([math.sqrt(30 * 60)] * 2)


def test_mobilenets_first_grid_has_its_own_three_shapes():
    root = math.sqrt(2)
    expected = [0.1, 0.1, 0.2 * root, 0.2 / root, 0.2 / root, 0.2 * root]
    assert preset("experiment=mobilenet_v1").shapes(0).flatten().tolist() == pytest.approx(expected)


def test_border_boxes_are_kept_clipped_or_ignored():
    keep, clip, ignore = (DefaultBoxes(Anchors([4], k=1, zoom=2, border=how)) for how in ("keep", "clip", "ignore"))
    assert keep.boxes[0].tolist() == [-0.125, -0.125, 0.375, 0.375]
    assert clip.boxes[0].tolist() == [0, 0, 0.375, 0.375]
    assert keep.usable.all()
    assert ignore.usable.nonzero()[:, 0].tolist() == [5, 6, 9, 10]


def test_default_boxes_follow_the_device_but_not_the_precision():
    anchors = DefaultBoxes(Anchors())
    assert anchors.half().boxes.equal(Anchors().boxes())
    assert anchors.to("meta").boxes.device.type == "meta"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 0}, "k should be greater than 0, not 0"),
        ({"k": [4, 0, 4]}, "k should be greater than 0, not 0"),
        ({"k": [1, 2]}, "k should have an entry for each of the 3 grids"),
        ({"grids": [1, 2, 4]}, "grids should list the finest grid first"),
        ({"grids": []}, "grids should have at least 1 item"),
        ({"ratios": [1, 2]}, "ratios lists 2 boxes for a grid whose k is 4"),
        ({"zoom": float("nan")}, "zoom should be a finite number"),
        ({"grids": [5000]}, "limit of 1,000,000"),
    ],
)
def test_a_bad_spec_names_its_key(settings, message):
    with pytest.raises(UserError, match=message):
        Anchors(**settings)


@pytest.mark.parametrize(
    ("override", "threshold", "mean", "recall"),
    [("experiment=ssd300", 0.5, 0.6786, 0.935), ("experiment=tutorial", 0.4, 0.2334, 0.118)],
)
def test_coverage_of_voc2007_is_the_known_one(voc_labels, override, threshold, mean, recall):
    data = DetectionDataModule(voc_labels / "VOC2007", need_images=False)
    records, labels = data.catalog.split("trainval"), dict.fromkeys(data.classes, 0)
    objects = pack(records, range(len(records)), labels, torch.float32).learnable().normalized().boxes
    boxes = preset(override).boxes()
    best = torch.cat([iou(part[:, None], boxes).amax(dim=1) for part in objects.split(200)])
    assert (best.mean(), (best > threshold).float().mean()) == pytest.approx((mean, recall), abs=1e-3)
