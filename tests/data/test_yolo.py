"""YOLO data, as each tool saves it."""

import pytest

from ssd_lightning import UserError
from ssd_lightning.data import Catalog
from tests.helpers import metrics, voc_object, write_coco, write_image, write_voc

# Both splits have an image named 1. An image's width says which it is.
WIDTHS = {"train": {"1": 100, "2": 110}, "val": {"1": 120}}
ROW = "1 0.3 0.5 0.4 0.5\n"
NAMES = "names: [cat, dog]\n"


def write(root, files):
    """A number stands for an image of that width."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            write_image(path, (content, 80))
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def widths(catalog, split):
    return [record.size[0] for record in catalog.split(split)]


@pytest.mark.parametrize(
    ("images", "labels", "files"),
    [
        ("images/{}", "labels/{}", {"data.yaml": "path: ../gone\ntrain: images/train\nval: images/val\n" + NAMES}),
        ("{}/images", "{}/labels", {"data.yaml": "train: ../train/images\nval: ../val/images\ntest: ../no\n" + NAMES}),
        (
            "{}/images",
            "{}/labels",
            {"a.yml": "train: [C:\\me\\train\\images]\nval: /gone/val/\nnames: {1: dog, 0: cat}"},
        ),
        (
            "images/{}",
            "labels/{}",
            {
                "data.yaml": "path: .\ntrain: a.txt\nValidation: b.txt\ndownload: touch ran\n" + NAMES,
                "a.txt": "./images/train/1.jpg\r\ndata/images/train/2.jpg\r\n",
                "b.txt": "D:\\set\\images\\val\\1.JPG",
            },
        ),
        (
            "obj_{}_data",
            "obj_{}_data",
            {
                "obj.data": "classes = 2\ntrain = data/train.txt\nvalid  = data/b.txt\nnames = data/obj.names\n",
                "obj.names": "cat\ndog\n",
                "coco.names": "person\n",
                "train.txt": "data/obj_train_data/1.jpg\ndata/obj_train_data/2.jpg",
                "b.txt": "data/obj_val_data/1.jpg",
            },
        ),
        ("{}", "{}", {"train/_darknet.labels": "cat\ndog", "val/_darknet.labels": "cat\ndog"}),
        ("photos/{}", "boxes/{}", {"boxes/train/classes.txt": "\ufeffcat\r\ndog\r\n\r\n"}),
    ],
    ids=["ultralytics", "roboflow", "stale", "lists", "cvat", "darknet", "labelimg"],
)
def test_layouts(tmp_path, images, labels, files):
    for split, stems in WIDTHS.items():
        for stem, width in stems.items():
            row = f"1 0.5 0.5 {50 / width} 0.5"
            write(tmp_path, {f"{images.format(split)}/{stem}.jpg": width, f"{labels.format(split)}/{stem}.txt": row})
    write(tmp_path, files | {"README.txt": "1 set of 2 classes"})
    for root in [tmp_path, *(tmp_path / name for name in files if name.endswith((".yaml", ".yml", ".data")))]:
        found = Catalog(root)
        assert (widths(found, "train"), widths(found, "val")) == ([100, 110], [120])
        assert found.split("train").boxes.tolist() == [[25, 20, 75, 60], [30, 20, 80, 60]]
        assert (found.categories, found.split("val")[0].names) == ({"cat": 0, "dog": 1}, ["dog"])


def test_a_config_may_lie_apart_from_its_data(tmp_path):
    files = {"configs/pets.yaml": "path: ../pets\ntrain: images/a\nval: images/b\n" + NAMES}
    for folder, width in (("a", 100), ("b", 120)):
        files |= {f"pets/images/{folder}/1.jpg": width, f"pets/labels/{folder}/1.txt": ROW}
    found = Catalog(write(tmp_path, files) / "configs/pets.yaml")
    assert (widths(found, "train"), widths(found, "val"), len(found.whole.boxes)) == ([100], [120], 2)


def test_splits_that_the_config_states_but_that_are_not_there_do_not_all_become_one_folder(tmp_path):
    files = {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + NAMES}
    for n in range(5):
        files |= {f"images/{n}.jpg": 100 + n, f"labels/{n}.txt": ROW}
    found = Catalog(write(tmp_path, files))
    assert {split: len(records) for split, records in found.used().items()} == {"train": 4, "val": 1}
    assert "data.yaml that were not found: 3 (train: ../train/images," in "".join(found.notes())


def test_missing_and_empty_label_files_are_background_and_all_else_is_named(tmp_path):
    files = {f"{n}.jpg": 100 + n for n in range(9)} | {f"{n}.txt": ROW for n in (0, 4, 5, 6, 7, 8, 99)}
    files |= {"1.txt": "", "0.png": 50, "3.xml": f"<annotation>{voc_object((1, 1, 9, 9))}</annotation>"}
    found = Catalog(write(tmp_path, files | {"plots/loss.png": 60}))
    counts = {record.size[0]: len(record.boxes) for record in found.split("all")}
    assert counts == {100: 1, 101: 0, 102: 0} | dict.fromkeys(range(104, 109), 1)
    notes = "\n".join(found.notes())
    for words in ("no objects: 1 (2.jpg)", "is missing: 1 (99.txt)", "format: 2 (0.png, 3.jpg)", "names them: 1 (1)"):
        assert words in notes


@pytest.mark.parametrize(
    "content",
    [
        "1 0.3 0.5 0.4 0.5 0.93",
        "1 0.1 0.25 0.5 0.3 0.2 0.75",
        "1 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75 0.99",
        "1 0.3 0.5 0.4 0.5 0.9 0.9 2 0 0 0",
        "\ufeff\r\n1.0\t.3  0.5 4e-1 0.5 \r\n\r\n\x1a",
        ROW.encode("utf-16"),
        "# by hand\n1,0.3,0.5,0.4,0.5",
        "1 0,3 0,5 0,4 0,5",
    ],
)
def test_forms_of_a_row(tmp_path, content):
    [record] = Catalog(write(tmp_path, {"1.jpg": 100, "1.txt": content, "classes.txt": "cat\ndog"})).split("all")
    assert (record.boxes.tolist(), record.names) == ([[10, 20, 50, 60]], ["dog"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_names_stay_text(tmp_path, encoding):
    config = "names:\r\n\t- no\r\n\t- 007\r\n\t- écrou\r\n\t- null\r\n".encode(encoding)
    found = Catalog(write(tmp_path, {"1.jpg": 100, "1.txt": ROW, "data.yaml": config}))
    assert list(found.categories) == ["no", "007", "écrou", "null"]


def test_boxes_are_fractions_of_the_upright_photo_even_if_only_labels_are_wanted(tmp_path):
    write_image(tmp_path / "1.tif", (80, 100), tiffinfo={274: 6})
    assert Catalog(write(tmp_path, {"1.txt": ROW}), need_images=False).whole.boxes.tolist() == [[10, 20, 50, 60]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1.txt": ROW + "1 30 40 40 40"}, r"1\.txt has pixels on line 2"),
        ({"1.txt": ROW + "dog 0.3 0.5 0.4 0.5"}, "on line 2, and not a class number"),
        ({"1.txt": ROW + "1 0.3 0.5"}, "on line 2, and not a class number"),
        ({"classes.txt": "cat"}, r"1\.txt has class 1, for which .*classes\.txt has no name"),
        ({"classes.txt": "cat\nécrou".encode("cp1252")}, "save it as UTF-8"),
        ({"classes.txt": "cat\ndog", "obj.names": "dog\ncat"}, "could be those of"),
        ({"data.yaml": "names: [cat, dog"}, "cannot be read as YAML"),
        ({"data.yaml": ""}, "does not describe a YOLO data set"),
        ({"a/data.yaml": NAMES, "b/data.yaml": NAMES}, "name one of them with data.root"),
        ({"2.txt": ROW, "3.txt": ROW}, r"2\.txt is missing, as are 2 of 3"),
        ({"2.txt": ROW, "3.txt": ROW, "2.dcm": ""}, r"2\.dcm is not in an image format that is read"),
    ],
)
def test_mistakes_are_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        Catalog(write(tmp_path, {"1.jpg": 100, "1.txt": ROW} | files))


def test_a_set_gives_the_same_boxes_and_scores_in_voc_coco_and_yolo_form(ssd, tmp_path):
    objects = [("a", 0, [10, 20, 43, 61]), ("a", 1, [0, 7, 100, 33]), ("b", 1, [31, 1, 64, 80])]
    names = ["cat", "dog"]
    voc, rows, annotations = {"a": "", "b": ""}, {"a": "", "b": ""}, []
    for image, label, (x1, y1, x2, y2) in objects:
        voc[image] += voc_object((x1 + 1, y1 + 1, x2, y2), names[label])
        annotations.append({"image_id": image, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]})
        fractions = (x1 + x2) / 200, (y1 + y2) / 160, (x2 - x1) / 100, (y2 - y1) / 80
        rows[image] += f"{label} {' '.join(f'{each:.6f}' for each in fractions)}\n"
    write_voc(tmp_path / "voc", voc)
    write_coco(tmp_path / "coco/labels.json", "ab", annotations, dict(enumerate(names)))
    write(tmp_path / "yolo", {"a.jpg": 100, "b.jpg": 100, "a.txt": rows["a"], "b.txt": rows["b"], "data.yaml": NAMES})
    # The cat is found. So is one of the two dogs, after a false alarm: a precision of 1/2 up to a recall of 1/2.
    write(tmp_path / "found", {"cat.txt": "a 0.9 11 21 43 61", "dog.txt": "a 0.9 1 60 9 80\nb 0.8 32 2 64 80"})
    for form in ("voc", "coco", "yolo"):
        assert Catalog(tmp_path / form).whole.boxes.tolist() == [box for _, _, box in objects]
        ssd("eval", "detections=found", f"data.root={form}", f"out={form}-scored")
        assert metrics(f"{form}-scored")["val/map"] == pytest.approx((1 + 0.5 * 51 / 101) / 2)
