"""What a command does with the runs in its `out` once the code or the data has moved or changed."""

import shutil
from pathlib import Path

import pytest
import torch

from ssd_lightning.runs import source
from ssd_lightning.runs.folder import Run
from ssd_lightning.runs.provenance import environment
from tests.helpers import TINY, assert_same, snapshot, table, voc_object, weights, write_voc

MATCHER = '''
"""Mine."""
from ssd_lightning.training import SSDMatcher
from {name}_helper import FACTOR

class Mine(SSDMatcher):
    def check(self):
        raise ValueError("no")
'''


@pytest.fixture
def mine(ssd, tmp_path, monkeypatch):
    """Writes a data set, and a matcher that imports a second file. Returns the overrides that name them."""
    write_voc(tmp_path / "voc", dict.fromkeys("abcde", voc_object((1, 1, 50, 50))))
    Path(f"{tmp_path.name}.py").write_text(MATCHER.format(name=tmp_path.name))
    Path(f"{tmp_path.name}_helper.py").write_text("FACTOR = 1")
    monkeypatch.syspath_prepend(tmp_path)
    return "data.root=voc", f"matcher._target_={tmp_path.name}.Mine"


def change(what):
    if what == "code":
        Path(f"{Path.cwd().name}_helper.py").write_text("FACTOR = 2")
    else:
        write_voc(Path("voc"), {"a": voc_object((1, 1, 50, 51))})


def column(name, path="o/results.csv"):
    return [row.get(name) for row in table(path)]


@pytest.mark.parametrize(
    ("file", "addition", "counts"),
    [
        ("training/losses.py", "# a comment", False),
        ("training/losses.py", '"""A docstring."""', False),
        ("training/losses.py", "SCALE = 2", True),
        ("data/geometry.py", "SCALE = 2", True),
        ("evaluation/voc.py", "SCALE = 2", True),
        ("cli/help.py", "MORE = 'help'", False),
        ("report/conclusion.py", "MORE = 'words'", False),
        ("inference/video.py", "CODEC = 'av1'", False),
    ],
)
def test_a_training_depends_on_the_code_that_can_change_its_result(monkeypatch, file, addition, counts):
    before = source.code_digests(["ssd_lightning.commands.train"])
    path = Path(source.__file__).parents[1] / file
    monkeypatch.setitem(source._OUR_FILES, path, path.read_bytes() + addition.encode())
    assert (source.code_digests(["ssd_lightning.commands.train"]) != before) == counts


def test_comments_docstrings_and_messages_in_the_users_code_restart_nothing(ssd, mine, tmp_path):
    command = ("anchors", "-m", *mine, "anchors.k=1,3", "out=o")
    ssd(*command)
    file = Path(f"{tmp_path.name}.py")
    file.write_text(file.read_text().replace("Mine.", "My matcher.").replace('"no"', '"No."') + "\n# a comment\n")
    assert "done: 2." in ssd(*command).out


def test_moved_data_and_a_moved_checkpoint_are_the_same(ssd, mine):
    ssd("train", *TINY, "data.root=voc", "out=start")
    command = ("train", "-m", *TINY, "hydra/launcher=basic", "out=o")
    ssd(*command, "data.root=voc", "checkpoint=start", "seed=0")
    Path("voc").rename("renamed")
    Path("start").rename("moved")
    assert "Results:" in ssd("train", *TINY, "data.root=renamed", "out=moved").out
    assert "done: 1." in ssd(*command, "data.root=renamed", "checkpoint=moved", "seed=0,1").out
    assert column("seeds", "o/variants.csv") == ["2"]
    roots = {Run.read(Path("o", name)).config["data"]["root"] for name in column("run")}
    assert roots == {str(Path("renamed").resolve())}


@pytest.mark.parametrize(("what", "named"), [("code", "_helper"), ("data", "the data")])
def test_after_a_change_it_says_what_changed_and_keeps_the_old_rows_apart(ssd, mine, what, named):
    command = ("anchors", "-m", *mine, "anchors.k=1,3", "out=o")
    ssd(*command)
    old = {path: content for path, content in snapshot("o").items() if path.parent != Path("o")}
    change(what)
    [note] = [line for line in ssd(*command).out.splitlines() if "2 finished runs" in line]
    assert named in note
    assert "reuse=true" in note
    assert old.items() <= snapshot("o").items()
    assert column(f"{what}_version") == sorted(column(f"{what}_version", "o/variants.csv")) == ["1", "1", "2", "2"]
    ssd("report", "o", f"{what}_version=2", "out=latest")
    assert len(table("latest/variants.csv")) == 2


