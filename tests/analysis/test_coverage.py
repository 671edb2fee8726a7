import pytest
import torch
from torchvision.ops import box_iou

from ssd_lightning.analysis.best_iou import best_iou
from ssd_lightning.analysis.coverage import evaluate_anchors
from ssd_lightning.analysis.fit import fit
from ssd_lightning.model import Anchors, DefaultBoxes
from ssd_lightning.training import ATSSMatcher, SSDMatcher, TaskAlignedMatcher
from tests.helpers import random_targets, targets

CELLS = Anchors([2, 1], k=1, zoom=1)
OBJECTS = random_targets([3, 0, 1, 7, 2] * 30)


def test_figures_by_hand():
    # A whole cell, a quarter of one, and four fifths of one.
    objects = targets([(0, 0, 0.5, 0.5, 0), (0.5, 0.5, 0.75, 0.75, 1)], [], [(0.5, 0, 1, 0.4, 1)])
    found = evaluate_anchors(CELLS, objects, 0.5, SSDMatcher())
    assert found.metrics() == pytest.approx(
        {"anchors": 5, "mean_best_iou": (1 + 0.25 + 0.8) / 3, "recall": 2 / 3, "positives_per_object": 1}
        | {"forced_only": 1 / 3, "unmatched": 0, "objects": 3, "idle_shapes": 1, "class_best_iou": (1 + 0.525) / 2}
    )
    assert [(row["grid"], row["positives"]) for row in found.shapes()] == [("2x2", 3), ("1x1", 0)]
    recalls = {(row["by"], row["group"]): row["recall"] for row in found.breakdown(["a", "b"])}
    assert recalls == {
        **{("class", "a"): 1, ("class", "b"): 0.5, ("size", "0.2 to 0.4"): 0, ("size", "0.4 to 0.7"): 1},
        **{("ratio", "0.8 to 1.25"): 0.5, ("ratio", "1.25 to 2"): 1},
    }


@pytest.mark.parametrize("border", ["keep", "clip", "ignore"])
@pytest.mark.parametrize("settings", [{"zoom": 1.5}, {"zoom": 3}, {"steps": [0.15, 0.3, 0.6], "zoom": 1}])
def test_the_best_iou_is_that_of_trying_every_box(border, settings):
    spec = Anchors([(7, 9), 4, 2], k=[4, 6, 3], border=border, **settings)
    anchors = DefaultBoxes(spec)
    expected = box_iou(OBJECTS.boxes, anchors.boxes[anchors.usable]).amax(1)
    torch.testing.assert_close(best_iou(spec, OBJECTS.boxes), expected)


@pytest.mark.parametrize("matcher", [SSDMatcher(0.4), ATSSMatcher()])
def test_positives_are_those_of_matching_all_the_images_at_once(matcher):
    spec = Anchors([40, 10, 3], k=4)
    match = matcher(DefaultBoxes(spec), OBJECTS)
    expected = match.index[match.positive].bincount(minlength=len(OBJECTS.labels))
    assert (
        evaluate_anchors(spec, OBJECTS, 0.5, matcher).per_object["positives_per_object"].tolist() == expected.tolist()
    )


def test_atss_forces_an_object_that_holds_no_centre():
    objects = targets([(0, 0, 0.1, 0.1, 0), (0.55, 0.55, 0.95, 0.95, 0)])
    assert evaluate_anchors(CELLS, objects, 0.5, ATSSMatcher()).per_object["forced_only"].tolist() == [True, False]


def test_a_matcher_that_needs_predictions_gets_the_geometric_figures():
    assert set(evaluate_anchors(CELLS, OBJECTS, 0.5, TaskAlignedMatcher()).metrics()) == {
        *("anchors", "mean_best_iou", "class_best_iou", "recall", "objects")
    }


def objects_with(boxes, label=0):
    return [(*box, label) for box in boxes.tolist()]


GIVEN = Anchors([4, 1], k=[2, 1], scales=[[0.15, 0.3], [0.5]])
# Objects that two shapes on the 4x4 grid and one on the 1x1 grid fit exactly.
PLANTED = targets(objects_with(Anchors([4, 1], k=[2, 1], scales=[[0.1, 0.2], [0.8]], ratios=[[0.5, 3], [1.5]]).boxes()))


def test_fitting_finds_planted_shapes_and_their_grids():
    fitted = fit(GIVEN, PLANTED)
    assert best_iou(fitted, PLANTED.boxes).mean() > 0.99
    assert fitted.scales[0] == pytest.approx([0.1, 0.2], rel=0.01)


def test_a_fine_grid_gets_no_box_much_larger_than_its_given_ones():
    large = Anchors([8], k=1, scales=[0.45], ratios=[4]).boxes()  # whose centres only the fine grid has
    fitted = fit(Anchors([8, 1], k=1, scales=[0.3, 0.9]), targets(objects_with(large)))
    assert (fitted.scales[0], fitted.ratios[0]) == (pytest.approx([0.36]), pytest.approx([4], rel=0.3))


def test_boxes_that_cover_the_objects_are_kept():
    nearly = Anchors([4], k=1, scales=[0.25], ratios=[1.4]).boxes()  # an IoU of 0.73 with the cells
    given = Anchors([4], k=1, zoom=1)
    assert fit(given, targets(objects_with(nearly))) is given


def test_a_rare_class_gets_a_shape_before_a_common_class_gets_its_second():
    def on_grid(ratio, label):
        return objects_with(Anchors([5], k=1, scales=[0.2], ratios=[ratio]).boxes(), label)

    objects = targets((on_grid(4, 0) + on_grid(12, 0)) * 20 + on_grid(0.2, 1))
    assert min(fit(Anchors([5], k=2, zoom=1), objects).ratios[0]) == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize(("budget", "ks"), [(17, [1, 1]), (33, [2, 1])])
def test_a_budget_chooses_k(budget, ks):
    assert fit(Anchors([4, 1], k=6, scales=[0.17, 0.6]), PLANTED, budget).ks == ks


def test_a_rare_class_weighs_as_much_as_a_common_one():
    objects = targets([(0, 0, 1, 1, 0)] * 3 + [(0, 0, 0.5, 0.5, 2)])
    metrics = evaluate_anchors(Anchors([1], k=1), objects, 0.5).metrics()
    assert (metrics["mean_best_iou"], metrics["class_best_iou"]) == pytest.approx((3.25 / 4, 1.25 / 2))
