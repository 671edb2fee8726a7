"""Other tools' results reach the right images and classes."""

import json

import pytest

from ssd_lightning import UserError
from ssd_lightning.data import Catalog
from ssd_lightning.data.detections import read_detections
from tests.helpers import metrics, voc_object, write_coco, write_image, write_voc

BOXES = {"cat": [10, 20, 20, 20], "dog": [50, 20, 40, 40]}
VAL_IDS = {"cat": 2, "dog": 1}  # the training file numbers them the other way round
IMAGES = range(1, 6)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The validation image with id N is the file p(N).jpg."""
    root = tmp_path_factory.mktemp("set")
    write_coco(root / "train/a.json", [9], [], {1: "cat", 2: "dog"})
    objects = [{"image_id": n, "category_id": VAL_IDS[name], "bbox": BOXES[name]} for n in IMAGES for name in BOXES]
    path = write_coco(root / "val/a.json", [], objects, {id_: name for name, id_ in VAL_IDS.items()})
    images = [{"id": n, "file_name": f"p{n}.jpg"} for n in IMAGES]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"images": images}))
    for n in IMAGES:
        write_image(root / f"val/p{n}.jpg", (100 + n, 80))
    return root


def results(fields):
    return [fields(n, name) | {"bbox": BOXES[name], "score": 1} for n in IMAGES for name in BOXES]


def read(root, tmp_path, content, **settings):
    (path := tmp_path / "results.json").write_text(json.dumps(content))
    catalog = Catalog(root, need_images=False, **settings)
    return read_detections(path, catalog, "val"), "\n".join(catalog.notes())


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (results(lambda n, name: {"image_id": float(n), "category_id": VAL_IDS[name]}), "the val split's own file"),
        (results(lambda n, name: {"image_id": f"p{n}", "category_name": name}), "ids were read as file names"),
        (results(lambda n, name: {"file_name": f"C:\\x\\P{n}.png", "category": name}), ""),
        (
            {
                "images": [{"id": 6 - n, "file_name": f"p{n}.jpg"} for n in IMAGES],
                "categories": [{"id": 3, "name": "cat"}, {"id": 2, "name": "dog"}],
                "annotations": results(lambda n, name: {"image_id": 6 - n, "category_id": VAL_IDS[name] + 1}),
            },
            "matched by file name, since their image ids are not the split's",
        ),
    ],
)
def test_forms_of_results(root, tmp_path, content, note):
    found, notes = read(root, tmp_path, content)
    assert (found.image.tolist(), found.labels.tolist()) == ([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], [0, 1] * 5)
    assert note in notes


def test_merged_and_dropped_classes_keep_their_stated_ids(root, tmp_path):
    content = results(lambda n, name: {"image_id": n, "category_id": VAL_IDS[name]})
    assert read(root, tmp_path, content, merge={"pet": ["cat", "dog"]})[0].labels.tolist() == [0] * 10
    assert read(root, tmp_path, content, drop=["cat"])[0].boxes[:, 0].tolist() == [50] * 5


def test_classes_that_are_numbered_differently_are_refused_and_not_scored_zero(root, tmp_path):
    with pytest.raises(UserError, match=r"cat on dog.*numbered differently"):
        read(root, tmp_path, results(lambda n, name: {"image_id": n, "category_id": 3 - VAL_IDS[name]}))


def test_an_image_of_the_same_name_in_another_folder_is_not_scored(root, tmp_path):
    content = results(lambda n, name: {"file_name": f"{'val' if n > 1 else 'other'}/p{n}.jpg", "category": name})
    found, notes = read(root, tmp_path, content)
    assert (found.image.unique().tolist(), "outside this split: 1 (other/p1.jpg)" in notes) == ([1, 2, 3, 4], True)


def test_results_are_scored_on_a_held_out_split(ssd, tmp_path):
    root = write_voc(tmp_path / "set", dict.fromkeys("abcde", voc_object((1, 1, 9, 9))), train="abcde")
    (tmp_path / "cat.txt").write_text(f"{Catalog(root).split('val')[0].id} 1 1 1 9 9")
    ssd("eval", "detections=cat.txt", "data.root=set", "out=o")
    assert metrics("o")["val/map"] == pytest.approx(1)
