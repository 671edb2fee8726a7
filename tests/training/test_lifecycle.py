"""A member is stopped, scored and saved on its own, and Lightning's callbacks work on a group."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import TorchSyncBatchNorm

from ssd_lightning import UserError
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.model import TimmBackbone
from ssd_lightning.training import AdamW, MultiBoxLoss, SSDModule
from ssd_lightning.training.cuda_graphs import CudaGraphs
from tests.helpers import assert_same, quiet_trainer, table
from tests.training.test_module import SMALL, build, fit, state

LEARNING = replace(SMALL, optimizer=AdamW(0.01))
STALLED = replace(SMALL, optimizer=AdamW(1e-6), ema=0.9)


class StopAt(pl.Callback):
    """Stops the first member after some steps, as a race would."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step == self.step:
            module.members[0].stop()
            self.weights = {name: value.clone() for name, value in state(module.members[0]).items()}


def test_a_stopped_member_keeps_its_weights_and_can_still_be_scored():
    stop = StopAt(4)
    module = fit([LEARNING, LEARNING], callbacks=[stop], max_epochs=3)
    stopped, other = module.members
    assert module.active == module.last_scored == [other]
    assert_same(state(stopped), stop.weights)
    assert not stopped.head.locate[0].weight.equal(other.head.locate[0].weight)
    [metrics] = quiet_trainer(limit_val_batches=1).validate(module, module.trainer.datamodule, verbose=False)
    assert metrics["0/val/loss"] > metrics["1/val/loss"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 6),
        pytest.param({"min_epochs": 3}, 9, marks=pytest.mark.slow),
        pytest.param({"min_steps": 7}, 7, marks=pytest.mark.slow),
        pytest.param({"val_check_interval": 2}, 5, marks=pytest.mark.slow),
    ],
)
def test_early_stopping_stops_each_member_where_it_would_stop_alone(options, steps):
    def trained(recipes):
        # The first validation sets the best, and the stalled recipe cannot improve on it in the second.
        stop = EarlyStopping("val/loss", patience=1, min_delta=0.1)
        return fit(recipes, callbacks=[stop], max_epochs=4, **options)

    group, stalled, learning = trained([STALLED, LEARNING]), trained(STALLED), trained(LEARNING)
    assert stalled.global_step == steps < learning.global_step == group.global_step
    assert group.members[0].stop_reason.status == "finished"
    assert_same([state(member) for member in group.members], [state(stalled.members[0]), state(learning.members[0])])


def test_early_stopping_on_one_members_own_metric_stops_the_trainer():
    stop = EarlyStopping("0/val/loss", patience=1, min_delta=0.1)
    assert fit([STALLED, LEARNING], callbacks=[stop], max_epochs=4).global_step == 6


def test_a_model_checkpoint_after_a_validation_holds_the_trained_weights_and_not_their_average(tmp_path):
    keep = ModelCheckpoint(tmp_path, "kept", monitor="val/loss", save_on_train_epoch_end=False)
    module = fit(replace(LEARNING, ema=0.9), callbacks=[keep], enable_checkpointing=True, max_epochs=1)
    saved = torch.load(tmp_path / "kept.ckpt")["state_dict"]
    assert saved["group.0.head.locate.0.weight"].equal(module.members[0].head.locate[0].weight)


class WithConstant(MultiBoxLoss):
    def __call__(self, predictions, match):
        terms = super().__call__(predictions, match)
        return terms._replace(extra={"constant": 3 * terms.weight})


def test_each_loss_term_and_the_learning_rate_reach_the_trainers_logger(tmp_path):
    logger = CSVLogger(tmp_path)
    recipes = [replace(SMALL, loss=WithConstant()), SMALL]
    module = fit(recipes, logger=logger, callbacks=[LearningRateMonitor("epoch")], max_epochs=1)
    logged = {
        name: float(cell) for row in table(Path(logger.log_dir, "metrics.csv")) for name, cell in row.items() if cell
    }
    assert logged["0/train/constant_loss"] == pytest.approx(3)
    assert logged["0/train/class_loss"] == logged["1/train/class_loss"]
    assert logged["0/train/loss"] == pytest.approx(logged["1/train/class_loss"] + logged["1/train/box_loss"] + 3)
    assert logged["0/val/loss"] == pytest.approx(logged["1/val/loss"] + 3)
    assert logged["lr-AdamW/pg1"] == module.members[0].recipe.optimizer.lr


def test_timms_activations_survive_lightnings_sync_batchnorm():
    _, data = build(SMALL)
    module = SSDModule(TimmBackbone("mobilenetv2_050", False, size=64), data.classes, SMALL).eval()
    module.trainer = quiet_trainer()
    images = torch.randint(256, (1, 3, 64, 64), dtype=torch.uint8)
    expected = module.extract(images)

    TorchSyncBatchNorm().apply(module)  # DDP does this just before `on_fit_start`, and only on GPUs
    module.on_fit_start()
    assert any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in module.backbone.modules())
    assert_same(module.extract(images), expected)

    TorchSyncBatchNorm().revert(module)
    module.on_fit_end()
    assert_same(module.extract(images), expected)


@pytest.mark.parametrize(
    ("raised", "expected", "message"),
    [
        (RuntimeError("not permitted when stream is capturing"), UserError, "stream is capturing.*cuda_graphs=false"),
        (torch.OutOfMemoryError("out of memory"), torch.OutOfMemoryError, "^out of memory$"),
    ],
)
def test_a_failed_graph_capture_names_the_way_around_it(monkeypatch, raised, expected, message):
    for name in ("Stream", "graph_pool_handle", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "graph", lambda *args, **kwargs: nullcontext())
    with pytest.raises(expected, match=message):
        CudaGraphs(torch.device("cuda"))._record(MagicMock(side_effect=raised), torch.zeros(1), [])


def test_the_first_stages_stay_frozen_with_their_statistics():
    backbone = TimmBackbone("test_resnet", pretrained=False, frozen=False, freeze_at=2, size=64)
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    data = DetectionDataModule(size=64, batch_size=4)
    module = SSDModule(backbone, data.classes, LEARNING)
    quiet_trainer(max_epochs=2, limit_train_batches=2, limit_val_batches=1).fit(module, data)
    changed = {name.split(".")[2] for name, value in backbone.state_dict().items() if not value.equal(before[name])}
    assert "layer2" in changed
    assert not changed & {"conv1", "bn1", "layer1"}
    with pytest.raises(UserError, match="would freeze all 5"):
        TimmBackbone("test_resnet", pretrained=False, frozen=False, freeze_at=5, size=64)
