"""Each layout and form gives what the clean files do."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ssd_lightning import UserError
from ssd_lightning.data import Catalog
from ssd_lightning.data.images import as_pixels
from tests.helpers import voc_object, write_image

# Both splits have an image named 1. An image's width says which it is, and so does its box.
WIDTHS = {"train": {"1": 101, "2": 102}, "val": {"1": 103}, "test": {"3": 104}}


def xml(width, stated="x.jpg", name="cat"):
    return f"<annotation><filename>{stated}</filename>{voc_object((1, 1, width, 9), name)}</annotation>"


def coco(images, stated="{}.jpg", **changes):
    return {
        "images": [{"id": n, "file_name": stated.format(stem)} for n, stem in enumerate(images)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [0, 0, w, 9]} for n, w in enumerate(images.values())],
        "categories": [{"id": 1, "name": "cat"}],
    } | changes


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def seen(catalog, *splits):
    """Each image's width, once it has been checked against its box."""
    records = [record for split in splits for record in catalog.split(split)]
    assert all(record.boxes.tolist() == [[0, 0, record.size[0], 9]] for record in records)
    return sorted(record.size[0] for record in records)


@pytest.mark.parametrize(
    ("labels", "images", "val"),
    [
        ("{split}/{stem}.xml", "{split}/{stem}.jpg", "valid"),
        ("my set [1]/v2/{split}/ann/{stem}.XML", "my set [1]/v2/{split}/pics/{stem}.JPG", "Validation"),
        ("labels/{split}/{stem}.xml", "photos/{split}/{stem}.png", "val"),
        ("{split}_labels/{stem}.jpg.xml", "{split}Images/{stem}.jpg", "val"),
        ("{split}/test_tube/{stem}.xml", "{split}/test_tube/{stem}.jpeg", "val"),
        ("annotations/instances_{split}2017.json", "{split}2017/{stem}.jpg", "val"),
        ("a/b/annotations/instances_{split}.json", "a/b/images/{split}/{stem}.jpg", "Validation"),
        ("{split}/_annotations.coco.json", "{split}/{stem}.jpg", "valid"),
        ("{split}/annotations/instances_default.json", "{split}/images/default/{stem}.jpg", "val"),
        ("{split}.json", "{split}/{stem}.PNG", "val"),
    ],
)
def test_split_folders(tmp_path, labels, images, val):
    root = tmp_path / "test" / "root"  # a folder above the root names no split
    for split, stems in WIDTHS.items():
        for stem, width in stems.items():
            names = {"split": val if split == "val" else split, "stem": stem}
            write_image(root / images.format(**names), (width, 80), format="JPEG")
            write(root / labels.format(**names), json.dumps(coco(stems)) if ".json" in labels else xml(width))
            write((root / labels.format(**names)).with_name(f"._{stem}.xml"), b"\0\5")
    write(root / ".git/train/9.xml", xml(50))
    write(root / "notes.json", "{}")
    found = Catalog(root)
    assert [seen(found, split) for split in WIDTHS] == [[101, 102], [103], [104]]


@pytest.mark.parametrize(
    ("labels", "images", "stated", "root"),
    [
        ("{stem}.xml", "{stem}.jpg", "C:\\Users\\a\\other.jpg", ""),
        ("blood test images/{stem}.xml", "blood test images/{stem}.jpg", "", ""),
        ("stuffed_toys.json", "{stem}.jpg", "{}.jpg", ""),
        ("xmls/{stem}.xml", "Fotos/{stem}.jpg", "", ""),
        ("Annotations/label-{stem}.xml", "images/{stem}.jpg", "D:\\data\\{}.JPG", ""),
        ("result.json", "images/{stem}.jpg", "/label-studio/data/upload/1/{}.jpg", ""),
        ("result.json", "images/é {stem}.jpg", "images\\%C3%A9%20{}.jpg", "result.json"),
        ("result.json", unicodedata.normalize("NFD", "images/é{stem}.jpg"), "É{}.jpg", ""),
        ("annotations/instances_default.json", "images/{stem}/frame.jpg", "{}/frame.jpg", ""),
        ("annotations/train.json", "images/{stem}.jpg", "{}.jpg", "annotations/train.json"),
    ],
)
def test_no_splits(tmp_path, labels, images, stated, root):
    stems = {str(n): 100 + n for n in range(5)}
    for stem, width in stems.items():
        write_image(tmp_path / images.format(stem=stem), (width, 80))
        content = json.dumps(coco(stems, stated)) if ".json" in labels else xml(width, stated.format(stem))
        write(tmp_path / labels.format(stem=stem), content)
    found = Catalog(tmp_path / root)
    assert (seen(found, "train", "val"), len(found.split("val"))) == (list(stems.values()), 1)


