import hashlib
import io
import shlex
import shutil
import socket
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ssd_lightning import UserError
from ssd_lightning.data import Catalog
from ssd_lightning.data.archives import Archive
from tests.helpers import (
    TINY,
    composed,
    metrics,
    serving,
    snapshot,
    table,
    voc_object,
    write_coco,
    write_image,
    write_voc,
)


def of_classes(root, *names):
    return write_voc(root, {"a": "".join(voc_object((1, 1, 9, 9), name) for name in names)})


@pytest.mark.parametrize(
    ("settings", "names", "categories"),
    [
        ({"keep": ["dog", "bus"]}, ["dog", "bus"], {"bus": 1, "dog": 3}),
        ({"drop": ["bus"]}, ["dog", "cat"], {"cat": 2, "dog": 3}),
        ({"merge": {"pet": ["dog", "cat"]}}, ["pet", "pet", "bus"], {"bus": 1, "pet": 2}),
        ({"merge": {"dog": ["cat"]}, "keep": ["dog"]}, ["dog", "dog"], {"dog": 2}),
    ],
)
def test_keeping_dropping_and_merging(tmp_path, settings, names, categories):
    found = Catalog(of_classes(tmp_path, "dog", "cat", "bus"), **settings)
    assert (found.split("all")[0].names, found.categories) == (names, categories)


def test_names_that_differ_in_spacing_are_one_class_and_in_case_must_be_settled(ssd):
    found = Catalog(of_classes(Path("spaced"), "stop sign", "stop  sign", "stopsign"))
    assert (list(found.categories), "'stopsign' to 'stop sign'" in found.notes()[-1]) == (["stop sign"], True)
    write_voc(Path("cased"), dict.fromkeys("abc", voc_object((1, 1, 9, 9), "Cat") + voc_object((1, 1, 9, 9), "cat")))
    remedy = ssd("data", "data.root=cased", status=2).err.partition("join them with '")[2].partition("'")[0]
    ssd("data", "data.root=cased", remedy, "out=joined")
    ssd("data", "data.root=cased", "data.case_sensitive=true", "out=apart")
    assert [metrics(out)["classes"] for out in ("joined", "apart")] == [1, 2]


@pytest.mark.parametrize("name", ["écrou", "true", 'it\'s a (1/2) nut: $5, \\ "y"'])
def test_the_suggested_merge_runs_as_printed_whatever_the_names(tmp_path, name):
    root = of_classes(tmp_path, name, name.upper())
    with pytest.raises(UserError, match="differ only in case") as error:
        Catalog(root)
    [remedy] = shlex.split(str(error.value).partition("join them with ")[2].partition(", or keep them")[0])
    assert composed(remedy)["data"]["merge"] == {name: [name.upper()]}


def test_classes_that_are_named_by_numbers_can_be_chosen(ssd):
    write_voc(Path("set"), dict.fromkeys("abc", "".join(voc_object((1, 1, 9, 9), name) for name in "012")))
    ssd("data", "data.root=set", "data.merge={0:[1]}", "data.drop=[2]", "out=o")
    assert (metrics("o")["classes"], metrics("o")["boxes"]) == (1, 6)


def test_text_with_accents_needs_no_quotes():
    data = composed("data.keep=[écrou, clé à molette,'é, è',vis]", "data.train=entraînement")["data"]
    assert (data["keep"], data["train"]) == (["écrou", "clé à molette", "é, è", "vis"], "entraînement")


def test_files_that_number_their_categories_differently_agree_by_name(tmp_path):
    for split, names in (("train", {1: "cat", 2: "dog"}), ("val", {1: "dog"})):
        write_coco(
            tmp_path / split / "a.json", [split], [{"image_id": split, "category_id": 1, "bbox": [1, 1, 9, 9]}], names
        )
    found = Catalog(tmp_path)
    assert (found.categories, found.split("val").labels.tolist()) == ({"cat": 1, "dog": 2}, [1])


def test_a_smaller_fraction_lies_inside_a_larger_and_leaves_validation_alone():
    sets = [Catalog(fraction=fraction, seed=seed) for fraction, seed in ((0.25, 0), (0.5, 0), (0.25, 1))]
    quarter, half, other = (set(each.split("train").ids) for each in sets)
    assert (len(quarter), len(half), quarter < half, quarter != other) == (48, 96, True, True)
    assert {len(each.split("val")) for each in sets} == {64}


