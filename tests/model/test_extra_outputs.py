"""A head with more outputs than classes and boxes, and a coder with other than four offsets."""

import pytest
import torch

from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.model import NMS, Anchors, FusedHead, MapShape, MultiScaleHead, SSDCoder
from ssd_lightning.settings import component
from ssd_lightning.training import Recipe
from ssd_lightning.training.fine_tuning import load_head
from tests.helpers import TINY, assert_same

FEATURE_MAPS = {0: torch.randn(2, 6, 4, 4, generator=torch.Generator().manual_seed(0))}
CLASSES = ["cat", "dog"]


@component
class CenternessHead(FusedHead):
    name: str = "centerness"
    width: int = 1

    def extra_outputs(self):
        return {self.name: self.width}

    def rescore(self, scores, predictions):
        return scores * predictions.extra[self.name].sigmoid()


class ShiftCoder:
    """Moves a default box, and never resizes it."""

    width = 2

    def decode(self, offsets, anchors):
        return anchors.boxes + torch.cat([offsets, offsets], dim=-1)

    def error(self, offsets, boxes, anchors):
        return self.decode(offsets, anchors) - boxes


class CoderWithoutWidth:
    def decode(self, offsets, anchors):
        return anchors.boxes + offsets

    def error(self, offsets, boxes, anchors):
        return self.decode(offsets, anchors) - boxes


def head_for(design, coder=SSDCoder(), grids=(4, 2), seed=0):
    torch.manual_seed(seed)
    return MultiScaleHead([MapShape(6, (4, 4))], len(CLASSES), Anchors(grids, k=2), design, coder, False).eval()


def test_an_extra_output_leaves_the_other_initial_weights_as_they_are():
    plain, extended = head_for(FusedHead(8)).state_dict(), head_for(CenternessHead(8)).state_dict()
    assert_same(dict(plain), {key: extended[key] for key in plain})
    assert {key.rpartition(".")[0] for key in extended.keys() - plain} == {"extra.centerness.0", "extra.centerness.1"}


def test_an_extra_output_decides_which_box_nms_ranks_first():
    head = head_for(CenternessHead(8)).requires_grad_(False)
    for predictor in [*head.classify, *head.extra["centerness"]]:
        predictor.weight.zero_()
        predictor.bias.zero_()
    head.extra["centerness"][1].bias[1] = torch.tensor(9.0).log()  # the second box of each cell of the 2x2 grid
    found = NMS(top=1).detect(head(FEATURE_MAPS))
    assert found.anchor.tolist() == [4 * 4 * 2 + 1] * 2
    assert found.scores.tolist() == pytest.approx([0.5 * 0.9] * 2)


def test_selecting_and_detaching_predictions_include_the_extra_outputs():
    predictions = head_for(CenternessHead(8))(FEATURE_MAPS)
    selected = predictions.at(torch.tensor([1, 0]), torch.tensor([7, 30]))
    assert_same(selected.extra["centerness"], predictions.extra["centerness"][[1, 0], [7, 30]])
    assert predictions.extra["centerness"].requires_grad
    assert not predictions.detached().extra["centerness"].requires_grad
    assert not predictions.scores.requires_grad


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"name": "box"}, "another name"), ({"name": "a.b"}, "another name"), ({"width": 0}, "above 0")],
)
def test_a_faulty_extra_output_is_refused(options, remedy):
    with pytest.raises(UserError, match=remedy):
        head_for(CenternessHead(8, **options))


@pytest.mark.parametrize(("coder", "width"), [(ShiftCoder(), 2), (CoderWithoutWidth(), 4)])
def test_the_head_predicts_as_many_offsets_as_the_coder_takes(coder, width):
    predictions = head_for(FusedHead(8), Recipe(coder=coder).coder)(FEATURE_MAPS)
    assert (predictions.offsets.shape, predictions.boxes.shape) == ((2, 40, width), (2, 40, 4))


@pytest.mark.parametrize(
    ("old", "new", "reinitialised"),
    [
        (CenternessHead(8), CenternessHead(8), []),
        (CenternessHead(8), FusedHead(8), []),
        (FusedHead(8), CenternessHead(8), ["the centerness predictors of 4x4, 2x2"]),
        (CenternessHead(8, name="iou"), CenternessHead(8), ["the centerness predictors of 4x4, 2x2"]),
        (CenternessHead(8, width=2), CenternessHead(8), ["the centerness predictors of 4x4, 2x2"]),
    ],
)
def test_fine_tuning_loads_the_outputs_that_the_checkpoint_has(old, new, reinitialised):
    config = {
        "data": {"size": 64},
        "anchors": {"_target_": "ssd_lightning.model.Anchors", "grids": [4, 2], "k": 2},
        "coder": {"_target_": "ssd_lightning.model.SSDCoder"},
        "loss": {"_target_": "ssd_lightning.training.FocalLoss"},
    }
    stored = head_for(old, seed=1).state_dict()
    checkpoint = Checkpoint(config, dict.fromkeys(CLASSES, 0), score=0.5, epoch=1, head=stored, backbone="")
    head = head_for(new)
    initial = {key: tensor.clone() for key, tensor in head.state_dict().items()}

    assert load_head(checkpoint, config, head, CLASSES) == reinitialised
    for key, tensor in head.state_dict().items():
        assert_same(tensor, initial[key] if reinitialised and key.startswith("extra.") else stored[key])


class Unlearned(FusedHead):
    def extra_outputs(self):
        return {"centerness": 1}


def test_an_output_that_no_loss_depends_on_is_refused(ssd):
    said = ssd("train", *TINY, f"head._target_={__name__}.Unlearned", status=2).err
    assert "No loss depends on the head's output 'centerness'" in said
