import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ssd_lightning.evaluation import COCOMetric, Scorer, VOCMetric
from ssd_lightning.evaluation.bootstrap import bootstrap_scores
from ssd_lightning.evaluation.coco import COCO_METRICS
from ssd_lightning.evaluation.diagnosis import diagnose
from tests.helpers import detections, metrics, table, targets, voc_object, write_coco, write_voc

A, B, FAR = (0, 0, 10, 10), (20, 20, 40, 40), (60, 60, 70, 70)
VOC2007 = {
    "aeroplane": (0.683786, 0.697938), "bicycle": (0.791367, 0.818827), "bird": (0.613071, 0.625102),
    "boat": (0.563161, 0.571421), "bottle": (0.349211, 0.335787), "bus": (0.774230, 0.796556),
    "car": (0.730457, 0.755935), "cat": (0.836068, 0.868764), "chair": (0.515418, 0.516152),
    "cow": (0.625011, 0.634147), "diningtable": (0.706006, 0.726952), "dog": (0.784925, 0.813488),
    "horse": (0.822183, 0.852339), "motorbike": (0.793578, 0.828750), "person": (0, 0),
    "pottedplant": (0.408476, 0.394489), "sheep": (0.607330, 0.613196), "sofa": (0.758656, 0.785947),
    "train": (0.827099, 0.857725), "tvmonitor": (0.645990, 0.661668),
}  # fmt: skip
COCO_EVAL = [
    0.503647, 0.696973, 0.571667, 0.593252, 0.557991, 0.489363,
    0.386813, 0.593680, 0.595353, 0.654764, 0.603130, 0.553744,
]  # fmt: skip


def score(*batches, metric=None):
    metric = Scorer(["a", "b"], "voc") if metric is None else metric
    for batch in batches:
        metric.update(*batch)
    return {name: float(value) for name, value in metric.compute().items()}


def test_voc_average_precision_by_hand():
    figures = score((detections([(*A, 0, 0.9), (*FAR, 0, 0.8), (*B, 0, 0.7)]), targets([(*A, 0), (*B, 0)])))
    assert figures["voc_map"] == pytest.approx((1 + 2 / 3) / 2)
    assert figures["voc07_map"] == pytest.approx((6 + 5 * 2 / 3) / 11)


def test_a_detection_whose_best_object_is_taken_has_no_second_choice():
    objects = targets([(*A, 0), (0, 0, 10, 12, 0)])
    assert score((detections([(*A, 0, 0.9), (*A, 0, 0.8)]), objects))["voc_map"] == 0.5


def test_an_iou_of_exactly_a_half_is_a_hit():
    assert score((detections([(0, 0, 10, 5, 0, 0.9)]), targets([(*A, 0)])))["voc_map"] == 1


@pytest.mark.parametrize("flag", ["difficult", "crowd"])
@pytest.mark.parametrize("found", [[], [(*B, 0, 0.9), (*B, 0, 0.8)]], ids=["missed", "found"])
def test_difficult_objects_and_crowds_are_neither_a_hit_nor_a_miss(flag, found):
    figures = score((detections([*found, (*A, 0, 0.5)]), targets([(*A, 0), (*B, 0)], **{flag: [1]})))
    assert (figures["voc07_map"], figures["map"]) == pytest.approx((1, 1))


@pytest.mark.parametrize("scoring", ["voc", "coco"])
def test_a_class_with_no_objects_is_left_out(scoring):
    batch = detections([(*A, 0, 0.5), (*B, 1, 0.9)]), targets([(*A, 0)])
    figures = score(batch, metric=Scorer(["a", "b"], scoring))
    assert list(figures.values()) == pytest.approx([1] * len(figures))
    assert {name.partition("/")[2] for name in figures} == {"", "a"}


@pytest.mark.parametrize("objects", [[(*A, 0)], []])
def test_no_detections_score_zero(objects):
    figures = score((detections([]), targets(objects)))
    assert {"voc07_map", "map"} <= set(figures)
    assert set(figures.values()) == {0}


