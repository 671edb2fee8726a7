"""Graphs, groups, resuming and the feature cache change no weight on a GPU, and no step waits for it."""

from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch

from ssd_lightning.data import Augment, DetectionDataModule, Flip, Zoom
from ssd_lightning.data.cache import cached_features
from ssd_lightning.hardware import best_precision
from ssd_lightning.model import NMS, Anchors, FusedHead, TanhCoder, TimmBackbone, TutorialHead
from ssd_lightning.training import (
    AdamW,
    ATSSMatcher,
    BCELoss,
    FocalLoss,
    QualityFocalLoss,
    Recipe,
    SSDMatcher,
    SSDModule,
    TaskAlignedMatcher,
)
from tests.helpers import assert_same, quiet_trainer

FIRST = Recipe(Anchors([7, 3]), FusedHead(16))  # its maps are resized from 8 cells and from 4
RECIPES = [
    FIRST,
    replace(FIRST, matcher=SSDMatcher(0.4), optimizer=AdamW(0.01), ema=0.9),
    replace(FIRST, matcher=ATSSMatcher(), loss=FocalLoss()),
    Recipe(Anchors([4], k=1), TutorialHead(16), TanhCoder(), SSDMatcher(0.4), BCELoss()),
    Recipe(Anchors([9, 4]), FusedHead(16), matcher=TaskAlignedMatcher(), loss=QualityFocalLoss()),
]


@pytest.fixture
def fit(device):
    def run(recipes, frozen=True, graphs=True, cache_gb=1, backbone="test_resnet", resume=None, nms=NMS(), **settings):
        torch.manual_seed(0)
        augment = Augment(maps={"zoom": Zoom(), "flip": Flip()}) if frozen else Augment({"flip": Flip()})
        data = DetectionDataModule(size=64, batch_size=28, workers=0, cache_gb=cache_gb, augment=augment)
        backbone = TimmBackbone(backbone, False, frozen, size=64)
        module = SSDModule(backbone, data.classes, recipes, nms=nms, cuda_graphs=graphs)
        defaults = {"accelerator": device, "devices": 1, "precision": best_precision(device), "max_epochs": 3}
        quiet_trainer(**defaults | {"gradient_clip_val": 0.5} | settings).fit(module, data, ckpt_path=resume)
        assert module.active == module.members
        return module

    return run


def results(module):
    """Each member's weights and metrics."""
    return [
        (member.head.state_dict(), module.backbone_of(member).state_dict(), member.figures) for member in module.members
    ]


class CountGraphs(pl.Callback):
    def on_train_end(self, trainer, module):
        self.graphs = len(module.steps.graphs)


@pytest.mark.parametrize(
    ("frozen", "settings"),
    [(True, {}), (False, {}), (True, {"precision": "32-true", "accumulate_grad_batches": 2, "cache_gb": 0})],
)
def test_replaying_graphs_gives_the_weights_of_running_each_operation(cuda, fit, frozen, settings):
    count = CountGraphs()
    replayed = fit(RECIPES, frozen, callbacks=[count], **settings)
    assert_same(results(replayed), results(fit(RECIPES, frozen, graphs=False, **settings)))
    assert 4 <= count.graphs <= 12  # whole and last batches, in training and validation


@pytest.mark.parametrize("frozen", [True, False])
def test_a_member_of_a_group_ends_with_the_weights_that_it_has_alone(fit, frozen):
    assert_same(results(fit(RECIPES, frozen)), [results(fit(recipe, frozen))[0] for recipe in RECIPES])


@pytest.mark.parametrize("length", [{}, {"max_epochs": -1, "max_steps": 19}])
def test_a_resumed_training_ends_as_an_undisturbed_one(fit, tmp_path, length):
    keep = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(RECIPES, callbacks=[keep], enable_checkpointing=True, **length)
    assert_same(results(fit(RECIPES, resume=tmp_path / "epoch=0.ckpt", **length)), results(whole))


def test_a_transformer_that_trains_is_repeatable_under_deterministic(fit):
    try:
        first, second = (fit(FIRST, False, backbone="test_vit", deterministic=True) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same(results(first), results(second))


def test_float16_trains(cuda, fit):
    assert fit(FIRST, precision="16-mixed").members[0].figures[0]["voc07_map"] > 0


def test_maps_on_the_device_and_maps_from_files_train_the_same_weights(cuda, fit, monkeypatch):
    class Where(pl.Callback):
        def on_train_end(self, trainer, module):
            self.on_device = trainer.train_dataloader.dataset.cached.on_device

    first, second = Where(), Where()
    resident = fit(FIRST, callbacks=[first])
    monkeypatch.setattr(cached_features, "_SHARE_OF_FREE_MEMORY", 0)
    assert_same(results(fit(FIRST, callbacks=[second])), results(resident))
    assert (first.on_device, second.on_device) == (True, False)


@pytest.mark.parametrize("frozen", [True, False])
def test_no_step_of_training_or_validation_waits_for_the_gpu(cuda, fit, frozen):
    class Forbid(pl.Callback):
        watched = 0

        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.current_epoch == 2 and not trainer.is_last_batch:
                self.on_validation_batch_start(trainer)

        def on_validation_batch_start(self, trainer, *args):
            self.watched += trainer.current_epoch == 2
            torch.cuda.set_sync_debug_mode("error" if trainer.current_epoch == 2 else "default")

        def on_train_batch_end(self, *args):
            torch.cuda.set_sync_debug_mode("default")

        on_validation_batch_end = on_exception = on_train_batch_end

    fit(RECIPES, frozen, callbacks=[forbid := Forbid()])
    assert forbid.watched == 6 + 3


def test_a_users_own_matcher_hook_and_nms_run_at_every_step(fit):
    calls = {"matcher": 0, "hook": 0, "nms": 0}

    def count(name):
        calls[name] += 1

    class Counting(SSDMatcher):
        def __call__(self, anchors, targets, predictions):
            count("matcher")
            assert (targets.labels >= 0).all()
            return super().__call__(anchors, targets, predictions)

    class CountingNMS(NMS):
        def __call__(self, boxes, scores):
            count("nms")
            return super().__call__(boxes, scores)

    class Hook(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                module.members[1].head.register_forward_hook(lambda *_: count("hook"))

    mixed = fit([replace(FIRST, matcher=Counting()), FIRST, FIRST], nms=CountingNMS(), callbacks=[Hook()])
    assert calls == {"matcher": 3 * (7 + 3), "hook": 7 + 3, "nms": 3 * 3 * 3}
    assert_same(results(mixed), results(fit(FIRST)) * 3)
