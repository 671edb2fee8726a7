"""Whatever looks like an object in a label file is read, or is counted and named."""

import json
import os
import subprocess
import sys

import pytest

from ssd_lightning import UserError
from ssd_lightning.commands.labels import require_objects
from ssd_lightning.data import Catalog
from tests.helpers import voc_object, write_coco, write_image, write_voc

BOX = [10, 20, 50, 60]
CAT = voc_object((11, 21, 50, 60))
ANNOTATION = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 40, 40]}
NO_BOX = "Objects dropped, because they have no box, polygon or mask of finite numbers: {}"


def notes(catalog):
    return "\n".join(catalog.notes())


def with_images(path, images):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"images": images}))
    return path


@pytest.mark.parametrize(
    ("content", "boxes"),
    [
        (CAT.replace("</object>", voc_object((2, 2, 9, 9)).partition("</name>")[2]), [BOX, [1, 1, 9, 9]]),
        (f"<objects>{CAT}</objects>" + CAT.replace("object", "Object"), [BOX, BOX]),
        ("<polygon><x1>11</x1><y1>21</y1><x2>50</x2><y2>30</y2><x3>20</x3><y3>60</y3></polygon>", [BOX]),
        ("<polygon><pt><x>11</x><y>21</y></pt><pt><x>50</x><y>60</y></pt></polygon>", [BOX]),
        (
            "<robndbox><cx>30</cx><cy>40</cy><w>40</w><h>10</h><angle>1.5707963268</angle></robndbox>",
            [[25, 20, 35, 60]],
        ),
        (
            voc_object(
                (11, 36, 50, 45),
                extra="<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>",
            ),
            [[25, 20, 35, 60]],
        ),
    ],
    ids=["two-boxes", "nested", "polygon", "points", "rolabelimg", "cvat-rotation"],
)
def test_voc_shapes(tmp_path, content, boxes):
    content = content if "<name>" in content else f"<object><name>cat</name>{content}</object>"
    assert Catalog(write_voc(tmp_path, {"a": content})).whole.boxes.round(6).tolist() == boxes


def test_voc_objects_without_a_box_are_counted_and_named(tmp_path):
    content = CAT + "<object><name>cat</name><point/></object>" + voc_object((1, 1, "nan", 9))
    found = Catalog(write_voc(tmp_path, {"a": content}))
    assert (found.whole.boxes.tolist(), NO_BOX.format("2 (a.xml)") in notes(found)) == ([BOX], True)


def test_coco_shapes(tmp_path):
    changes = [
        {"bbox": None, "segmentation": [[10, 20, 30, 20, 30, 30], [40, 50, 50, 50, 50, 60]]},
        {"bbox": [0, 0, 0, 0], "segmentation": {"size": [80, 100], "counts": [820, 40, 7140]}},
        {"bbox": [10, 35, 40, 10], "attributes": {"rotation": 270.0}},
        {"attributes": {"rotation": "left"}},
        {"bbox": [1, 1, float("inf"), 9]},
        {"bbox": [], "keypoints": [5, 5, 2]},
        {"bbox": [], "segmentation": {"size": [80, 100], "counts": None}},
    ]
    found = Catalog(write_coco(tmp_path / "a.json", [1], [ANNOTATION | each for each in changes], {1: "cat"}))
    assert found.whole.boxes.tolist() == [BOX, [10, 20, 11, 60], [25, 20, 35, 60], BOX]
    assert NO_BOX.format("3 (a.json (image 1))") in notes(found)


