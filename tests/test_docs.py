"""The manual's `bash` and `python` examples run. Its `sh` examples need an installation, real data or a cluster."""

import json
import pkgutil
import re
import shlex
import sys
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pytest
import torch

from ssd_lightning import Detector
from ssd_lightning.config import leaves
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.model import NMS
from tests.helpers import TINY, assert_same, composed, metrics, quick_and_slow, table, weights, write_image
from tests.inference.test_video import write_video

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
_WITH_FILES = ("predict.md", "extending.md", "real-time.md")


def page_text(page):
    return (DOCS / page).read_text()


def section(title):
    """Returns the text under a heading of extending.md."""
    return page_text("extending.md").split(f"\n## {title}\n")[1].split("\n## ")[0]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_commands(ssd, text):
    lines = [line for block in blocks(text, "bash") for line in block.splitlines()]
    assert lines
    for line in lines:
        _, command, *arguments = shlex.split(line)
        chosen = {text.partition("=")[0] for text in arguments} - {"head"}  # another choice of a group has other keys
        short = [text for text in TINY if text.partition(".")[0] not in chosen]
        if "experiment=mobile" in arguments:  # which has strides
            short.remove("anchors.grids=[4,2]")
        if "trainer.max_epochs=4" in arguments:  # the example of pruning, which needs a detector that finds something
            short = [text for text in short if "limit" not in text] + ["anchors.grids=[8,5,3]"]
        if any(text.startswith("logger.") for text in arguments):
            short.remove("logger=csv")
        ssd(command, *(short if command in ("train", "lr", "promote") else ()), *arguments)


PAGES = [path.name for path in sorted(DOCS.glob("*.md")) if blocks(path.read_text(), "bash")]


@pytest.mark.parametrize(
    "page",
    quick_and_slow([page for page in PAGES if page not in _WITH_FILES], lambda page: page == "sweeps.md"),
)
def test_commands_run(ssd, page):
    run_commands(ssd, page_text(page))


@pytest.mark.slow
def test_the_examples_of_prediction_run(ssd):
    write_image(Path("photos/a.jpg"))
    run_commands(ssd, page_text("predict.md"))
    exec(blocks(page_text("predict.md"), "python")[0], {})
    assert Path("triangles.png").exists()


@pytest.mark.slow
def test_the_examples_of_real_time_detection_run(ssd, capsys):
    write_image(Path("photos/a.jpg"))
    write_video("street.mp4", range(3), Fraction(1, 10))
    run_commands(ssd, page_text("real-time.md"))
    capsys.readouterr()
    exec(blocks(page_text("real-time.md"), "python")[0], {})
    assert capsys.readouterr().out.count("tensor(") == 3


@pytest.mark.slow
def test_the_python_example_trains(ssd):
    scope = {}
    exec(blocks(section("In your own Trainer"), "python")[0], scope)
    assert all(member.figures[0]["voc07_map"] > 0 for member in scope["module"].members)
    assert list(Detector("k4.ckpt").categories) == scope["data"].classes


@pytest.mark.slow
def test_the_python_sweep_runs(ssd):
    scope = {}
    exec(blocks(section("Sweeps from Python"), "python")[0], scope)
    assert sorted(scope["table"]["anchors.k"]) == [1, 4]
    assert scope["same_study"].table().equals(scope["table"])


@pytest.fixture
def follow(ssd, monkeypatch):
    """Writes the files of one section of extending.md, and runs its commands."""

    def follow_section(title):
        text = section(title)
        for name, content in re.findall(r"In `(\S+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content)
        monkeypatch.setattr("sys.path", list(sys.path))  # the command adds the working directory
        run_commands(ssd, text)

    return follow_section


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "runs"),
    [("matcher", {"ssd": 2, "atss": 1, "threshold_only": 2}), ("loss", {"multibox": 1, "all_negatives": 2})],
)
def test_a_matcher_or_a_loss_plugs_in_with_one_file_and_one_yaml(follow, group, runs):
    follow(f"Adding a {group}")
    [results] = Path("outputs").glob("*/results.csv")
    assert Counter(row[group] for row in table(results)) == runs


