"""A GPU computes what a CPU does."""

import copy

import pytest
import torch
from pytorch_lightning.utilities import move_data_to_device
from torchvision.ops import batched_nms

from ssd_lightning.model import NMS, Anchors, DefaultBoxes, FusedHead, MapShape
from ssd_lightning.training import (
    ATSSMatcher,
    BCELoss,
    FocalLoss,
    Member,
    MultiBoxLoss,
    QualityFocalLoss,
    Recipe,
    SSDMatcher,
    TaskAlignedMatcher,
)
from tests.helpers import predictions, random_targets

COUNTS = [3, 0, 21, 1, 7]


@pytest.mark.parametrize("matcher", [SSDMatcher(), SSDMatcher(0.4, 0.3, False), ATSSMatcher(), TaskAlignedMatcher()])
def test_the_matches_are_the_same(device, matcher):
    torch.manual_seed(0)
    anchors, objects = DefaultBoxes(Anchors([19, 10, 3], k=6)), random_targets(COUNTS)
    logits, offsets = torch.randn(5, len(anchors), 3), torch.randn(5, len(anchors), 4)
    expected = matcher(anchors, objects, predictions(anchors, logits, offsets)).index
    anchors.to(device)
    padded = move_data_to_device(objects, device).padded()
    found = matcher(anchors, padded, predictions(anchors, logits.to(device), offsets.to(device)))
    assert found.index.cpu().equal(expected)


@pytest.mark.parametrize("loss", [MultiBoxLoss(), BCELoss(), FocalLoss(), QualityFocalLoss()])
def test_the_loss_and_its_gradients_are_the_same(device, loss):
    torch.manual_seed(0)
    recipe = Recipe(Anchors([12, 7, 4]), FusedHead(16, dropout=0), loss=loss)
    on_cpu = Member(recipe, [MapShape(8, (10, 10))], "abc", "voc")
    maps, objects, results = torch.randn(5, 8, 10, 10), random_targets(COUNTS), []
    for member, where, targets in ((on_cpu, "cpu", objects), (copy.deepcopy(on_cpu), device, objects.padded())):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            value, totals = member.to(where).training_loss({0: maps.to(where)}, move_data_to_device(targets, where))
            results.append([value, totals, *torch.autograd.grad(value, list(member.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize(("candidates", "top", "floor"), [(3000, 200, 0.01), (9000, 2000, 0.01), (50, 200, 0.999)])
def test_nms_keeps_what_torchvision_keeps_on_the_cpu(device, candidates, top, floor):
    torch.manual_seed(0)
    # Sides in 256ths keep the arithmetic exact, and the scores are all different.
    boxes = (random_targets([4000] * 3).boxes.view(3, 4000, 4) * 256).round() / 256
    scores = (torch.randperm(3 * 4000 * 3) / (3 * 4000 * 3)).view(3, 4000, 3)
    scores[1] = 0
    found = NMS(0.4567, floor, candidates, top)(boxes.to(device), scores.to(device))
    for image in range(3):
        best, pairs = scores[image].flatten().topk(candidates)
        best, pairs = best[best > floor], pairs[best > floor]
        kept = batched_nms(boxes[image, pairs // 3], best, pairs % 3, 0.4567)[:top]
        assert found.scores[found.image == image].cpu().equal(best[kept])
        assert found.anchor[found.image == image].cpu().equal(pairs[kept] // 3)