@pytest.mark.parametrize(
    "lists",
    [{"default": "1\n2\n3", "cat_default": "1 1"}, {"trainval": "\ufeff1\r\n2.jpg \r\n\r\nJPEGImages\\3.jpg"}],
)
def test_a_devkit_with_masks_and_odd_lists(tmp_path, lists):
    for n in (1, 2, 3):
        write(tmp_path / f"kit/Annotations/{n}.xml", xml(100 + n))
        write_image(tmp_path / f"kit/JPEGImages/{n}.jpg", (100 + n, 80))
        write_image(tmp_path / f"kit/SegmentationClass/{n}.png")
    for name, content in lists.items():
        write(tmp_path / f"kit/ImageSets/Main/{name}.txt", content)
    assert seen(Catalog(tmp_path), "train", "val") == [101, 102, 103]


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    for place, (folder, stem) in enumerate(
        (folder, stem) for folder in ("train/a", "train/b", "val") for stem in "123"
    ):
        write(tmp_path / f"{folder}/{stem}.xml", xml(100 + place))
        if place not in (0, 7):
            write_image(tmp_path / f"{folder}/{stem}.jpg", (100 + place, 80))
    assert seen(Catalog(tmp_path), "train", "val") == [101, 102, 103, 104, 105, 106, 108]


@pytest.mark.parametrize(
    ("labels", "images", "key", "folder"),
    [
        (["old/{}.xml", "new/{}.xml"], ["images"], "annotations", "new"),
        (["old.json", "new.json"], ["images"], "annotations", "new.json"),
        (["xml/{}.xml"], ["small", "large"], "images", "large"),
    ],
)
def test_rivals_are_listed_with_the_key_that_settles_it(tmp_path, labels, images, key, folder):
    stems = {"1": 101, "2": 102}
    for stem, width in stems.items():
        for name in labels:
            write(tmp_path / name.format(stem), json.dumps(coco(stems)) if ".json" in name else xml(width))
        for name in images:
            write_image(tmp_path / name / f"{stem}.jpg", (width, 80))
    with pytest.raises(UserError, match=rf"{folder}.*data\.{key}"):
        Catalog(tmp_path)
    assert seen(Catalog(tmp_path, **{key: tmp_path / folder}), "all") == [101, 102]


@pytest.mark.parametrize("masks", ["annotations/trimaps", "annotations/xmls"])
def test_a_mask_is_not_taken_for_its_photograph(tmp_path, masks):
    write(tmp_path / "annotations/xmls/1.xml", xml(101, "1.jpg"))
    write_image(tmp_path / "images/1.jpg", (101, 80))
    write_image(tmp_path / masks / "1.png")
    assert seen(Catalog(tmp_path), "all") == [101]


@pytest.mark.parametrize("kind", ["xml", "json"])
def test_a_missing_image_does_not_take_an_unlabelled_namesake(tmp_path, kind):
    widths = {f"{day}/{n}": 100 + 10 * place + n for place, day in enumerate(("one", "two")) for n in range(3)}
    labelled = {name: width for name, width in widths.items() if name != "two/2"}
    for name, width in widths.items():
        if name != "one/2":
            write_image(tmp_path / f"images/{name}.jpg", (width, 80))
    for name, width in labelled.items():
        write(
            tmp_path / (f"ann/{name}.xml" if kind == "xml" else "a.json"),
            xml(width) if kind == "xml" else json.dumps(coco(labelled)),
        )
    assert seen(Catalog(tmp_path), "all") == [100, 101, 110, 111]


