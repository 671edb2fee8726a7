"""Several heads on one backbone that trains."""

from pathlib import Path

import pytest
import torch

from ssd_lightning import load_sweep
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.training.joint import balance_gradients, share_among_heads
from tests.helpers import TINY, assert_same, assert_same_sweeps, metrics, table

JOINT = ("train", "-m", *TINY, "backbone.frozen=false", "augment=none", "joint=true")


def backbones(out):
    rows = [row for row in table(f"{out}/results.csv") if row["status"] == "finished"]
    return [Checkpoint.load(Path(out, row["run"], "best.ckpt"), trust=True).backbone for row in rows]


def test_each_heads_gradient_counts_at_the_median_norm():
    gradients = [
        [torch.tensor([1.0, 0]), None],
        [torch.tensor([0, 3.0]), torch.tensor([4.0])],
        [None, torch.tensor([-1e6])],
    ]
    first, second = balance_gradients(gradients)  # the norms are 1, 5 and a million
    assert (first.tolist(), second.tolist()) == (pytest.approx([5 / 3, 1]), pytest.approx([-1 / 3]))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 0.0])
def test_neither_the_number_of_heads_nor_a_diverged_one_changes_the_backbones_gradient(bad):
    feature_map = torch.tensor([1.0, 2.0], requires_grad=True)
    *heads, diverged, _unused = share_among_heads({0: feature_map}, 7)
    (sum(head[0].square().sum() for head in heads) + (diverged[0] * bad).sum()).backward()
    assert feature_map.grad.tolist() == pytest.approx([2, 4])


def test_each_variant_gets_a_checkpoint_that_works_alone_and_the_report_says_that_it_is_joint(ssd):
    said = ssd(*JOINT, "anchors.k=1,4", "loss=multibox,focal", "ema=0.5", "trainer.max_epochs=3", "out=o").out
    assert "Groups: 1." in said
    assert "trained jointly" in load_sweep("o").conclusion
    rows = table("o/results.csv")
    assert {row["joint_heads"] for row in rows} == {"4"}
    for row in (rows[0], rows[-1]):
        ssd("eval", f"checkpoint=o/{row['run']}", "trainer.limit_val_batches=2", f"out=scored/{row['run']}")
        assert metrics(f"scored/{row['run']}")["val/loss"] == pytest.approx(float(row["val/loss"]), rel=1e-4)
    by_epoch = {}
    for row, backbone in zip(rows, backbones("o"), strict=True):
        assert_same(by_epoch.setdefault(row["epoch"], backbone), backbone)


@pytest.mark.slow
def test_joint_scores_share_no_verdict_with_separate_ones(ssd):
    ssd(*JOINT, "anchors.k=1,4", "joint=true,false", "out=o")
    study = load_sweep("o")
    assert [variant.verdict for variant in study.ranked] == [""] * 4
    assert "Some variants were trained jointly and some alone" in study.conclusion


@pytest.mark.slow
def test_a_head_that_raises_leaves_the_backbone_as_it_is_without_that_head(ssd):
    Path("fault").touch()
    faulty = (*JOINT, "matcher._target_=tests.faults.Faulty", "anchors.k=1,4")
    ssd(*faulty, "matcher.fault=null,error", "out=with", status=1)
    ssd(*faulty, "out=without")
    assert [row["status"] for row in table("with/results.csv")] == ["finished", "failed"] * 2
    assert_same(backbones("with"), backbones("without"))


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_it_resumes_to_the_same_weights(ssd, devices):
    # The matcher is called four times in an epoch, and kills its worker in the second.
    faulty = ("matcher._target_=tests.faults.Faulty", "matcher.fault=die", "matcher.after=6")
    sweep = (*JOINT, *faulty, "anchors.k=1,4", "ema=0.5", f"trainer.devices={devices}")
    Path("fault").touch()
    ssd(*sweep, "out=killed", status=1)
    assert any(Path("killed").rglob("last.ckpt"))
    Path("fault").unlink()
    ssd(*sweep, "out=killed")
    ssd(*sweep, "out=undisturbed")
    assert_same_sweeps("killed", "undisturbed")
    assert_same(backbones("killed"), backbones("undisturbed"))


def test_a_large_sweep_is_split_by_group_size_and_other_keys_get_backbones_of_their_own(ssd):
    sweep = (*JOINT, "anchors.k=1,2,3,4", "optimizer.lr=0.1,0.2", "dry_run=true")
    assert "Groups: 2." in ssd(*sweep, "hydra.launcher.workers=8").out
    assert "Groups: 4." in ssd(*sweep, "hydra.launcher.group_size=3").out


def test_a_frozen_backbone_is_refused(ssd):
    assert "add backbone.frozen=false" in ssd("train", *TINY, "joint=true", status=2).err
