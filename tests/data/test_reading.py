import json

import numpy as np
import pytest
from PIL import Image, ImageOps

from ssd_lightning import UserError
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.images import read_image
from tests.helpers import voc_object, write_coco, write_image, write_voc

CAT = voc_object((11, 21, 50, 60))


def catalog(root, **settings):
    return DetectionDataModule(root, **settings).catalog


def ids(records):
    return [record.id for record in records]


@pytest.mark.parametrize(
    ("content", "boxes"),
    [
        (CAT, [[10, 20, 50, 60]]),
        (voc_object((50, 60, 11, 21)), [[10, 20, 50, 60]]),
        (voc_object((0, 0, 130, 95)), [[0, 0, 100, 80]]),
        (voc_object((" 11.5 ", "21.25\n", 50.5, 60)), [[10.5, 20.25, 50.5, 60]]),
        ("<size><width>20</width><height>0</height></size><filename>no.png</filename>" + CAT, [[10, 20, 50, 60]]),
        ("<size><width>30</width><height>30</height></size>" + CAT, [[10, 20, 50, 60]]),
        (voc_object((11, 21, 50, 60), extra=voc_object((1, 1, 5, 5)).replace("object", "part")), [[10, 20, 50, 60]]),
    ],
    ids=["clean", "swapped", "past-the-edge", "decimal", "wrong-filename", "wrong-size", "part"],
)
def test_voc_boxes_come_out_in_order_inside_the_image(tmp_path, content, boxes):
    [record] = catalog(write_voc(tmp_path, {"a": content}, val=["a"])).split("val")
    assert (record.boxes.tolist(), record.size, record.names) == (boxes, (100, 80), ["cat"])


def test_empty_boxes_are_dropped_counted_and_named(tmp_path):
    empty = voc_object((5, 5, 5, 5)) + voc_object((5, 5, 5, 50)) + voc_object((200, 5, 300, 50))
    found = catalog(write_voc(tmp_path, {"a": CAT + empty}, val=["a"]))
    assert len(found.split("val")[0].boxes) == 1
    assert "Empty boxes dropped: 3 (a.xml)." in found.notes()


def test_images_with_no_objects_or_only_difficult_ones_train_as_background(tmp_path):
    images = {"none": "", "hard": voc_object((1, 1, 9, 9), extra="<difficult>1</difficult>"), "v": CAT}
    data = DetectionDataModule(write_voc(tmp_path, images, train=["none", "hard"], val=["v"]), size=32)
    [batch] = data.train_dataloader()
    assert (batch.images.shape, batch.targets.boxes.shape) == ((2, 3, 32, 32), (0, 4))


def test_coco_ids_with_gaps_map_to_labels_and_back(tmp_path):
    objects = [
        {"image_id": "b", "category_id": 90, "bbox": [10, 20, 30, 40], "area": 55},
        {"image_id": "b", "category_id": 0, "bbox": [40, 20, -30, 40], "iscrowd": 1},
    ]
    write_coco(
        tmp_path / "annotations/instances_val2017.json", ["a", "b"], objects, {90: "x", 0: "y"}, tmp_path / "val2017"
    )
    data = DetectionDataModule(tmp_path)
    [targets] = (batch.targets for batch in data.val_dataloader())
    assert (data.catalog.categories, data.catalog.scoring) == ({"y": 0, "x": 90}, "coco")
    assert ids(data.catalog.split("val")) == ["a", "b"]
    assert targets.boxes.tolist() == [[10, 20, 40, 60]] * 2
    assert (targets.labels.tolist(), targets.image.tolist()) == ([1, 0], [1, 1])
    assert (targets.crowd.tolist(), targets.area.tolist()) == ([False, True], [55, 1200])


def test_voc_in_cocos_form_is_scored_as_voc(tmp_path):
    objects = [{"image_id": 12, "category_id": 1, "bbox": [1, 2, 3, 4], "ignore": flag} for flag in (0, 1)]
    images = tmp_path / "VOCdevkit/VOC2007/JPEGImages"
    write_coco(tmp_path / "PASCAL_VOC/pascal_val2007.json", [12], objects, {1: "cat"}, images)
    found = catalog(tmp_path)
    assert (found.scoring, found.split("val")[0].difficult.tolist()) == ("voc", [False, True])


def test_images_of_one_name_in_two_splits_are_not_mixed_up(tmp_path):
    objects = [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}]
    for split in ("train", "valid"):
        write_coco(tmp_path / split / "_annotations.coco.json", [1], objects, {1: "cat"})
    assert [catalog(tmp_path).split(role)[0].image.parent.name for role in ("train", "val")] == ["train", "valid"]


def test_several_years_are_joined(tmp_path):
    write_voc(tmp_path / "VOC2007", dict.fromkeys("abt", CAT), trainval=["a", "b"], val=["b"], test=["t"])
    write_voc(tmp_path / "VOC2012", {"c": voc_object((1, 1, 9, 9), "bird")}, trainval=["c"], val=["c"])
    for names in ("trainval", ["VOC2007/trainval", "VOC2012/trainval"]):
        found = catalog(tmp_path, train=names, val="VOC2007/test")
        assert (ids(found.split("train")), ids(found.split("val"))) == (["a", "b", "c"], ["t"])
        assert found.categories == {"bird": 1, "cat": 2}