def test_a_copy_under_another_name_never_lies_on_both_sides(tmp_path):
    stems = [str(n) for n in range(12)]
    write_voc(tmp_path, dict.fromkeys(stems, voc_object((1, 1, 9, 9))), train=stems[:10], val=stems[10:])
    for n in range(12):
        write_image(tmp_path / f"JPEGImages/{n}.jpg", (20 + (n // 2 if n < 11 else 0), 20))
    found = Catalog(tmp_path)
    assert [record.id for record in found.split("train")] == stems[2:10]
    assert found.notes()[-1].endswith("has them too: 2 (0.xml, 1.xml).")
    held = Catalog(tmp_path, val=None, holdout=0.3)
    assert not set(held.split("train").sizes[:, 0]) & set(held.split("val").sizes[:, 0])
    assert (len(held.split("train")), len(held.split("val"))) == (6, 4)


def test_roboflows_copies_of_a_photograph_are_held_out_together(tmp_path):
    found = Catalog(write_voc(tmp_path, {f"{n // 4}_jpg.rf.{n}": voc_object((1, 1, 9, 9)) for n in range(20)}))
    assert len({record.id[0] for record in found.split("val")}) == 1 == len(found.split("val")) / 4


@pytest.mark.parametrize(
    ("folder", "counts"), [("bccd", (364, 4886, 3)), ("raccoon", (200, 217, 1)), ("coco-mini", (100, 470 + 382, 80))]
)
def test_real_sets_have_their_known_counts(ssd, real, folder, counts):
    ssd("data", f"data.root={real / folder}", "out=o")
    assert tuple(metrics("o")[name] for name in ("images", "boxes", "classes")) == counts


def test_the_page_names_every_problem_and_training_says_the_same(ssd, opened):
    good = voc_object((1, 1, 50, 50), "&lt;b>x&lt;/b>")
    faults = {
        "empty": voc_object((5, 5, 5, 5), "=1+1"),
        "wide": voc_object((1, 1, 500, 9), "=1+1"),
        "lost": "",
        "bad": "",
    }
    images = {name: good + fault for name, fault in faults.items()} | {"v": good}
    write_voc(Path("voc"), images, train=[*faults, "unlabelled"], val=["v"])
    Path("voc/JPEGImages/lost.jpg").unlink()
    Path("voc/JPEGImages/bad.jpg").write_text("no")
    before, said = snapshot("voc"), ssd("data", "data.root=voc", "out=o").out
    assert sorted(Path(row["where"].lstrip("'")).name for row in table("o/problems.csv")) == [
        *("=1+1", "bad.jpg", "empty.xml", "lost.xml", "train.txt (unlabelled)", "wide.xml")
    ]
    assert "Classes with no object in val: 1 (=1+1)." in said
    assert ssd("train", *TINY, "data.root=voc", "out=run").out.splitlines()[:7] == said.splitlines()[:7]
    page = opened(Path("o/data.html"))
    assert page.locator("#classes tbody tr").all_inner_texts() == ["<b>x</b>\t1\t2\t1", "=1+1\t2\t1\t0"]
    assert (page.locator("figure").count(), page.locator(".plot .main-svg:first-child").count()) == (3, 5)
    assert snapshot("voc") == before


def packed(tmp_path, kind, extra=None):
    """A small devkit, padded so that it comes in several pieces."""
    write_voc(
        tmp_path / "from/VOCdevkit/VOC2007", dict.fromkeys("abc", voc_object((1, 1, 9, 9))), trainval="ab", test="c"
    )
    (tmp_path / "from/padding").write_bytes(np.random.default_rng(0).bytes(3_000_000))
    path = shutil.make_archive(str(tmp_path / "archive"), kind, tmp_path / "from")
    if extra and kind == "tar":
        with tarfile.open(path, "a") as tar:
            tar.addfile(tarfile.TarInfo(extra), io.BytesIO())
    elif extra:
        with zipfile.ZipFile(path, "a") as zipped:
            zipped.writestr(extra, "")
    return Path(path).read_bytes()


def archive(url, content):
    return Archive(url, hashlib.md5(content).hexdigest(), "VOC2007/ImageSets/Main/trainval.txt", "VOCdevkit")


def test_a_download_resumes_and_happens_once(ssd, tmp_path):
    content = packed(tmp_path, "tar")
    with serving({"voc.tar": content}, cut=["voc.tar"]) as (address, starts):
        entry = ",".join(f"{key}:'{value}'" for key, value in vars(archive(f"{address}/voc.tar", content)).items())
        command = ["data", "data=voc07", f"data.archives=[{{{entry}}}]"]
        assert "data.download=true" in ssd(*command, status=2).err
        assert "run the command again" in ssd(*command, "data.download=true", status=2).err
        ssd(*command, "data.download=true", "out=o")
        requests = len(starts)
        ssd(*command, "data.download=true")
    assert (metrics("o")["images"], max(starts) >= 10**6, len(starts)) == (3, True, requests)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_a_wrong_checksum_is_refused_and_nothing_lands_outside(tmp_path, kind):
    content, root = packed(tmp_path, kind, "../../../escaped"), tmp_path / "deep/root"
    with serving({f"voc.{kind}": content}) as (address, _):
        with pytest.raises(UserError, match="checksum"):
            archive(f"{address}/voc.{kind}", b"other").fetch(root)
        if kind == "tar":
            with pytest.raises(UserError, match="outside"):
                archive(f"{address}/voc.tar", content).fetch(root)
        else:
            archive(f"{address}/voc.zip", content).fetch(root)
            assert len(Catalog(root).whole) == 3
    assert not list(tmp_path.rglob("escaped"))


def test_a_tar_file_is_unpacked_by_a_python_whose_tarfile_has_no_filters(tmp_path, monkeypatch):
    """As in Python 3.11.2, which Debian 12 has."""
    content, extractall = packed(tmp_path, "tar"), tarfile.TarFile.extractall
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda tar, path: extractall(tar, path))
    with serving({"voc.tar": content}) as (address, _):
        archive(f"{address}/voc.tar", content).fetch(tmp_path / "root")
    assert len(Catalog(tmp_path / "root").whole) == 3


def test_a_silent_host_ends_a_download(tmp_path, monkeypatch):
    monkeypatch.setattr("ssd_lightning.download.TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UserError, match="timed out"):
        archive(f"http://127.0.0.1:{silent.getsockname()[1]}/voc.tar", b"").fetch(tmp_path)


def test_a_data_set_with_no_splits_is_counted_without_a_splits_name(tmp_path):
    catalog = Catalog(write_voc(tmp_path, {str(n): voc_object((1 + n, 1, 50, 60)) for n in range(4)}))
    catalog.split("all")
    assert catalog.notes()[0] == f"{tmp_path}: 4 images; 1 class."