def test_lists_beside_the_labels_are_splits_and_unlisted_labels_are_named(tmp_path):
    for n in range(4):
        write(tmp_path / f"{n}.xml", xml(100 + n))
        write_image(tmp_path / f"{n}.jpg", (100 + n, 80))
    for name, content in (("train", "data/obj/0.jpg 1,1,9,9,0"), ("valid", "1"), ("test", "2")):
        write(tmp_path / f"{name}.txt", content)
    found = Catalog(tmp_path)
    assert [seen(found, split) for split in WIDTHS] == [[100], [101], [102]]
    assert "outside the splits in use: 1 (3.xml;" in found.notes()[1]


def test_a_json_file_that_names_no_split_is_one_by_its_own_name(tmp_path):
    for name, width in (("train", 101), ("eval", 102)):
        write(tmp_path / f"{name}.json", json.dumps(coco({str(width): width})))
        write_image(tmp_path / f"{width}.jpg", (width, 80))
    assert "eval.json" in Catalog(tmp_path).notes()[1]
    assert seen(Catalog(tmp_path, val="eval"), "val") == [102]


def test_a_turned_tiff_has_the_size_of_its_pixels(tmp_path):
    Image.new("RGB", (80, 101)).save(tmp_path / "1.tif", tiffinfo={274: 6})
    write(tmp_path / "1.xml", xml(101))
    assert (seen(Catalog(tmp_path), "all"), as_pixels(tmp_path / "1.tif").shape) == ([101], (80, 101, 3))


CLEAN = coco({"1": 101}, categories=[{"id": 1, "name": "café"}])
TEXTS = {"image_id": "0", "category_id": "1", "bbox": ["0", "0.0", "101", "9"], "area": "", "iscrowd": "0"}
ROBOFLOW = [{"id": 0, "name": "set", "supercategory": "none"}, {"id": 1, "name": " café\t", "supercategory": "set"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(
            ("1.xml", f'<?xml version="1.0" encoding="{code}"?>{xml(101, name="café")}'.encode(code))
            for code in ("utf-8", "utf-16", "iso-8859-1")
        ),
        ("1.xml", b"\xef\xbb\xbf" + xml(101, name="\r\n cafe\u0301\u00a0").encode()),
        ("1.xml", xml(101, name="café").encode().replace(b"<file", b"<path>D:\\\xcd\xbc&</path><file", 1)),
        ("1.xml", b"\n <?xml version='1.0'?>" + xml(101, name="caf<!-- -->é").encode()),
        *(("a.json", json.dumps(CLEAN, ensure_ascii=False).encode(code)) for code in ("utf-8-sig", "utf-16")),
        ("a.json", json.dumps(CLEAN | {"annotations": [TEXTS], "categories": ROBOFLOW})),
        (
            "a.json",
            json.dumps(CLEAN | {"annotations": [CLEAN["annotations"][0] | {"area": float("nan"), "image_id": 0.0}]}),
        ),
        (
            "a.json",
            json.dumps(CLEAN | {"images": [{"id": "0", "file_name": " 1.jpg", "width": "n/a", "height": None}]}),
        ),
    ],
)
def test_forms(tmp_path, name, content):
    write(tmp_path / name, content)
    write_image(tmp_path / "1.jpg", (101, 80))
    for _ in range(2):  # the second time from the index
        found = Catalog(tmp_path)
        assert (seen(found, "all"), found.categories, found.split("all").area.tolist()) == ([101], {"café": 1}, [909])


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "jpg"), ("RGBA", "png"), ("P", "png"), ("CMYK", "jpg"), ("I;16", "png")]
)
def test_kinds_of_pixel(tmp_path, mode, suffix):
    grey = np.zeros((80, 100), np.uint8)
    grey[:40, :48] = 204
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save(path := tmp_path / f"1.{suffix}")
    write(tmp_path / "1.xml", xml(100))
    for source in (Catalog(tmp_path).split("all")[0].image, Image.open(path)):
        assert np.abs(as_pixels(source) - grey[..., None].astype(int)).max() <= 4