@pytest.mark.parametrize("splits", [{}, {"train": "abcdefghij"}, {"train": "abcdefghij", "val": "ab"}])
def test_validation_is_held_out_by_the_data_seed_alone(tmp_path, splits):
    root = write_voc(tmp_path, dict.fromkeys("abcdefghij", CAT), **splits)
    train, val = (ids(catalog(root).split(role)) for role in ("train", "val"))
    assert (len(val), sorted(train + val)) == (2, list("abcdefghij"))
    assert ids(catalog(root, shuffle_seed=5).split("val")) == val != ids(catalog(root, seed=1).split("val"))


def test_a_test_split_without_labels_does_not_stop_training(tmp_path):
    assert ids(
        catalog(write_voc(tmp_path, dict.fromkeys("ab", CAT), train="a", val="b", test="xy")).split("train")
    ) == ["a"]


def test_an_image_that_is_scored_is_left_out_of_training(tmp_path):
    found = catalog(write_voc(tmp_path, dict.fromkeys("abcd", CAT), train="abc", val="bd", test="c"))
    assert ids(found.split("train")) == ["a"]
    assert found.notes()[-1].endswith(": 2 (b.xml, c.xml).")


@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_rotated_photos_boxes_cover_their_objects(tmp_path, orientation, drawn_on):
    stored, exif = Image.new("RGB", (100, 80)), Image.Exif()
    stored.paste("white", (8, 16, 40, 32))
    exif[274] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    seen = ImageOps.exif_transpose(Image.open(tmp_path / "a.png")) if drawn_on == "upright" else stored
    size = f"<size><width>{seen.width}</width><height>{seen.height}</height></size>"
    (tmp_path / "a.xml").write_text(
        f"<annotation>{size}{voc_object(np.add(seen.getbbox(), (1, 1, 0, 0)))}</annotation>"
    )
    [record] = catalog(tmp_path).split("all")
    assert record.size == (80, 100)
    assert tuple(record.boxes[0]) == Image.fromarray(read_image(record.image)).getbbox()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<object>", "cannot be read as XML"),
        ("<object><name>cat</name><bndbox/></object>", "without numbers"),
        (voc_object((1, 1, "ten", 9)), "without numbers"),
        (voc_object((1, 1, 9, 9), name=" "), "no <name>"),
    ],
)
def test_a_broken_xml_file_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"bad\.xml .*{message}"):
        catalog(write_voc(tmp_path, {"a": CAT, "bad": content})).split("all")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, "not four numbers"),
        ({"bbox": 7}, "wrong form"),
        ({"bbox": [1, 2, 3, "x"]}, "wrong form"),
        ({"category_id": 2}, "category 2, which it does not list"),
        ({"image_id": 2}, "image 2, which it does not list"),
    ],
)
def test_a_broken_json_file_is_named(tmp_path, change, message):
    objects = [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]} | change]
    with pytest.raises(UserError, match=rf"bad\.json .*{message}"):
        catalog(write_coco(tmp_path / "bad.json", [1], objects, {1: "cat"}))


def test_missing_and_unreadable_images_are_left_out_counted_and_named(tmp_path):
    folder = write_voc(tmp_path, dict.fromkeys("abcde", CAT)) / "JPEGImages"
    (folder / "a.jpg").write_text("<html>")
    (folder / "b.jpg").unlink()
    write_image(folder / "c.jpg", format="PNG")
    (folder / "c.jpg").write_bytes((folder / "c.jpg").read_bytes()[:-40])
    found = catalog(tmp_path)
    assert ids(found.split("all")) == ["d", "e"]
    assert "Labels left out, because their image is missing: 1 (b.xml)." in found.notes()
    assert "Unreadable images left out: 2 (a.jpg, c.jpg)." in found.notes()
    write_image(folder / "a.jpg")
    assert ids(catalog(tmp_path).split("all")) == ["a", "d", "e"]


def test_a_set_that_lacks_most_of_its_images_is_refused(tmp_path):
    (write_voc(tmp_path, {"a": CAT}) / "JPEGImages" / "a.jpg").unlink()
    with pytest.raises(UserError, match=r"a\.xml is missing.*data\.images"):
        catalog(tmp_path)


def test_the_fingerprint_follows_labels_and_images(tmp_path):
    path = write_coco(tmp_path / "a.json", [1], [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}], {1: "cat"})
    prints = [catalog(path).fingerprint("all"), catalog(path).fingerprint("all")]
    path.write_text(path.read_text().replace(json.dumps([1, 2, 3, 4]), "[1, 2, 3, 5]"))
    prints.append(catalog(path).fingerprint("all"))
    write_image(tmp_path / "1.jpg", quality=10)
    prints.append(catalog(path).fingerprint("all"))
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


def test_voc2007_has_its_known_counts(voc_labels):
    found = catalog(voc_labels, need_images=False)
    for split, boxes, easy in (("trainval", 15662, 12608), ("test", 14976, 12032)):
        difficult = np.concatenate([record.difficult for record in found.split(split)])
        assert (len(difficult), (~difficult).sum()) == (boxes, easy)