@pytest.mark.parametrize("what", ["code", pytest.param("data", marks=pytest.mark.slow)])
def test_reuse_keeps_the_finished_runs_marks_them_and_lasts_until_it_is_withdrawn(ssd, mine, what):
    command = ("anchors", "-m", *mine, "anchors.k=1,3", "out=o")
    ssd(*command)
    change(what)
    assert "done: 2." in ssd(*command, "reuse=true").out
    assert f"reused from before a change to the {what}" in Path("o/report.html").read_text(encoding="utf-8")
    assert column("reused runs", "o/variants.csv") == ["1", "1"]
    assert "done: 2." in ssd(*command).out
    ssd(*command, "reuse=false")
    assert column("reused") == [None] * 4


def test_seeds_of_other_code_are_pooled_only_by_choice(ssd, mine):
    command = ("anchors", "-m", *mine, "augmented=true", "augment=ssd", "out=o")
    ssd(*command, "seed=0")
    change("code")
    assert "by its column code_version" in ssd(*command, "seed=1").out
    assert sorted(column("code_version", "o/variants.csv")) == ["1", "2"]
    ssd(*command, "seed=0,1", "reuse=true")
    assert [(row["seeds"], row["reused runs"]) for row in table("o/variants.csv")] == [("2", "1")]


def test_reuse_after_an_interrupted_restart_leaves_no_pending_rows(ssd, mine, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    command = ("anchors", "-m", *mine, "anchors.k=1,3", "out=o")
    ssd(*command)
    change("code")
    with monkeypatch.context() as patch:
        patch.setattr("ssd_lightning.runs.folder.Run.finish", interrupt)
        ssd(*command, status=130)
    assert column("status") == ["finished", "finished", "pending", "pending"]
    ssd(*command, "reuse=true")
    assert column("status") == ["finished", "finished"]


def test_reuse_never_takes_another_variant_or_another_data_set(ssd, mine):
    ssd("anchors", "-m", *mine, "anchors.k=1", "out=o")
    shutil.copytree("voc", "other")
    write_voc(Path("other"), {"f": voc_object((1, 1, 9, 9))})
    change("code")
    for other in ("anchors.k=3", "anchors.zoom=1", "data.root=other", "anchors=fast"):
        said = ssd("anchors", "-m", *mine, "anchors.k=1", other, "reuse=true", "dry_run=true", "out=o").out
        assert "done: 0." in said


@pytest.mark.parametrize("what", ["code", pytest.param("data", marks=pytest.mark.slow)])
def test_a_single_run_is_never_overwritten_and_can_be_reused(ssd, mine, what):
    command = ("anchors", *mine, "out=o")
    ssd(*command)
    before = snapshot("o")
    assert "anchors.k (from 4 to 2)" in ssd(*command, "anchors.k=2", "reuse=true", status=2).err
    change(what)
    refusal = ssd(*command, status=2).err
    assert f"a change to the {what}" in refusal
    assert "reuse=true" in refusal
    assert snapshot("o") == before
    assert "This run is reused" in ssd(*command, "reuse=true").out
    assert {path.name for path, content in snapshot("o").items() if content != before[path]} == {"run.json"}


@pytest.mark.slow
def test_reuse_resumes_a_training_that_was_interrupted_before_the_code_changed(ssd, monkeypatch):
    Path("fault").touch()
    command = ("train", *TINY, "trainer.callbacks=[{_target_:tests.faults.FillDisk}]")
    ssd(*command, "out=o", status=2)
    Path("fault").unlink()
    path = Path(source.__file__).parents[1] / "training/losses.py"
    monkeypatch.setitem(source._OUR_FILES, path, path.read_bytes() + b"UNUSED = 1")
    assert "the code of ssd_lightning.training.losses" in ssd(*command, "out=o", status=2).err
    assert "1 interrupted run" in ssd(*command, "reuse=true", "out=o").out
    ssd(*command, "out=undisturbed")
    assert_same(weights("o"), weights("undisturbed"))
    assert Run.read(Path("o")).reused


@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_the_machine_is_described_where_the_driver_is_too_old_for_cuda(monkeypatch, accelerator):
    def start_cuda(*arguments):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", start_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", start_cuda if accelerator == "cpu" else lambda: False)
    assert environment.__wrapped__(accelerator)["gpus"] == []
