import importlib
import math

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from ssd_lightning.model import NMS, ClassAgnosticNMS, SoftNMS
from ssd_lightning.model.candidates import select_candidates, with_topk
from ssd_lightning.model.greedy import greedy, openvino, openvino_core, with_torchvision
from tests.helpers import cells, predictions, random_targets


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


@given(st.integers(0, 1000), st.sampled_from([0, 0.01, 0.9]), st.sampled_from([20, 500]))
def test_a_gpus_kernel_selects_the_candidates_that_a_cpus_does(seed, floor, most):
    scores = torch.rand(3, 100, generator=torch.Generator().manual_seed(seed))
    scores[1] *= 0.001
    scores[2, ::3] = math.nan
    for on_cpu, on_gpu in zip(
        zip(*select_candidates(scores, floor, most), strict=True),
        zip(*with_topk(scores, floor, most), strict=True),
        strict=True,
    ):
        assert [each[on_cpu[0] > 0].tolist() for each in on_cpu] == [each[on_gpu[0] > 0].tolist() for each in on_gpu]


@pytest.mark.parametrize("nms", [NMS(top=5), ClassAgnosticNMS(top=5)])
def test_greedy_nms_never_waits_for_the_device(nms):
    """Meta tensors have no values, so anything that reads one on the host raises."""
    assert nms.is_standard
    assert nms.padded(torch.zeros(2, 9, 4, device="meta"), torch.zeros(2, 9, 3, device="meta")).boxes.shape == (10, 4)


@given(st.integers(0, 1000), st.sampled_from([0.1, 0.45, 0.8]))
def test_class_agnostic_nms_keeps_what_torchvisions_nms_keeps(seed, threshold):
    boxes = random_targets([80], seed=seed).boxes
    scores = torch.rand(80, 3, generator=torch.Generator().manual_seed(seed))
    best_scores, best_labels = scores.max(dim=1)
    kept = torchvision.ops.nms(boxes, best_scores, threshold)
    found = ClassAgnosticNMS(threshold)(boxes[None], scores[None])
    assert (found.anchor.tolist(), found.labels.tolist()) == (kept.tolist(), best_labels[kept].tolist())


@pytest.mark.parametrize(
    ("nms", "anchors", "scores"),
    [
        (SoftNMS(), [0, 2, 1, 1], [0.9, 0.5, 0.4, 0.8 * 0.2 * 0.5]),
        (SoftNMS(iou=0.3), [0, 1, 2, 1], [0.9, 0.4, 0.5 * 0.6, 0.8 * 0.2 * 0.5]),
        (SoftNMS(score=0.2), [0, 2, 1], [0.9, 0.5, 0.4]),
        (SoftNMS(top=2), [0, 2], [0.9, 0.5]),
    ],
)
def test_linear_soft_nms_by_hand(nms, anchors, scores):
    """The first box has IoUs of 0.8 and 0.4 with the others, which have one of 0.5 with each other."""
    boxes = torch.tensor([[[0, 0, 1, 1], [0, 0, 1, 0.8], [0, 0, 1, 0.4]]])
    found = nms(boxes, torch.tensor([[[0.9, 0], [0.8, 0.4], [0.5, 0]]]))
    assert found.anchor.tolist() == anchors
    assert found.scores.tolist() == pytest.approx(scores)


def test_gaussian_soft_nms_gives_openvinos_scores():
    boxes = random_targets([120]).boxes.view(2, 60, 4)
    scores = torch.rand(2, 60, 3, generator=torch.Generator().manual_seed(0))
    scores[1, 20:] = 0
    library, ops = openvino(), importlib.import_module("openvino.opset13")
    arrays = [boxes.numpy(), scores.transpose(1, 2).contiguous().numpy()]
    inputs = [ops.parameter(array.shape, np.float32) for array in arrays]
    # These are the boxes per class, the IoU that drops a box, the score floor, and a sigma that is half the paper's.
    options = [ops.constant(value) for value in (np.int32(60), np.float32(1), np.float32(0.05), np.float32(0.15))]
    graph = library.Model([ops.non_max_suppression(*inputs, *options).output(1)], inputs)
    rows = openvino_core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays)[0]

    found = SoftNMS(score=0.05, method="gaussian", sigma=0.3)(boxes, scores)
    for image in range(2):
        expected = torch.from_numpy(rows[rows[:, 0] == image])
        torch.testing.assert_close(found.scores[found.image == image], expected[:, 2])
        assert found.labels[found.image == image].tolist() == expected[:, 1].tolist()


@pytest.mark.parametrize("kind", [NMS, SoftNMS])
def test_outputs_that_are_not_numbers_give_no_detections(kind):
    logits = torch.full((2, 4, 3), math.nan)
    logits[1, 2] = torch.tensor([5.0, -9, -9])
    assert kind().detect(predictions(cells(2), logits)).anchor.tolist() == [2]


@pytest.mark.parametrize("kind", [NMS, SoftNMS, ClassAgnosticNMS])
def test_no_score_above_the_floor_gives_no_detections(kind):
    assert kind()(cells(2).boxes.expand(2, 4, 4), torch.zeros(2, 4, 3)).boxes.shape == (0, 4)


def test_a_subclass_is_called_on_a_cpu_too():
    class OnlyTheBest(NMS):
        def __call__(self, boxes, scores):
            return super().__call__(boxes, scores)[:1]

    raw = predictions(cells(2), torch.tensor([1.0, 3, 2, 0]).view(1, 4, 1))
    assert (len(NMS().detect(raw)), OnlyTheBest().detect(raw).anchor.tolist()) == (4, [1])


def test_of_equal_scores_the_earlier_box_comes_first():
    raw = predictions(cells(12), torch.zeros(1, 144, 1))
    assert NMS(candidates=100).detect(raw).anchor.tolist() == list(range(100))
    assert with_topk(raw.scores[..., 0], 0.01, 144)[1].tolist() == [list(range(144))]


def test_the_kernel_for_gpus_without_triton_keeps_the_same_boxes():
    boxes, scores = random_targets([300]).boxes.view(3, 100, 4), torch.linspace(1, 0.1, 100).repeat(3, 1)
    scores[1, 10:] = scores[2] = 0
    assert with_torchvision(boxes, scores, 0.3, 20).equal(greedy(boxes, scores, 0.3, 20))