sides = st.lists(st.floats(1, 80, width=32), min_size=2, max_size=2, unique=True).map(sorted)
objects = st.lists(st.tuples(sides, sides, st.sampled_from(["a", "b c", "é&<"]), st.booleans()), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """Every example rewrites the same file, so a stale index would show too."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("xml", "json")}
    for folder in folders.values():
        write_image(folder / "1.jpg")
    return folders


def written(objects):
    from xml.sax.saxutils import escape

    voc = "".join(
        voc_object((x[0], y[0], x[1], y[1]), escape(name), f"<difficult>{hard}</difficult>")
        for x, y, name, hard in objects
    )
    names = sorted({name for _, _, name, _ in objects})
    entries = [
        {
            "image_id": 0,
            "category_id": names.index(name),
            "ignore": hard,
            "bbox": [x[0] - 1, y[0] - 1, x[1] - x[0] + 1, y[1] - y[0] + 1],
        }
        for x, y, name, hard in objects
    ]
    content = coco({"1": 0}, annotations=entries, categories=[{"id": n, "name": name} for n, name in enumerate(names)])
    return {"xml": f"<annotation>{voc}</annotation>".encode(), "json": json.dumps(content).encode()}


@given(objects)
def test_writing_and_reading_either_format_keeps_the_boxes(scratch, objects):
    for kind, content in written(objects).items():
        write(scratch[kind] / f"1.{kind}", content)
        [record] = Catalog(scratch[kind]).split("all")
        np.testing.assert_allclose(record.boxes, [(x[0] - 1, y[0] - 1, x[1], y[1]) for x, y, _, _ in objects])
        assert list(zip(record.names, record.difficult, strict=True)) == [each[2:] for each in objects]


JUNK = [
    b"",
    b"null",
    b"[]",
    b"{}",
    b'""',
    b"-1",
    b"1e999",
    b"9" * 30,
    b"nan",
    b"\xff",
    b"<a/>",
    b"true",
    b'"\\ud800"',
    b"&x;",
]


@pytest.mark.parametrize("kind", ["xml", "json"])
def test_damage_gives_our_own_error_or_a_result(scratch, kind):
    import re

    whole, outcomes = written([([2.0, 30.0], [4.0, 50.0], "a", False)])[kind], set()
    for token in re.finditer(rb'"[^"]*"|<[^>]*>|[\w.]+|\[[^][]*\]', whole):
        for junk in JUNK:
            write(scratch[kind] / f"1.{kind}", whole[: token.start()] + junk + whole[token.end() :])
            try:
                outcomes.add(np.isfinite(Catalog(scratch[kind]).split("all").boxes).all())
            except UserError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_limits_and_entities(tmp_path):
    write(tmp_path / "secret.txt", "secret")
    entity = f'<!DOCTYPE a [<!ENTITY x SYSTEM "{Path(tmp_path, "secret.txt").as_uri()}">]>'
    laughs = (
        '<!DOCTYPE a [<!ENTITY e0 "ha">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9)) + "]>"
    )
    cases = [
        ("1.xml", entity + xml(9, name="cat&x;"), "plain text"),
        ("1.xml", laughs + xml(9, name="&e9;"), "plain text|cannot be read"),
        ("1.xml", "<annotation>" + "<a>" * 5000 + "</a>" * 5000 + "</annotation>", "depth"),
        ("1.xml", xml(9) + " " * 17_000_000, "limit of 16 MB"),
        ("1.xml", f"<annotation>{voc_object((1, 1, 9, 9)) * 10_001}</annotation>", "limit of 10,000"),
        ("1.json", '{"images": [], "info": ' + "[" * 100_000 + "]" * 100_000 + "}", "limit on nesting"),
        ("1.json", json.dumps(coco({"1" * 2000: 9})), "limit of 1,024 bytes"),
        ("1.json", json.dumps(coco({"1": 9}, annotations=[TEXTS | {"bbox": [0.1, 0.1, 0.5, 0.5]}])), "fractions"),
    ]
    for number, (name, content, message) in enumerate(cases):
        write(tmp_path / f"{number}/{name}", content)
        write_image(tmp_path / f"{number}/1.jpg")
        with pytest.raises(UserError, match=message):
            Catalog(tmp_path / str(number))
    write(tmp_path / "large/1.xml", xml(9))
    write(tmp_path / "large/1.pgm", b"P5 20000 20000 255 ")
    with pytest.raises(UserError, match="limit of 178 megapixels"):
        Catalog(tmp_path / "large")