def test_an_image_seen_twice_counts_once():
    good, bad, objects = [(*A, 0, 0.5)], [(*FAR, 0, 0.9)], [(*A, 0)]
    once = score((detections(good, bad), targets(objects, objects)))
    padded = (detections(bad), targets(objects, ids=[1])), (detections(good, bad), targets(objects, objects))
    assert score(*padded) == once


def pycocotools_evaluation(found, objects, caps=(1, 10, 100)):
    def entries(source, **columns):
        xywh = torch.cat([source.boxes[:, :2], source.boxes[:, 2:] - source.boxes[:, :2]], dim=1)
        columns |= {"image_id": source.image, "category_id": source.labels, "bbox": xywh}
        return [{"id": i + 1} | {key: value[i].tolist() for key, value in columns.items()} for i in range(len(xywh))]

    truth, images = COCO(), [{"id": i} for i in range(len(objects))]
    truth.dataset = {"info": {}, "images": images, "categories": [{"id": 0}, {"id": 1}]}
    truth.dataset["annotations"] = entries(objects, area=objects.area, iscrowd=objects.crowd)
    truth.createIndex()
    oracle = COCOeval(truth, truth.loadRes(entries(found, score=found.scores)), "bbox")
    oracle.params.maxDets = list(caps)
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    return oracle