def test_labelme(tmp_path):
    shapes = [
        {"points": [[50, 60], [10, 20]], "shape_type": "rectangle"},
        {"points": [[30, 40], [42, 56]], "shape_type": "circle"},
        {"points": [[10, 20], [20, 20], [20, 30]], "group_id": 0},
        {"points": [[40, 50], [50, 50], [50, 60]], "group_id": 0, "shape_type": "polygon"},
        {"points": [[1, 2], [30, 40]], "shape_type": "line"},
    ]
    for split, listed in (("train", shapes), ("val", [])):
        write_image(tmp_path / split / "a.jpg", (100, 80 + len(listed)))
        content = {"shapes": [shape | {"label": "écrou"} for shape in listed], "imagePath": "..\\x\\a.jpg"}
        (tmp_path / split / "a.json").write_text(json.dumps(content))
    found = Catalog(tmp_path)
    assert (found.split("train").boxes.tolist(), len(found.split("val").boxes)) == ([BOX] * 3, 0)
    assert (found.categories, NO_BOX.format("1 (a.json)") in notes(found)) == ({"écrou": 1}, True)
    (tmp_path / "val/a.json").write_text('{"shapes": [{"label"')
    with pytest.raises(UserError, match=r"val/a\.json cannot be read as labelme's JSON"):
        Catalog(tmp_path)


def test_cvat(tmp_path):
    shapes = """
        <box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>
        <box label="cat" xtl="10" ytl="35" xbr="50" ybr="45" rotation="90"/>
        <ellipse label="cat" cx="30" cy="40" rx="20" ry="20" rotation="45"/>
        <polygon label="cat" points="10,20;50,30;20,60"/>
        <mask label="cat" rle="0, 1600" left="10" top="20" width="40" height="40"/>
        <box label="cat" xtl="1" ytl="1" xbr="5" ybr="6" outside="1"/>
        <tag label="indoors"/>
        <points label="cat" points="5,5"/>"""
    images = (
        f'<image id="0" name="a.jpg" subset="Train">{shapes}</image><image id="1" name="a.jpg" subset="Validation"/>'
    )
    (path := tmp_path / "annotations.xml").write_text(f"<annotations><version>1.1</version>{images}</annotations>")
    write_image(tmp_path / "images/Train/a.jpg")
    write_image(tmp_path / "images/Validation/a.jpg", (120, 80))
    for root in (tmp_path, path):
        found = Catalog(root)
        assert found.split("train").boxes.tolist() == [BOX, [25, 20, 35, 60], BOX, BOX, BOX]
        assert (found.split("val")[0].size, NO_BOX.format(1) in notes(found)) == ((120, 80), True)
    path.write_text('<annotations><version>1.1</version><track label="cat"/></annotations>')
    with pytest.raises(UserError, match="tracks of a video"):
        Catalog(tmp_path)


def test_classes_that_are_all_crowds_are_named_and_can_be_trained_on(tmp_path):
    objects = [ANNOTATION | {"image_id": n, "category_id": id_, "iscrowd": id_} for n in (1, 2) for id_ in (0, 1)]
    path = write_coco(tmp_path / "a.json", [1, 2], objects, {0: "cat", 1: "dog"})
    found = Catalog(path)
    found.used()
    assert "Add data.crowds_as_objects=true to train on them: 1 (dog)." in notes(found)
    with pytest.raises(UserError, match=r"\(dog\) has iscrowd=1.*data\.crowds_as_objects=true"):
        require_objects(Catalog(path, keep=["dog"]))
    assert Catalog(path, crowds_as_objects=True).split("train").crowd.tolist() == [False, False]


def test_fractions_are_never_taken_for_pixels(tmp_path):
    fractions = voc_object((0.16, 0.17, 0.47, 1.002))
    with pytest.raises(UserError, match="fractions of the image"):
        Catalog(write_voc(tmp_path / "all", {"a": fractions}))
    found = Catalog(write_voc(tmp_path / "some", {"a": fractions, "b": CAT, "c": CAT}))
    assert (len(found.whole), "fractions and not pixels: 1 (a.xml)" in notes(found)) == (2, True)


