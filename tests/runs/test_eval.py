import os
from pathlib import Path

import pytest
import torch

from ssd_lightning.cli.main import run
from ssd_lightning.model import Backbone
from tests.helpers import TINY, metrics, table, voc_object, write_image, write_voc

WHOLE = (*TINY, "trainer.limit_val_batches=1.0")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    assert (
        run(
            [
                "train",
                "-m",
                *WHOLE,
                "backbone.name=resnet18",
                "backbone.pretrained=true",
                "nms.iou=0.3,0.6",
                f"out={out}",
            ]
        )
        == 0
    )
    return [out / row["run"] for row in table(out / "results.csv")]


def test_a_checkpoint_alone_scores_to_its_runs_figures(ssd, trained):
    Path("copy.ckpt").write_bytes((trained[1] / "best.ckpt").read_bytes())
    ssd("eval", "checkpoint=copy.ckpt", "out=o")
    assert metrics("o") == {
        name: value for name, value in metrics(trained[1]).items() if name not in ("epoch", "seconds")
    }
    assert Path("copy.ckpt").stat().st_size < 200_000  # the frozen backbone is not in it


def test_a_trained_backbone_and_its_average_are_in_the_checkpoint(ssd):
    ssd("train", *WHOLE, "backbone.frozen=false", "ema=0.9", "out=run")
    ssd("eval", "checkpoint=run", "out=o")
    assert metrics("o").items() <= metrics("run").items()


def test_the_split_names_the_figures(ssd, trained):
    ssd("eval", f"checkpoint={trained[0]}", "split=test", "out=o")
    assert metrics("o")["test/loss"] != metrics(trained[0])["val/loss"]


def test_a_sweep_of_nms_is_one_forward_pass(ssd, trained, monkeypatch):
    ssd("eval", "-m", f"checkpoint={trained[0]}", "nms.iou=0.3,0.6", "nms.score=0.01,0.9", "data.cache_gb=0", "out=o")
    rows = table("o/results.csv")
    assert [float(rows[i]["val/mar_100"]) for i in (0, 2)] == [metrics(run)["val/mar_100"] for run in trained]
    assert rows[1]["val/mar_100"] == "0.0"

    from ssd_lightning.commands.evaluate import evaluate_group
    from ssd_lightning.runs.folder import Group

    [group], seen, forward = Path("o/groups").iterdir(), [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, images, *taps: seen.append(len(images)) or forward(self, images, *taps)
    )
    evaluate_group(Group.read(group.resolve()))
    assert sum(seen) - seen.count(1) == 64  # single images measure the maps and the latency


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "either checkpoint=RUN or detections=PATH"),
        ("checkpoint=nowhere", "There is no checkpoint at"),
        ("checkpoint={run}/config.yaml", "is damaged, or is not a detector of ours"),
        ("checkpoint={run} anchors.k=3", "anchors.k is not a setting"),
        ("checkpoint={run} nms.iuo=0.5", "did you mean nms.iou?"),
        ("checkpoint={run} split=tset", "split=tset is not a split"),
        ("checkpoint={run} out={run}", "choose another out"),
        ("detections=d.json", "add data.root=DIR"),
    ],
)
def test_mistakes(ssd, trained, overrides, message):
    assert message in ssd("eval", *overrides.format(run=trained[0]).split(), status=2).err


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("target", ["os.mkdir", "ssd_lightning.files.os.mkdir", "ssd_lightning.model.nms", Trap()])
def test_a_strangers_checkpoint_runs_no_code(ssd, trained, target):
    content = torch.load(trained[0] / "best.ckpt", weights_only=True)
    content["config"]["matcher"] = {"_target_": target, "path": "ran"}
    torch.save(content, "stranger.ckpt")
    error = ssd("eval", "checkpoint=stranger.ckpt", status=2).err
    assert ("trust=true" if isinstance(target, str) else "is damaged") in error
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "hidden",
    [
        {"threshold": [[{"_target_": "os.mkdir", "path": "ran"}]]},
        {"threshold": {"_target_": "ssd_lightning.data.Catalog", "root": "ran", "download": True}},
        {"a": {"b": {"_target_": "os.mkdir", "path": "ran"}}, "a.b": {"_target_": "ssd_lightning.model.NMS"}},
    ],
)
def test_a_target_cannot_hide_in_a_checkpoint(ssd, trained, hidden):
    content = torch.load(trained[0] / "best.ckpt", weights_only=True)
    content["config"]["matcher"] |= hidden
    torch.save(content, "stranger.ckpt")
    for command, *more in (["eval"], ["train"], ["export"], ["predict", f"source={trained[0]}"]):
        assert "trust=true" in ssd(command, "checkpoint=stranger.ckpt", *more, status=2).err
    assert not Path("ran").exists()


def test_the_held_out_images_stay_the_same_when_the_data_set_grows(ssd):
    def add(numbers):
        write_voc(Path("voc"), {f"{n:02}": voc_object((1, 1, 9 + n, 50)) for n in numbers})
        for n in numbers:
            write_image(Path(f"voc/JPEGImages/{n:02}.jpg"), (60 + n, 80))

    add(range(1, 21))
    ssd("train", *WHOLE, "data.root=voc", "out=run")
    add([0, 30, 31])
    ssd("eval", "checkpoint=run", "out=o")
    assert metrics("o").items() <= metrics("run").items()
    assert "19 train, 4 val" in ssd("train", "checkpoint=run", "dry_run=true").out
    assert "was trained on" in ssd("eval", "checkpoint=run", "data.holdout=0.5", status=2).err


def test_a_users_own_class_needs_trust(ssd):
    ssd("train", *WHOLE, "matcher._target_=tests.faults.PlainMatcher", "out=run")
    ssd("eval", "checkpoint=run", "out=o", status=2)
    ssd("eval", "checkpoint=run", "trust=true", "out=o")
    assert metrics("o").items() <= metrics("run").items()


@pytest.mark.parametrize(("key", "value", "message"), [("ssd_lightning", 99, "upgrade"), ("backbone", "0", "changed")])
def test_a_checkpoint_that_cannot_be_honoured_is_refused(ssd, trained, key, value, message):
    torch.save(torch.load(trained[0] / "best.ckpt", weights_only=True) | {key: value}, "other.ckpt")
    assert message in ssd("eval", "checkpoint=other.ckpt", status=2).err
