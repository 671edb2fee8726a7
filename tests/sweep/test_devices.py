"""Processes on the CPU, over gloo, stand in for GPUs."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import yaml

from tests.helpers import TINY, assert_same_sweeps, metrics, table, weights
from tests.runs.wandb_files import offline_run

WHOLE = (*TINY, "trainer.limit_val_batches=1.0", "trainer.precision=32")
LEARNED = (".weight", ".bias")


def test_under_ddp_a_group_trains_each_job_once_and_as_it_would_alone(ssd):
    command = ("train", "-m", *TINY, "trainer.devices=2", "ema=0.9", "anchors.k=1,3")
    ssd(*command, "logger=wandb", "out=together")
    ssd(*command, "hydra/launcher=basic", "out=alone")
    assert_same_sweeps("together", "alone")
    for row in table("together/results.csv"):
        assert [entry.get("epoch") for entry in offline_run(Path("together") / row["run"]).history] == [1, 2]


def test_a_backbone_with_unused_stages_trains_under_ddp_and_scores_as_in_one_process(ssd):
    ssd("train", *WHOLE, "trainer.devices=2", "backbone.frozen=false", "anchors.grids=[16]", "ema=0.9", "out=o")
    ssd("eval", "checkpoint=o", "out=scored")
    assert metrics("scored") == pytest.approx({name: metrics("o")[name] for name in metrics("scored")}, abs=1e-6)


@pytest.mark.parametrize(
    "blind", [pytest.param(False, marks=pytest.mark.slow), True], ids=["all-find", "one-finds-nothing"]
)
def test_three_ranks_score_64_images_as_one_process_does(ssd, voc_mini, blind):
    real = (f"data.root={voc_mini}", "backbone.name=resnet18", "backbone.pretrained=true", "head.channels=32")
    ssd("train", *WHOLE, *real, "trainer.limit_train_batches=1.0", "out=run")
    command = ["eval", "checkpoint=run", "data.batch_size=7"]
    if blind:
        ssd(*command, "out=sighted")
        command += [
            "nms._target_=tests.faults.BlindToEveryThirdImage",
            "trainer.callbacks=[{_target_:tests.faults.Ids}]",
        ]
        ssd(*command, "data.batch_size=3", "split=train", "trainer.devices=3", "out=unpadded")
    ssd(*command, "out=one")
    ssd(*command, "trainer.devices=3", "out=three")
    assert metrics("one")["val/voc07_map"] > 0
    assert not blind or metrics("one")["val/mar_100"] < metrics("sighted")["val/mar_100"]
    assert metrics("three") == metrics("one") | {"val/loss": pytest.approx(metrics("one")["val/loss"], rel=1e-6)}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_trained_backbones_that_share_a_loader_end_as_they_would_alone(ssd, monkeypatch, devices):
    command = ("train", "-m", *TINY, "backbone.frozen=false", "anchors.grids=[16],[4,2]", f"trainer.devices={devices}")
    assert "Groups: 2." in ssd(*command, "ema=0.9", "out=alone").out
    monkeypatch.setattr("ssd_lightning.sweep.plan._is_frozen", lambda config: True)  # as they are grouped on a GPU
    assert "Groups: 1." in ssd(*command, "ema=0.9", "out=together").out
    assert_same_sweeps("together", "alone")


def test_each_member_counts_only_the_backbone_stages_that_its_grids_read(ssd):
    resnet = ("backbone.name=resnet18", "anchors.grids=[8,4],[4,2]", "trainer.max_epochs=1")
    assert "Groups: 1." in ssd("train", "-m", *TINY, *resnet, "out=o").out
    # torchvision's ResNet-18 has 11,689,512 parameters: 513,000 in its classifier, and 8,393,728 in `layer4`.
    for row, backbone in zip(table("o/results.csv"), (2_782_784, 11_176_512), strict=True):
        head = {name: value for name, value in weights(Path("o") / row["run"]).items() if name.endswith(LEARNED)}
        assert int(row["parameters"]) == backbone + sum(value.numel() for value in head.values())


def test_several_workers_share_a_cpu(ssd):
    assert "Groups: 2." in ssd("train", "-m", *TINY, "anchors.k=1,2,3", "hydra.launcher.workers=2", "out=o").out
    assert [row["status"] for row in table("o/results.csv")] == ["finished"] * 3


class ShortOfMemoryOnce(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        with Path(f"epochs-of-seed-{module.seed}").open("a") as file:
            file.write(str(trainer.current_epoch))
        if (module.seed, trainer.current_epoch) == (1, 1) and Path("fault").exists():
            Path("fault").unlink()
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


@pytest.mark.slow
def test_a_training_that_runs_out_of_memory_beside_another_loses_no_finished_epoch(ssd):
    callback = f"trainer.callbacks=[{{_target_:{__name__}.ShortOfMemoryOnce}}]"
    command = ("train", "-m", *TINY, callback, "seed=0,1", "hydra.launcher.workers=2")
    Path("fault").touch()
    ssd(*command, "out=disturbed")
    assert Path("epochs-of-seed-1").read_text() == "011"
    ssd(*command, "out=calm")
    assert_same_sweeps("disturbed", "calm")


def test_an_optuna_search_maximises_the_monitor_in_batches_that_share_a_backbone(ssd):
    example = Path(__file__).parents[2] / "experiments" / "search"
    small = ("hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=3")
    command = ("train", "--config-dir", example, "experiment=optuna", *TINY, *small, "out=o (1)")
    assert ssd(*command).out.count("Trainings: 3. Groups: 1.") == 2
    best = max(table("o (1)/results.csv"), key=lambda row: float(row["val/voc07_map"]))
    found = yaml.safe_load(Path("o (1)/optimization_results.yaml").read_text())
    assert found["best_value"] == float(best["val/voc07_map"]) > 0
    assert found["best_params"] == {key: float(best[key]) for key in ("anchors.zoom", "matcher.threshold")}
    assert ssd(*command).out.count("Trainings: 0.") == 2