def test_entries_for_one_file_are_one_image(tmp_path):
    objects = [ANNOTATION | {"image_id": n, "bbox": [x, 20, 40, 40]} for n, x in ((1, 1), (2, 2), (3, 3), (3, 1))]
    path = write_coco(tmp_path / "a.json", [1, 2], objects, {1: "cat"})
    entries = [(1, "1.jpg"), (2, "2.jpg"), (2, "2.jpg"), (3, "./1.jpg")]
    found = Catalog(with_images(path, [{"id": id_, "file_name": name} for id_, name in entries]))
    assert [record.boxes[:, 0].tolist() for record in found.whole] == [[1, 3], [2]]


def test_a_file_that_is_named_exactly_is_that_file(tmp_path):
    names = ["x/a.jpg", "x/A.jpg", "x/a.png", "old/x/a.jpg", "labels/a.jpg"]
    for number, name in enumerate(names):
        write_image(tmp_path / name, (100 + number, 80))
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    write_image(tmp_path / "val2017/b.jpg", (105, 80))
    images.append({"id": 5, "coco_url": "http://example.invalid/val2017/b.jpg"})
    path = with_images(write_coco(tmp_path / "a.json", [], [ANNOTATION], {1: "cat"}), images)
    assert Catalog(path).whole.sizes[:, 0].tolist() == [100, 101, 102, 103, 104, 105]


def test_label_files_that_differ_in_case_or_extension_keep_their_own_images(tmp_path):
    for number, (stem, image) in enumerate([("A", "A.jpg"), ("a", "a.jpg"), ("b.jpg", "b.jpg"), ("b.png", "b.png")]):
        write_image(tmp_path / image, (100 + number, 80))
        (tmp_path / f"{stem}.xml").write_text(f"<annotation>{CAT}</annotation>")
    assert Catalog(tmp_path).whole.sizes[:, 0].tolist() == [100, 101, 102, 103]


@pytest.mark.parametrize(
    ("lists", "taken"),
    [
        ({"train_train": ["a 1.jpg 1", "b.jpg -1"], "train_val": ["c.jpg 1"]}, "train_val"),
        ({"rest": ["a 1", "b"], "val": ["c"]}, "rest"),
    ],
)
def test_the_one_sensible_reading_of_the_splits_is_taken_and_said(tmp_path, lists, taken):
    found = Catalog(write_voc(tmp_path / "set", dict.fromkeys(["a 1", "b", "c"], CAT), **lists))
    assert [[record.id for record in records] for records in found.used().values()] == [["a 1", "b"], ["c"]]
    assert f"is taken to be set/{taken}." in notes(found)


@pytest.mark.parametrize(("name", "message"), [("a.exr", "not in an image format"), ("a.jpg", "in no image format")])
def test_images_of_an_unknown_kind_are_not_called_missing(tmp_path, name, message):
    (write_voc(tmp_path, {"a": CAT}) / "JPEGImages/a.jpg").unlink()
    (tmp_path / "JPEGImages" / name).write_text("v/1")
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        Catalog(tmp_path)


@pytest.mark.slow
def test_names_with_accents_are_found_under_an_ascii_locale(tmp_path):
    write_coco(tmp_path / "coco/a.json", ["Été"], [ANNOTATION | {"image_id": "Été"}], {1: "cat"})
    write_voc(tmp_path / "voc", {"été": CAT}, train=["été"])
    write_image(tmp_path / "yolo/été/é.jpg")
    for name, text in (("été/é.txt", "0 .3 .5 .4 .5"), ("data.yaml", "train: a.txt\nnc: 1"), ("a.txt", "été/é.jpg")):
        (tmp_path / "yolo" / name).write_text(text, encoding="utf-8")
    code = "import sys; from ssd_lightning.data import Catalog; print([len(Catalog(p).whole) for p in sys.argv[1:]])"
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", code, *(tmp_path / name for name in ("coco", "voc", "yolo"))]
    assert subprocess.check_output(command, env=ascii_locale, text=True) == "[1, 1, 1]\n"