def lattice(count, classes=1):
    """Objects that do not touch."""
    return [(10 * (i % 25), 10 * (i // 25), 10 * (i % 25) + 8, 10 * (i // 25) + 8, i % classes) for i in range(count)]


@pytest.mark.parametrize("seed", range(3))
def test_coco_figures_equal_pycocotools(seed):
    rng = np.random.default_rng(seed)
    start, size = rng.uniform(0, 100, (8, 6, 2)), rng.uniform(5, 150, (8, 6, 2))
    objects = np.concatenate([start, start + size, rng.integers(2, size=(8, 6, 1))], axis=2)
    noise = np.concatenate([rng.normal(0, 0.08, (8, 12, 4)) * np.tile(size, (1, 2, 2)), np.zeros((8, 12, 1))], axis=2)
    found = np.concatenate([np.tile(objects, (1, 2, 1)) + noise, rng.random((8, 12, 1))], axis=2)
    found, objects = detections(*found.tolist()), targets(*objects.tolist(), crowd=[3, 17])
    oracle = pycocotools_evaluation(found, objects)
    figures = score((found, objects), metric=COCOMetric(["a", "b"]))
    assert [figures.get(name, -1) for name in COCO_METRICS] == pytest.approx(oracle.stats, abs=1e-6)


@pytest.mark.parametrize(("found", "expected"), [(500, 1), (100, 21 / 101)])
def test_all_of_500_objects_in_an_image_can_be_found(found, expected):
    objects = targets(lattice(500))
    perfect = detections([(*box, 0.9) for box in lattice(found)])
    figures = score((perfect, objects), metric=Scorer(["a"], "coco"))
    assert [figures[name] for name in ("map", "map_50", "map_small", "ap/a")] == pytest.approx([expected] * 4)
    assert (figures["mar_100"], figures["mar_1000"]) == pytest.approx((0.2, found / 500))
    assert figures["max_detections"] == 1000
    for name in ("map", "mar_100", "mar_small"):
        assert bootstrap_scores(name, perfect, objects, ["a"], np.ones((1, 1))) == pytest.approx([figures[name]])
    assert diagnose(perfect, objects, ["a"], "coco")[0]["counts"]["missed"] == 500 - found


@pytest.mark.parametrize(("classes", "cap"), [(2, 100), (1, 300)])
def test_the_cap_is_cocos_until_one_class_of_an_image_passes_it(classes, cap):
    rng, boxes = np.random.default_rng(0), lattice(120, classes)
    tries = [(*(np.array(box[:4]) + rng.normal(0, 0.7, 4)), box[4], rng.random()) for box in boxes * 3]
    found, objects = detections(tries), targets(boxes)
    figures = score((found, objects), metric=COCOMetric(["a", "b"]))
    oracle = pycocotools_evaluation(found, objects, caps=(1, 100, cap))
    precision = oracle.eval["precision"][:, :, :classes, 0, -1]
    assert figures["map"] == pytest.approx(precision.mean())
    assert (figures["mar_100"], figures[f"mar_{cap}"]) == pytest.approx(oracle.stats[7:9])
    assert figures.get("max_detections") == (None if cap == 100 else cap)


def test_a_metric_starts_again_after_a_reset():
    metric = VOCMetric(["a"])
    assert score((detections([]), targets([(*A, 0)])), metric=metric)["voc_map"] == 0
    metric.reset()
    assert score((detections([(*A, 0, 1)]), targets([(*A, 0)])), metric=metric)["voc_map"] == 1


def test_a_real_detector_gets_the_devkits_figures(ssd, voc_labels):
    ssd("eval", f"detections={voc_labels}/detections", f"data.root={voc_labels}/VOC2007", "split=test", "out=o")
    figures = metrics("o")
    for name, expected in VOC2007.items():
        assert (figures[f"test/voc07_ap/{name}"], figures[f"test/voc_ap/{name}"]) == pytest.approx(expected, abs=1e-6)
    assert figures["test/voc07_map"] == pytest.approx(sum(ap for ap, _ in VOC2007.values()) / 20, abs=1e-6)


@pytest.mark.parametrize("root", ["coco-eval/ground-truth.json", "coco-eval"])
def test_a_real_detector_gets_pycocotools_figures(ssd, real, root):
    ssd("eval", f"detections={real}/coco-eval/detections.json", f"data.root={real / root}", "out=o")
    assert [metrics("o")[f"val/{name}"] for name in COCO_METRICS] == pytest.approx(COCO_EVAL, abs=1e-6)


def test_saved_detections_use_the_users_ids(ssd, tmp_path):
    objects = [{"image_id": "x", "category_id": 0, "bbox": A}, {"image_id": "y", "category_id": 7, "bbox": A}]
    write_coco(tmp_path / "set" / "labels.json", ["x", "y"], objects, {0: "zero", 7: "=1+1"})
    for name, found in (("one", objects[:1]), ("none", [])):
        (tmp_path / f"{name}.json").write_text(json.dumps([entry | {"score": 1} for entry in found]))
    ssd("eval", "-m", "detections=one.json,none.json", "data.root=set/labels.json", "out=o")
    rows = table("o/results.csv")
    assert [(float(row["val/ap/zero"]), float(row["val/ap/=1+1"])) for row in rows] == [pytest.approx((1, 0)), (0, 0)]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("det_cat.txt", "zzz 0.9 1 1 9 9", "names images outside this split (zzz)"),
        ("det_cat.txt", "a 0.9 1 1 9", "should have lines of"),
        ("det_cat.txt", "a nan 1 1 9 9", "not a number"),
        ("det_cow.txt", "a 0.9 1 1 9 9", "does not end in a class"),
        ("d.json", '[{"image_id": "a", "category_id": 5, "bbox": [1, 1, 2, 2], "score": 1}]', "categories that"),
        ("d.json", '{"images": []}', "should be a list of"),
        ("d.json", '[{"image_id"', "cannot be read as JSON"),
    ],
)
def test_bad_detections_are_named_before_anything_is_written(ssd, tmp_path, file, content, message):
    write_voc(tmp_path / "voc", {"a": voc_object((1, 1, 9, 9))})
    (tmp_path / file).write_text(content)
    error = ssd("eval", f"detections={file}", "data.root=voc", "out=o", status=2).err
    assert file in error
    assert message in error
    assert not (tmp_path / "o").exists()
