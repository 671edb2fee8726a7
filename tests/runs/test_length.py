from pathlib import Path

import pytest
import yaml

from ssd_lightning.training.trainer_config import resolve_length
from tests.helpers import TINY, composed, table


@pytest.mark.parametrize(
    ("typed", "images", "epochs", "every"),
    [
        ((), 10, 130, 10),
        ((), 160, 71, 5),
        ((), 4511, 13, 1),
        ((), 118_000, 8, 1),
        (("trainer.max_epochs=3",), 160, 3, 1),
        (("trainer.max_steps=100000",), 160, -1, 1),
        (("trainer.max_time='00:00:05:00'",), 160, 71, 5),
        (("trainer.callbacks=[{_target_:pytorch_lightning.Callback}]",), 160, 71, 5),
        (("trainer.check_val_every_n_epoch=2",), 160, 71, 2),
    ],
)
def test_the_length_follows_the_images_unless_it_is_typed(typed, images, epochs, every):
    trainer = resolve_length(composed(*typed)["trainer"], images)
    assert (trainer["max_epochs"], trainer["check_val_every_n_epoch"]) == (epochs, every)


@pytest.mark.slow
def test_a_run_records_the_length_that_it_chose_and_scores_its_last_epoch(ssd):
    ssd(
        "train",
        *TINY,
        "trainer.max_epochs=auto",
        "trainer.check_val_every_n_epoch=25",
        "trainer.limit_train_batches=1",
        "out=o",
    )
    assert yaml.safe_load(Path("o/config.yaml").read_text())["trainer"]["max_epochs"] == 65
    assert [row["epoch"] for row in table("o/history.csv") if row["val/loss"]] == ["25", "50", "65"]
