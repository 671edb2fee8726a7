"""Races and cross-validation. A race's scores are scripted, so that its decisions are known beforehand."""

from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from ssd_lightning import load_sweep
from ssd_lightning.files import write_json
from tests.helpers import TINY, table
from tests.report.conftest import DETAILS

# By k. The first two are close, the third is out of reach of seeds and not of the images' noise, and the rest are poor.
SCORES = {1: 0.600, 2: 0.602, 3: 0.570, 4: 0.3, 5: 0.2, 6: 0.1}
RACE = ("train", "-m", *TINY, "hydra/sweeper=race", "anchors.k=1,2,3,4,5,6", "seed=0,1,2", "out=o")


@pytest.fixture
def trained(monkeypatch):
    """Replaces the training, and returns each one's k, seed and whether it was joint."""
    calls = []

    def scripted(self, work, groups, out):
        for group in groups:
            for run in group.runs:
                k, seed, joint = run.config["anchors"]["k"], run.config["seed"], run.config["joint"]
                if (k, seed, joint) == (1, 1, False) and Path("interrupt").exists():
                    raise KeyboardInterrupt
                calls.append((k, seed, joint))
                if k == 2 and not joint and Path("diverge").exists():
                    run.end("diverged", "It diverged.")
                    continue
                score = SCORES[k] + 0.01 * (-1) ** seed
                evaluation = {"monitor": "val/voc07_map", "images": 500, "split": "same", "latency": 1}
                resampled = np.random.default_rng(k).normal(score, 0.02, 500).tolist()
                write_json(run.folder / "evidence.json", evaluation | DETAILS | {"resampled": resampled})
                heads = {"joint_heads": len(group.trainings)} if joint else {}
                run.finish({"val/voc07_map": score, "anchors": k, "parameters": k} | heads)

    monkeypatch.setattr("ssd_lightning.sweep.local.LocalExecutor.run", scripted)
    return calls


def statuses():
    rows = table("o/results.csv")
    return {k: [row["status"] for row in rows if row["anchors.k"] == str(k)] for k in SCORES}


def test_it_screens_jointly_trains_the_contenders_and_gives_seeds_to_the_close_ones(ssd, trained):
    said = ssd(*RACE, "backbone.frozen=false").out
    assert trained[:6] == [(k, 0, True) for k in SCORES]
    assert Counter(k for k, _, joint in trained if not joint) == {1: 3, 2: 3, 3: 1}
    assert statuses() == {
        **dict.fromkeys((1, 2), ["finished"] * 3),
        3: ["finished", "skipped", "skipped"],
        **dict.fromkeys((4, 5, 6), ["eliminated"] * 3),
    }
    rows = table("o/variants.csv")
    assert [row["anchors.k"] for row in rows] == list("213456")
    assert rows[3]["race"] == "Eliminated in the joint screening: it scored 0.310 to the 0.612 of anchors.k=2."
    assert "A race left 11 of the 18 runs untrained, and eliminated 3 of the 6 variants." in said
    assert "trained jointly" not in said
    has_effects = ["The effect of each key" in Path(out, "report.html").read_text() for out in ("o", "o/screening")]
    assert has_effects == [False, True]


def test_on_a_frozen_backbone_the_first_seed_screens(ssd, trained):
    ssd(*RACE)
    assert not any(joint for *_, joint in trained)
    assert statuses()[4] == ["finished", "eliminated", "eliminated"]
    assert "Eliminated after 1 of its seeds" in table("o/variants.csv")[3]["race"]


def test_it_resumes_without_repeating_a_training_and_the_plain_sweep_trains_the_rest(ssd, trained):
    Path("interrupt").touch()
    ssd(*RACE, "backbone.frozen=false", status=130)
    Path("interrupt").unlink()
    ssd(*RACE, "backbone.frozen=false")
    assert len(trained) == len(set(trained)) == 6 + 7
    ssd(*RACE, "backbone.frozen=false", "hydra/sweeper=grid")
    assert len(trained) == len(set(trained)) == 6 + 18
    assert {row["status"] for row in table("o/results.csv")} == {"finished"}


@pytest.mark.parametrize(
    ("option", "reason"), [("margin=0.1", "more than 0.1"), ("minutes=1e-9", "minutes were spent")]
)
def test_it_stops_at_the_margin_or_when_its_time_is_spent(ssd, trained, option, reason):
    ssd(*RACE, f"hydra.sweeper.{option}")
    assert len(trained) == 6
    assert reason in table("o/variants.csv")[0]["race"]


def test_a_variant_that_diverges_gets_no_further_seed(ssd, trained):
    Path("diverge").touch()
    ssd(*RACE, status=1)
    assert statuses()[2] == ["diverged", "eliminated", "eliminated"]
    assert load_sweep("o").best.swept == {"anchors.k": 1}


def test_a_dry_run_gives_the_least_and_the_greatest_cost(ssd):
    said = ssd(*RACE, "backbone.frozen=false", "data.size=64,96", "dry_run=true").out
    assert "2 joint trainings to screen 12 runs, and then from 1 to 36 trainings" in said
    assert "costs from 6 to 18 trainings" in ssd(*RACE, "dry_run=true").out
    assert not Path("o").exists()


@pytest.mark.slow
def test_a_race_of_real_trainings_has_a_row_for_every_run(ssd):
    ssd("train", "-m", *TINY, "hydra/sweeper=race", "backbone.frozen=false", "anchors.k=1,2,4", "seed=0,1", "out=o")
    assert [row["joint_heads"] for row in table("o/screening/results.csv")] == ["3"] * 3
    assert len(table("o/results.csv")) == 6
    assert not load_sweep("o").best.joint


def test_a_variants_row_pools_its_folds(ssd):
    whole_split = [text for text in TINY if "limit_val" not in text]
    ssd("train", "-m", *whole_split, "data.folds=2", "anchors.k=1,4", "out=o")
    rows, study = table("o/results.csv"), load_sweep("o")
    assert [(row["anchors.k"], row["data.fold"]) for row in rows] == [("1", "0"), ("1", "1"), ("4", "0"), ("4", "1")]
    assert study.keys == ["anchors.k"]
    for variant in study.variants:
        own = [float(row["val/voc07_map"]) for row in rows if row["anchors.k"] == str(variant.swept["anchors.k"])]
        assert variant.score == pytest.approx(fmean(own))
        assert variant.scored_images == 192 + 64
        assert variant.verdict
