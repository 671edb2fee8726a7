import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from ssd_lightning.boxes import generalized_iou, iou
from ssd_lightning.model import NMS, SSDCoder, TanhCoder
from ssd_lightning.model.greedy import greedy, with_torchvision
from tests.helpers import cells, predictions, random_targets


def test_overlaps_equal_torchvisions():
    a, b = random_targets([30]).boxes, random_targets([20], seed=1).boxes
    torch.testing.assert_close(iou(a[:, None], b), torchvision.ops.box_iou(a, b))
    torch.testing.assert_close(generalized_iou(a[:, None], b), torchvision.ops.generalized_box_iou(a, b))


def test_the_papers_coder_by_hand():
    offsets = SSDCoder().encode(torch.tensor([[0.5, 0.0, 1.0, 0.25]]), cells(1))
    assert offsets[0].tolist() == pytest.approx([2.5, -3.75, 5 * math.log(0.5), 5 * math.log(0.25)])


@given(st.integers(0, 1000))
def test_decoding_undoes_encoding(seed):
    boxes, anchors, coder = random_targets([16], seed=seed).boxes, cells(4), SSDCoder()
    torch.testing.assert_close(coder.decode(coder.encode(boxes, anchors), anchors), boxes)


def test_the_tutorials_outputs_decode_as_published():
    yx = [1, 0, 3, 2]
    offsets = torch.zeros(16, 4)
    offsets[[8, 10]] = torch.tensor([[-0.1108, 0.7986, 3.0404, 0.6010], [-0.4398, -0.1604, 3.9836, 0.8317]])[:, yx]
    expected = torch.tensor([[0.4240, 0.0493, 0.7984, 0.3665], [0.3859, 0.4375, 0.7608, 0.7727]])[:, yx]
    torch.testing.assert_close(TanhCoder().decode(offsets, cells(4))[[8, 10]], expected, atol=1e-4, rtol=0)


def test_suppression_is_within_a_class_and_an_image():
    boxes = torch.tensor([[0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.5, 0.52]]).expand(3, 2, 4)
    scores = torch.tensor([[[0.9, 0], [0.8, 0.7]], [[0, 0], [0.005, 0]], [[0, 0], [0.6, 0]]])
    found = NMS()(boxes, scores)
    assert (found.image.tolist(), found.labels.tolist()) == ([0, 0, 2], [0, 1, 0])
    assert found.scores.tolist() == pytest.approx([0.9, 0.7, 0.6])


@given(st.integers(0, 1000), st.integers(1, 60), st.sampled_from([0.1, 0.45, 0.8]))
def test_stopping_early_gives_what_suppressing_everything_gives(seed, top, threshold):
    boxes = random_targets([150], seed=seed).boxes
    scores = torch.rand(150, 3, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(3).repeat(150)
    kept = torchvision.ops.batched_nms(boxes.repeat_interleave(3, 0), scores.flatten(), labels, threshold)[:top]
    assert NMS(threshold, score=0, top=top)(boxes[None], scores[None]).scores.equal(scores.flatten()[kept])


def test_only_the_best_candidates_enter():
    scores = torch.linspace(0.02, 0.9, 8100 * 20).view(1, 8100, 20)
    found = NMS(candidates=50)(cells(90).boxes[None].half(), scores)
    assert found.scores.equal(scores.flatten().flip(0)[:50])
    assert found.boxes.dtype == torch.float32


def test_an_overlap_of_just_the_threshold_survives():
    boxes, scores = torch.tensor([[[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.25], [0, 0, 0.5, 0.5]]]), torch.ones(1, 3, 1)
    assert [len(NMS(iou)(boxes, scores)) for iou in (0, 0.49, 0.5, 1)] == [1, 1, 2, 3]


@given(st.integers(0, 1000), st.booleans(), st.sampled_from([0, 0.01, 0.5]), st.sampled_from(["keep", "ignore"]))
def test_decoding_only_the_likely_boxes_changes_nothing(seed, background, floor, border):
    torch.manual_seed(seed)
    raw = predictions(cells(6, zoom=2, border=border), 4 * torch.randn(3, 36, 4), torch.randn(3, 36, 4), background)
    raw.logits[1, :, background:] -= 30 * (seed % 2)
    nms = NMS(score=floor, candidates=60, top=20)
    for name in ("boxes", "scores", "labels", "image", "anchor"):
        torch.testing.assert_close(getattr(nms.detect(raw), name), getattr(nms(raw.boxes, raw.scores), name))


def test_outputs_that_are_not_numbers_give_no_detections():
    logits = torch.full((2, 4, 3), math.nan)
    logits[1, 2] = torch.tensor([5.0, -9, -9])
    assert NMS().detect(predictions(cells(2), logits)).anchor.tolist() == [2]


def test_no_score_above_the_floor_gives_no_detections():
    assert NMS()(cells(2).boxes.expand(2, 4, 4), torch.zeros(2, 4, 3)).boxes.shape == (0, 4)
    assert NMS().detect(predictions(cells(2), torch.full((2, 4, 3), -20.0))).boxes.shape == (0, 4)


def test_a_subclass_is_called_on_a_cpu_too():
    class OnlyTheBest(NMS):
        def __call__(self, boxes, scores):
            return super().__call__(boxes, scores)[:1]

    raw = predictions(cells(2), torch.tensor([1.0, 3, 2, 0]).view(1, 4, 1))
    assert (len(NMS().detect(raw)), OnlyTheBest().detect(raw).anchor.tolist()) == (4, [1])


def test_of_equal_scores_the_earlier_box_comes_first():
    raw = predictions(cells(12), torch.zeros(1, 144, 1))
    for found in (NMS().detect(raw), NMS()(raw.boxes, raw.scores)):
        assert found.anchor.tolist() == list(range(144))


def test_the_kernel_for_gpus_without_triton_keeps_the_same_boxes():
    boxes, scores = random_targets([300]).boxes.view(3, 100, 4), torch.linspace(1, 0.1, 100).repeat(3, 1)
    scores[1, 10:] = scores[2] = 0
    assert with_torchvision(boxes, scores, 0.3, 20).equal(greedy(boxes, scores, 0.3, 20))
