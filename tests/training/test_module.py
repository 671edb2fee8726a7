from dataclasses import replace
from itertools import islice
from unittest.mock import MagicMock

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from ssd_lightning import UserError
from ssd_lightning.data import Augment, DetectionDataModule, Flip, ZoomOut
from ssd_lightning.model import Anchors, FusedHead, TanhCoder, TimmBackbone, TutorialHead
from ssd_lightning.training import (
    SGD,
    AdamW,
    ATSSMatcher,
    BCELoss,
    FocalLoss,
    MultiBoxLoss,
    QualityFocalLoss,
    Recipe,
    SSDMatcher,
    SSDModule,
    TaskAlignedMatcher,
)
from ssd_lightning.training.clipping import clip_by_norm
from ssd_lightning.training.steps import targets_for_matching
from tests.helpers import assert_same, quiet_trainer

SMALL = Recipe(Anchors([4, 2, 1], k=3), TutorialHead(8))
RECIPES = [
    SMALL,
    Recipe(Anchors([4], k=1), TutorialHead(8), TanhCoder(), SSDMatcher(0.4), BCELoss(), AdamW(0.01, 0), ema=0.9),
    Recipe(Anchors([5, 3]), FusedHead(8), matcher=TaskAlignedMatcher(), loss=QualityFocalLoss()),
]


def build(recipes, frozen=True, **data_settings):
    torch.manual_seed(0)
    augment = Augment({"zoom": ZoomOut(2), "flip": Flip()})
    data = DetectionDataModule(**{"size": 64, "batch_size": 8, "augment": augment} | data_settings)
    return SSDModule(TimmBackbone("test_resnet", False, frozen, size=data.size), data.classes, recipes), data


def fit(recipes, frozen=True, data_settings=None, ckpt_path=None, **settings):
    module, data = build(recipes, frozen, **data_settings or {})
    defaults = {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 1, "gradient_clip_val": 0.1}
    quiet_trainer(**defaults | settings).fit(module, data, ckpt_path=ckpt_path)
    return module


