import pytest

from ssd_lightning import load_sweep
from ssd_lightning.composition.composer import Composer
from ssd_lightning.errors import UserError
from tests.helpers import TINY, table


def planned(*arguments):
    jobs = Composer("train", [*arguments, "out=o"], multirun=True).grid()
    return [" ".join(text.lstrip("+") for text in job if "out=" not in text) for job in jobs]


def test_an_ablation_changes_one_key_at_a_time_and_shares_one_group(ssd):
    keys = "anchors.k=1,4", "matcher=choice(atss)", "matcher.threshold=choice(0.4)"
    said = ssd("train", "-m", *TINY, "hydra/sweeper=ablation", *keys, "out=o").out
    assert "Trainings: 4. Groups: 1." in said
    assert [(row["anchors.k"], row["matcher"], row["matcher.threshold"]) for row in table("o/results.csv")] == [
        ("4", "ssd", "0.5"),
        ("1", "ssd", "0.5"),
        ("4", "atss", ""),
        ("4", "ssd", "0.4"),
    ]
    study = load_sweep("o")
    assert study.baseline is study.variants[0]
    assert [change.size for change in map(study.differences.get, study.variants[1:])] == pytest.approx(
        [variant.score - study.baseline.score for variant in study.variants[1:]]
    )


def test_an_ablation_gives_every_seed_to_every_variant():
    assert planned("hydra/sweeper=ablation", "ema=0.9", "anchors.k=choice(1)", "seed=0,1") == [
        "ema=0.9 seed=0",
        "ema=0.9 seed=1",
        "anchors.k=1 ema=0.9 seed=0",
        "anchors.k=1 ema=0.9 seed=1",
    ]


def test_paired_values_go_together_in_a_grid_and_in_an_ablation():
    keys = "data.size=64,96", "optimizer.lr=0.1,0.2", "anchors.k=1,2", "hydra.sweeper.paired=[data.size,optimizer.lr]"
    pairs = "data.size=64 optimizer.lr=0.1", "data.size=96 optimizer.lr=0.2"
    assert planned(*keys) == [f"{pair} anchors.k={k}" for pair in pairs for k in (1, 2)]
    assert planned(*keys, "hydra/sweeper=ablation") == ["", *pairs, "anchors.k=1", "anchors.k=2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hydra/sweeper=ablation", "seed=0,1"), "needs values to try"),
        (("ema=0.9,0.99", "seed=0,1,2", "hydra.sweeper.paired=[ema,seed]"), "ema has 2 and seed has 3"),
        (("ema=0.9,0.99", "hydra.sweeper.paired=[ema,seed]"), "names seed, which is not swept"),
        (("ema=0.9,0.99", "hydra.sweeper.paired=ema"), "should list two or more keys"),
    ],
)
def test_a_mistake_in_the_combinations_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        planned(*arguments)
