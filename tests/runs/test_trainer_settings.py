from pathlib import Path

import pytest
import pytorch_lightning as pl

from ssd_lightning.training.trainer_config import fitted_to_splits
from tests.helpers import TINY, assert_same, metrics, table, weights
from tests.runs.scenes import write_scenes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.check_val_every_n_epoch=0", "trainer.check_val_every_n_epoch should be greater than 0"),
        ("trainer.accumulate_grad_batches=0", "trainer.accumulate_grad_batches should be greater than 0"),
        ("trainer.accumulate_grad_batches=1.5", "trainer.accumulate_grad_batches should be a valid integer"),
        ("trainer.gradient_clip_val=-1", "trainer.gradient_clip_val should be greater than or equal to 0"),
        ("trainer.val_check_interval=0", "trainer.val_check_interval should be greater than 0"),
        ("trainer.val_check_interval=3", "is more than the 2 batches of an epoch"),
        ("trainer.max_steps=null", "trainer.max_steps should be a valid integer"),
        ("trainer.max_time=5", "trainer.max_time should be a valid string"),
        ("trainer.max_time='00:00:00:00'", "leaves no time to train"),
        ("trainer.callbacks=[EarlyStopping]", "has 'EarlyStopping', which is no Callback"),
        ("trainer.profiler=true", "trainer.profiler should be a valid string"),
        ("trainer.strategy=ddp_spawn", "use ddp"),
        ("monitor=val/map_small", "have no small objects"),
        ("monitor=val/mar_large", "have no large objects"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_anything_is_written(ssd, overrides, message):
    write_scenes(Path("scenes"), range(20))  # each object has 40x40 pixels
    assert message in ssd("train", *TINY, "data.root=scenes", overrides, "out=o", status=2).err
    assert not Path("o").exists()


def test_a_size_that_the_data_has_is_a_monitor(ssd):
    write_scenes(Path("scenes"), range(5))
    assert "Trainings: 1" in ssd("train", *TINY, "data.root=scenes", "monitor=val/map_medium", "dry_run=true").out


@pytest.mark.parametrize(
    ("key", "typed", "settled"),
    [
        ("limit_train_batches", 0.1, 1),
        ("limit_train_batches", 0.2, 0.2),
        ("limit_val_batches", 0.4, 1),
        ("overfit_batches", 0.1, 1),
        ("overfit_batches", 0.4, 2),
    ],
)
def test_a_fraction_of_a_small_split_is_at_least_one_batch(key, typed, settled):
    config = {"trainer": {"devices": 1, key: typed}}
    assert fitted_to_splits(config, batch_size=8, val_images=10, train_images=40)[key] == settled


class Batches(pl.Callback):
    seen = []  # noqa: RUF012

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append(batch.targets.ids.tolist())


def test_overfit_batches_trains_on_the_same_images_in_every_epoch(ssd):
    watch = f"trainer.callbacks=[{{_target_:{__name__}.Batches}}]"
    ssd("train", *TINY, "trainer.overfit_batches=1", "trainer.max_epochs=4", watch, "out=o")
    assert Batches.seen == [list(range(8))] * 4
    losses = [float(row["train/loss"]) for row in table("o/history.csv")]
    assert losses[-1] < losses[0]


class StopAfterThreeEpochs(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 2


def test_a_training_that_a_callback_ends_between_validations_scores_its_last_weights(ssd):
    stop = f"trainer.callbacks=[{{_target_:{__name__}.StopAfterThreeEpochs}}]"
    ssd("train", *TINY, "trainer.max_epochs=60", "ema=0.9", stop, "out=o")
    assert [bool(row["val/loss"]) for row in table("o/history.csv")] == [False, False, True]
    assert metrics("o")["epoch"] == 3
    assert metrics("o")["val/loss"] == float(table("o/history.csv")[-1]["val/loss"])


@pytest.mark.slow
def test_a_passive_callback_changes_nothing(ssd):
    settings = (*TINY, "trainer.max_epochs=24", "trainer.limit_train_batches=1")
    ssd("train", *settings, "out=plain")
    ssd("train", *settings, "trainer.callbacks=[{_target_:pytorch_lightning.Callback}]", "out=watched")
    assert table("watched/history.csv") == table("plain/history.csv")
    assert_same(weights("watched"), weights("plain"))
