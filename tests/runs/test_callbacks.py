"""Lightning's callbacks and profiler on the command line."""

import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from tests.helpers import TINY, assert_same, assert_same_sweeps, metrics, table, weights

LIGHTNING = "_target_:pytorch_lightning.callbacks"
# At the lowest rate the loss never falls by 0.02, so that variant stops after its second validation.
EARLY_STOPPING = f"trainer.callbacks=[{{{LIGHTNING}.EarlyStopping,monitor:val/loss,patience:1,min_delta:0.02}}]"
TWO_RATES = (
    "train",
    "-m",
    *TINY,
    "trainer.max_epochs=4",
    "ema=0.9",
    "optimizer.lr=1e-6,0.01",
    "trainer.precision=32-true",
)


def histories(out):
    return {
        float(row["optimizer.lr"]): table(Path(out, row["run"], "history.csv")) for row in table(f"{out}/results.csv")
    }


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_early_stopping_keeps_the_group_and_gives_each_variant_the_result_that_it_has_alone(ssd, devices):
    command = (*TWO_RATES, EARLY_STOPPING, f"trainer.devices={devices}")
    assert "Groups: 1." in ssd(*command, "out=together").out
    ssd(*command, "hydra/launcher=basic", "out=alone")
    assert_same_sweeps("together", "alone")
    assert len(histories("together")[1e-6]) == 2 < len(histories("together")[0.01])


@pytest.mark.slow
@pytest.mark.parametrize("calls", [6, 10], ids=["before-the-stop", "after-the-stop"])
def test_a_group_with_early_stopping_resumes(ssd, calls):
    # The matcher is called four times in an epoch, and kills its worker in the second or the third.
    faulty = ("matcher._target_=tests.faults.Faulty", "matcher.fault=die", f"matcher.after={calls}")
    Path("fault").touch()
    ssd(*TWO_RATES, EARLY_STOPPING, *faulty, "out=killed", status=1)
    Path("fault").unlink()
    [last] = Path("killed").rglob("last.ckpt")
    assert torch.load(last)["global_step"] == calls // 2 - 1
    ssd(*TWO_RATES, EARLY_STOPPING, *faulty, "out=killed")
    ssd(*TWO_RATES, EARLY_STOPPING, *faulty, "out=undisturbed")
    assert_same_sweeps("killed", "undisturbed")
    assert len(histories("killed")[1e-6]) == 2


class StopTheSlowOne(pl.Callback):
    """Stops a member in the middle of the second epoch, between two validations."""

    def on_train_batch_end(self, trainer, module, *args):
        for member in module.active:
            if member.recipe.optimizer.lr < 1e-3 and trainer.global_step == 3:
                member.stop()


@pytest.mark.slow
def test_a_variant_that_is_stopped_in_mid_training_keeps_its_scores_and_its_best_checkpoint(ssd, monkeypatch):
    command = (*TWO_RATES, f"trainer.callbacks=[{{_target_:{__name__}.StopTheSlowOne}}]")
    assert "Groups: 2." in ssd(*command, "out=alone").out
    monkeypatch.setattr("ssd_lightning.sweep.plan._has_group_callback", lambda trainer: False)
    assert "Groups: 1." in ssd(*command, "out=together").out
    assert_same_sweeps("together", "alone")
    assert [bool(row["val/loss"]) for row in histories("together")[1e-6]] == [True, True]
    assert len(histories("together")[0.01]) == 4


def test_a_rate_monitor_a_model_checkpoint_and_a_profiler_write_in_the_runs_folder(ssd):
    rate_monitor = f"{{{LIGHTNING}.LearningRateMonitor,logging_interval:epoch}}"
    keep = f"{{{LIGHTNING}.ModelCheckpoint,monitor:val/loss,save_top_k:2}}"
    said = ssd("train", *TINY, f"trainer.callbacks=[{rate_monitor},{keep}]", "trainer.profiler=simple", "out=o").out
    assert [path.name for path in Path().iterdir()] == ["o"]
    rates = [
        float(row["lr-AdamW/pg1"]) for row in table("o/lightning_logs/version_0/metrics.csv") if row["lr-AdamW/pg1"]
    ]
    assert rates[1] == float(table("o/history.csv")[0]["train/lr"]) < rates[0]
    assert {path.name for path in Path("o/checkpoints").iterdir()} == {"epoch=0-step=2.ckpt", "epoch=1-step=4.ckpt"}
    assert "run_training_batch" in Path("o/fit-profile.txt").read_text()
    assert "fit-profile.txt" in said


@pytest.mark.slow
def test_a_training_that_a_callback_has_ended_does_not_go_on_after_a_resume(ssd, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    command = ("train", *TINY, "trainer.max_epochs=4", "optimizer.lr=1e-6", "trainer.precision=32-true", EARLY_STOPPING)
    with monkeypatch.context() as patch:
        patch.setattr("ssd_lightning.training.callbacks.recorder.Recorder.mark_trained", interrupt)
        ssd(*command, "out=interrupted", status=130)
    ssd(*command, "out=interrupted")
    ssd(*command, "out=undisturbed")
    assert len(table("interrupted/history.csv")) == 2
    assert_same(weights("interrupted"), weights("undisturbed"))


class Watch(pl.Callback):
    seen = set()  # noqa: RUF012

    def on_train_batch_start(self, trainer, module, *args, **kwargs):
        self.seen.add((signal.getsignal(signal.SIGTERM), module.cuda_graphs))

    on_validation_batch_start = on_train_batch_start


def test_the_trainer_leaves_sigterm_alone_and_cuda_graphs_reaches_the_module(ssd):
    handler = signal.getsignal(signal.SIGTERM)
    watch = f"trainer.callbacks=[{{_target_:{__name__}.Watch}}]"
    ssd("train", *TINY, watch, "cuda_graphs=true", "out=o")
    ssd("eval", "checkpoint=o", watch, "cuda_graphs=true", "out=scored")
    assert Watch.seen == {(handler, True)}
    seconds = metrics("o")["seconds"]
    ssd("train", *TINY, watch, "out=o")  # it is the same run
    assert (Watch.seen, metrics("o")["seconds"]) == ({(handler, True)}, seconds)