def state(member):
    return {name: value for name, value in member.state_dict().items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_member_of_a_group_ends_with_the_weights_that_it_has_alone(precision):
    group = fit(RECIPES, precision=precision)
    for recipe, member in zip(RECIPES, group.members, strict=True):
        [alone], [untrained] = fit(recipe, precision=precision).members, build(recipe)[0].members
        assert_same(state(member), state(alone))
        assert member.figures == alone.figures
        assert not member.head.locate[0].weight.equal(untrained.head.locate[0].weight)


def test_so_does_one_that_shares_only_its_batches_and_trains_its_own_backbone():
    recipes = [RECIPES[1], replace(SMALL, anchors=Anchors([8], k=1))]  # they read different stages
    group = fit(recipes, frozen=False, max_epochs=1)
    for recipe, member in zip(recipes, group.members, strict=True):
        alone = fit(recipe, frozen=False, max_epochs=1)
        assert_same(state(member), state(alone.members[0]))
        assert_same(state(group.backbone_of(member)), state(alone.backbone))


def test_a_group_is_clipped_as_torch_clips_each_member():
    torch.manual_seed(0)
    members = [[torch.zeros(shape, requires_grad=True) for shape in (3, (2, 5))] for _ in range(3)]
    for scale, weights in zip((0.01, 1, 100), members, strict=True):
        for weight in weights:
            weight.grad = scale * torch.randn_like(weight)
    gradients = [[weight.grad.clone() for weight in weights] for weights in members]
    clip_by_norm([*gradients, []], 2.0)
    for weights in members:
        torch.nn.utils.clip_grad_norm_(weights, 2.0)
    assert_same(gradients, [[weight.grad for weight in weights] for weights in members])


def test_clipping_is_on_in_that_comparison():
    clipped, free = fit(SMALL), fit(SMALL, gradient_clip_val=None)
    assert not clipped.members[0].head.locate[0].weight.equal(free.members[0].head.locate[0].weight)


def test_a_member_that_diverges_leaves_the_others_as_they_would_be():
    wild, calm = fit([replace(RECIPES[2], optimizer=AdamW(1e30)), SMALL]).members
    assert (wild.stop_reason.status, calm.stop_reason) == ("diverged", None)
    assert_same(state(calm), state(fit(SMALL).members[0]))


def test_it_works_in_a_users_own_trainer(tmp_path):
    module, data = build(replace(SMALL, optimizer=SGD(), ema=0.9), frozen=False)
    best = pl.callbacks.ModelCheckpoint(monitor="val/voc07_map", mode="max")
    trainer = pl.Trainer(max_epochs=1, limit_train_batches=2, default_root_dir=tmp_path, callbacks=[best], devices=1)
    trainer.fit(module, data)
    [figures] = trainer.test(module, data, ckpt_path="best", weights_only=True)
    assert {"test/loss", "test/map", "test/voc07_map", "test/voc07_ap/triangle"} <= set(figures)
    [found] = trainer.predict(module, data)[0]
    assert 1 < found.boxes.max() <= 256  # in the pixels of the originals


@pytest.mark.parametrize(
    ("workers", "length"),
    [
        (0, {"max_epochs": 3}),
        (2, {"max_epochs": 3}),
        (0, {"max_epochs": -1, "max_steps": 8}),
        (0, {"max_epochs": -1, "max_steps": 5, "accumulate_grad_batches": 2, "check_val_every_n_epoch": 2}),
    ],
)
def test_a_resumed_training_ends_as_an_undisturbed_one(tmp_path, workers, length):
    keep = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    whole = fit(RECIPES, callbacks=[keep], enable_checkpointing=True, **length)
    resumed = fit(RECIPES, data_settings={"workers": workers}, ckpt_path=tmp_path / "epoch=0.ckpt", **length)
    assert resumed.current_epoch == whole.current_epoch
    for one, other in zip(whole.members, resumed.members, strict=True):
        assert_same(state(one), state(other))


@pytest.mark.parametrize("frozen", [True, False])
def test_a_last_batch_of_one_image_trains_on_a_1x1_map(frozen):
    module = fit(SMALL, frozen, {"size": 32, "batch_size": 191}, max_epochs=1)
    assert (module.trainer.global_step, module.members[0].stop_reason) == (2, None)
    assert all(layer.training for layer in module.members[0].head.modules())


@pytest.mark.parametrize(("pretrained", "rate"), [(True, 0.05), (False, 0.5)])
def test_only_a_pretrained_backbone_has_a_rate_of_its_own(pretrained, rate):
    module, data = build(replace(SMALL, optimizer=AdamW(lr=0.5, backbone_rate=0.1)), frozen=False)
    module.backbone.pretrained = pretrained
    quiet_trainer(max_steps=1, limit_val_batches=0).fit(module, data)
    rates = {id(p): group["initial_lr"] for group in module.trainer.optimizers[0].param_groups for p in group["params"]}
    assert [{rates[id(p)] for p in part.parameters()} for part in (module.backbone, module.group)] == [{rate}, {0.5}]


def test_the_validation_loss_does_not_depend_on_the_batch_size():
    losses = []
    for batch_size in (64, 7, 1):
        module, data = build(RECIPES, batch_size=batch_size)
        quiet_trainer().validate(module, data, verbose=False)
        losses.append([member.figures[0]["loss"] for member in module.members])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert losses[2] == pytest.approx(losses[0], rel=1e-5)


def test_under_half_precision_boxes_are_matched_in_float32():
    seen = set()

    def matcher(anchors, targets, predictions):
        product = targets.boxes @ anchors.boxes.T
        seen.update(tensor.dtype for tensor in (product, predictions.boxes, predictions.scores))
        return SSDMatcher()(anchors, targets)

    fit(replace(SMALL, matcher=matcher), precision="bf16-mixed")
    assert seen == {torch.float32}
    with pytest.raises(UserError, match="would round the boxes"):
        fit(SMALL, precision="bf16-true")


def test_ema_is_the_average_by_hand_and_is_what_gets_scored():
    class Watch(pl.Callback):
        trained, scored = (), None

        def on_train_batch_end(self, trainer, module, *args):
            self.trained += (module.members[0].head.locate[0].bias.detach().clone(),)

        def on_validation_batch_end(self, trainer, module, *args):
            self.scored = module.members[0].head.locate[0].bias.detach().clone()

    watch, recipe = Watch(), replace(SMALL, ema=0.15)
    average = build(recipe)[0].members[0].head.locate[0].bias.detach()
    module = fit(recipe, callbacks=[watch], max_epochs=1)
    for decay, weight in zip((0, 1 / 10, 0.15), watch.trained, strict=True):
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(watch.scored, average, atol=1e-7, rtol=0)
    assert module.members[0].head.locate[0].bias.equal(watch.trained[-1])


@pytest.mark.slow
def test_each_matcher_overfits_a_few_real_images(voc_mini):
    data = DetectionDataModule(voc_mini, size=128)
    dataset = data.dataset("train")
    batch = dataset.__getitems__(range(6))
    learnable = batch._replace(targets=batch.targets.learnable())
    pairs = [(SSDMatcher(), MultiBoxLoss()), (ATSSMatcher(), FocalLoss()), (TaskAlignedMatcher(), QualityFocalLoss())]
    recipes = [Recipe(Anchors([8, 4, 2]), FusedHead(64, 0), matcher=m, loss=loss) for m, loss in pairs]
    module, trainer = (
        SSDModule(TimmBackbone("resnet18.a1_in1k", size=128), data.classes, recipes),
        quiet_trainer(max_epochs=1),
    )
    trainer.fit(module, DataLoader([learnable] * 150, batch_size=None), DataLoader([batch], batch_size=None))
    assert min(member.figures[0]["map_50"] for member in module.members) > 0.9


@pytest.mark.parametrize("frozen", [True, False])
def test_nothing_in_a_step_waits_for_the_device(frozen, monkeypatch):
    """Meta tensors have no values, so anything that reads one on the host raises."""
    module, _ = build(RECIPES if frozen else replace(RECIPES[2], ema=0.9), frozen)
    data = DetectionDataModule(size=64, augment=Augment(maps={"flip": Flip()}))
    batch = pl.utilities.move_data_to_device(next(iter(data.train_dataloader())), "meta")
    module.trainer = quiet_trainer(max_steps=2)
    module.to("meta").on_train_epoch_start()
    monkeypatch.setattr("pytorch_lightning.LightningModule.log", MagicMock())  # it does not take the meta device
    optimizer = module.configure_optimizers()["optimizer"]

    def step():
        module.training_step(batch, 0).backward()
        module.configure_gradient_clipping(optimizer, 1.0)

    module.optimizer_step(0, 0, optimizer, step)
    module.on_train_batch_end(None, batch, 0)
    assert module.active == module.members
    assert all(member.head.locate[0].weight.grad.is_meta for member in module.members)
    padded = batch._replace(targets=batch.targets.with_ignored_as_padding().padded())
    for network in module.steps.networks:
        maps = network.feature_maps(module.steps.with_shared_features(padded))
        [found] = network.member.evaluate(maps, targets_for_matching(padded.targets), padded=True).detections
        assert len(found) == len(batch.targets) * min(200, 3 * len(network.member.head.anchors))


@pytest.mark.parametrize("member", [0, *(pytest.param(other, marks=pytest.mark.slow) for other in (1, 2))])
def test_a_step_compiles_as_one_graph(member):
    module, data = build(RECIPES[member])
    module.trainer, graphs = quiet_trainer(), []
    [network] = module.to("meta").steps.networks
    step = torch.compile(network, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False)
    for batch in islice(data.train_dataloader(), 4):
        batch = module.steps.with_shared_features(pl.utilities.move_data_to_device(batch, "meta"))
        step(batch._replace(targets=targets_for_matching(batch.targets.padded())))
    assert len(graphs) == 1