@pytest.mark.slow
def test_a_backbone_plugs_in_with_one_file_and_one_yaml(follow):
    follow("Adding a backbone")
    [config] = Path("outputs").glob("*/config.yaml")
    assert "my_backbone.Plain" in config.read_text()


@pytest.mark.slow
def test_a_head_with_an_extra_output_is_trained_scored_run_and_exported(ssd, follow):
    follow("Adding an output to the head")
    runs = {row["head"]: Path("heads", row["run"]) for row in table("heads/results.csv")}
    assert float(table(runs["iou"] / "history.csv")[-1]["train/iou_loss"]) > 0
    assert "train/iou_loss" not in table(runs["fused"] / "history.csv")[-1]
    assert_same(weights(runs["iou"]), weights("iou"))  # it trains in a group as it does alone
    assert weights("iou")["extra.iou.0.weight"].shape == (4, 8, 1, 1)

    assert "trust=true" in ssd("eval", "checkpoint=iou", status=2).err
    ssd("eval", "checkpoint=iou", "trust=true", "trainer.limit_val_batches=2", "out=scored")
    assert metrics("scored")["val/loss"] == pytest.approx(metrics("iou")["val/loss"])

    write_image(Path("a.jpg"))
    ssd("predict", "checkpoint=iou", "trust=true", "source=a.jpg", "bfloat16=false", "nms.score=0", "out=found")
    predicted = json.loads(Path("found/detections.json").read_text())[0]["score"]
    exported = Detector("iou-onnx/detector.onnx", bfloat16=False, score=0)("a.jpg").scores[0].item()
    assert exported == pytest.approx(predicted, abs=1e-5)
    without_iou = Checkpoint.load(Path("iou/best.ckpt"), trust=True)
    without_iou.config["head"]["iou_power"] = 0
    without_iou.save(Path("plain.ckpt"))
    assert Detector("plain.ckpt", trust=True, bfloat16=False, score=0)("a.jpg").scores[0] > 1.05 * predicted


def test_an_nms_plugs_in_and_shares_a_training_with_the_shipped_ones(follow):
    follow("Adding an NMS")
    rows = table("suppression/results.csv")
    assert [(row["nms"], row["status"]) for row in rows] == [
        (name, "finished") for name in ("greedy", "soft", "agnostic", "fast")
    ]
    assert len(list(Path("suppression").rglob("last.ckpt"))) == 1

    # Each box overlaps the next by 7 / 13, and the first overlaps the last by 1 / 4.
    boxes = torch.tensor([[[0.0, 0, 0.5, 1], [0.15, 0, 0.65, 1], [0.3, 0, 0.8, 1]]])
    scores = torch.tensor([[[0.9], [0.8], [0.7]]])
    assert NMS()(boxes, scores).anchor.tolist() == [0, 2]
    assert pkgutil.resolve_name("fast_nms.FastNMS")()(boxes, scores).anchor.tolist() == [0]


def test_lightnings_early_stopping_and_a_callback_of_ones_own_run(follow):
    follow("Callbacks")
    assert [row["status"] for row in table("early/results.csv")] == ["finished"] * 2
    assert len(list(Path("early").rglob("last.ckpt"))) == 1
    assert len(table("given-up/history.csv")) == metrics("given-up")["epoch"] == 1


def test_the_reference_has_every_key_and_no_other():
    keys = (DOCS / "reference.md").read_text().split("## Files")[0]
    listed = {key for cell in re.findall(r"^\| (`.*?) \|", keys, re.MULTILINE) for key in re.findall(r"`(.*?)`", cell)}
    real = {".".join(key.split(".")[:2]) for key, _ in leaves(composed()) if not key.endswith("_target_")}
    real = {re.sub(r"^(trainer|logger)\..*", r"\1.*", key) for key in real}
    assert listed == real | {"out", "dry_run", "reuse", "augment.geometry", "augment.transforms", "augment.mix"}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md"), *(ROOT / "experiments").rglob("*.md")]:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else [""]
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page
