from pathlib import Path

import pytest
import torch

from tests.helpers import TINY, assert_same, table
from tests.runs.interrupt import INTERRUPT
from tests.runs.scenes import write_scenes

SSD300 = ("experiment=ssd300", "backbone.pretrained=false", "data.batch_size=2", "logger=csv")


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param((*TINY, "data.batch_size=2", "trainer.max_epochs=auto", "backbone.frozen=false"), id="tiny"),
        pytest.param(SSD300, id="ssd300", marks=pytest.mark.slow),
    ],
)
def test_a_training_of_max_steps_that_is_killed_resumes_to_the_undisturbed_weights(ssd, recipe):
    write_scenes(Path("scenes"), range(5), train=range(4), val=[4])
    # An epoch has two steps. The matcher kills its worker in the fourth, after one validation batch.
    faulty = ("matcher._target_=tests.faults.Faulty", "matcher.fault=die", "matcher.after=5")
    steps = ("trainer.max_steps=5", "trainer.check_val_every_n_epoch=1")
    command = ("train", "-m", *recipe, "data.root=scenes", "data.train=train", "data.val=val", *steps, *faulty)
    Path("fault").touch()
    ssd(*command, "out=killed", status=1)
    Path("fault").unlink()
    [last] = Path("killed").rglob("last.ckpt")
    assert torch.load(last)["global_step"] == 2
    ssd(*command, "out=killed")
    ssd(*command, "out=undisturbed")

    def outcome(out):
        [last], [best], [history] = (Path(out).rglob(name) for name in ("last.ckpt", "best.ckpt", "history.csv"))
        tensors = {name: value for name, value in torch.load(last)["state_dict"].items() if torch.is_tensor(value)}
        return [tensors, torch.load(best)["head"], torch.load(best)["backbone"]], table(history)

    (resumed, its_history), (undisturbed, history) = outcome("killed"), outcome("undisturbed")
    assert_same(resumed, undisturbed)
    assert its_history == history
    assert len(history) == 3


def test_a_damaged_last_checkpoint_is_named_and_nothing_is_lost(ssd):
    Path("fault").touch()
    command = ("train", *TINY, INTERRUPT, "out=o")
    ssd(*command, status=130)
    Path("fault").unlink()
    best, last = Path("o/best.ckpt").read_bytes(), Path("o/last.ckpt")
    last.write_bytes(last.read_bytes()[:1000])
    assert "last.ckpt is damaged" in ssd(*command, status=2).err
    assert Path("o/best.ckpt").read_bytes() == best
    last.unlink()
    ssd(*command)
