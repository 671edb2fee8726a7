import math
from dataclasses import fields, replace

import pytest
import torch

from ssd_lightning.errors import UserError
from ssd_lightning.model import Anchors, DefaultBoxes, TanhCoder
from ssd_lightning.training import (
    ATSSMatcher,
    BCELoss,
    Cosine,
    FocalLoss,
    LossTerms,
    Match,
    MultiBoxLoss,
    OneCycle,
    QualityFocalLoss,
    SSDMatcher,
    Steps,
    TaskAlignedMatcher,
)
from tests.helpers import cells, predictions, random_targets, targets

LOSSES = [MultiBoxLoss, BCELoss, FocalLoss, QualityFocalLoss]
LOG2 = math.log(2)


def first_box_matches(box=(0, 0, 0.5, 0.5), boxes=4, **more):
    return Match(targets([(*box, 0)]), torch.tensor([[0] + [-1] * (boxes - 1)]), **more)


def two_way(class_logits):
    """Logits against a background of 0, so that a negative's loss is log(1 + exp(logit))."""
    return torch.stack([torch.zeros(len(class_logits)), torch.tensor(class_logits).float()], dim=1)[
        None
    ].requires_grad_()


def test_extra_terms_follow_the_class_and_box_terms():
    classes, boxes, weight, extra = torch.arange(8.0).view(4, 2)
    assert list(LossTerms(classes, boxes, weight).by_name()) == ["class", "box"]
    terms = LossTerms(classes, boxes, weight, {"iou": extra}).by_name()
    assert [(name, term.tolist()) for name, term in terms.items()] == [
        ("class", [0, 1]),
        ("box", [2, 3]),
        ("iou", [6, 7]),
    ]


@pytest.mark.parametrize(
    ("extra", "remedy"),
    [({"box": torch.ones(2)}, "another name"), ({"iou": torch.ones(())}, "one value for each image")],
)
def test_a_faulty_extra_term_is_refused(extra, remedy):
    with pytest.raises(UserError, match=remedy):
        LossTerms(*torch.ones(3, 2), extra).by_name()


def test_mining_takes_the_three_hardest_negatives_and_never_a_positive():
    logits = two_way([-9, 1, 2, 3, 4, -1, -2, -3, -4])  # the positive has the largest loss of all
    terms = MultiBoxLoss()(predictions(cells(3), logits, background=True), first_box_matches(boxes=9))
    assert terms.classes.item() == pytest.approx(sum(math.log1p(math.exp(x)) for x in (9, 4, 3, 2)))
    assert terms.weight.tolist() == [1]


def test_with_too_few_negatives_nothing_counts_twice():
    terms = MultiBoxLoss(negatives=100)(predictions(cells(2), two_way([0] * 4), background=True), first_box_matches())
    assert terms.classes.item() == pytest.approx(4 * LOG2)


def test_an_image_with_no_objects_gives_negatives():
    match = Match(targets([]), torch.full((1, 4), -1))
    terms = MultiBoxLoss()(predictions(cells(2), two_way([0] * 4), background=True), match)
    assert (terms.classes.item(), terms.boxes.item()) == pytest.approx((3 * LOG2, 0))


def test_the_tutorials_loss_by_hand():
    found = predictions(cells(2), torch.zeros(1, 4, 20), coder=TanhCoder())
    terms = BCELoss()(found, first_box_matches((0.1, 0, 0.5, 0.8)))
    assert [term.item() for term in (terms.classes, terms.boxes, terms.weight)] == pytest.approx(
        [4 * LOG2, (0.1 + 0.3) / 4, 1]
    )


def test_focal_loss_by_hand():
    terms = FocalLoss()(predictions(cells(2), torch.zeros(1, 4, 1)), first_box_matches())
    assert terms.classes.item() == pytest.approx((0.25 + 3 * 0.75) * 0.5**2 * LOG2)


def test_quality_focal_loss_aims_at_the_iou():
    terms = QualityFocalLoss()(predictions(cells(2), torch.zeros(1, 4, 1)), first_box_matches((0, 0, 0.5, 0.4)))
    assert [term.item() for term in (terms.classes, terms.boxes, terms.weight)] == pytest.approx(
        [(0.3**2 + 3 * 0.5**2) * LOG2, 2 * 0.2, 1]
    )


@pytest.mark.parametrize(("box", "expected"), [("l1", 3.0), ("smooth_l1", 2 + 0.125), ("giou", 1 - 0.35625 / 0.64375)])
def test_box_losses_by_hand(box, expected):
    offsets = torch.tensor([[[2.5, 0.5, 0, 0]]])  # moves the whole image by a quarter and a twentieth
    found = predictions(cells(1), torch.zeros(1, 1, 1), offsets)
    hull = (1.25 * 1.05 - 1.2875) / (1.25 * 1.05) if box == "giou" else 0
    assert FocalLoss(box=box)(found, first_box_matches((0, 0, 1, 1), 1)).boxes.item() == pytest.approx(expected + hull)


@pytest.mark.parametrize("kind", LOSSES)
class TestEveryLoss:
    def test_is_stable_for_large_logits(self, kind):
        logits = two_way([1e4, -1e4, 1e4, 0])
        terms = kind()(predictions(cells(2), logits, background=kind.background), first_box_matches())
        terms.classes.sum().backward()
        assert terms.classes.isfinite().all()
        assert logits.grad.isfinite().all()

    def test_leaves_out_ignored_boxes(self, kind):
        logits, ignored = two_way([0, 1, 2, 3]), torch.tensor([[True, False, True, False]])
        found = predictions(cells(2), logits, background=kind.background)
        kind()(found, first_box_matches(ignored=ignored)).classes.sum().backward()
        assert logits.grad[0].any(dim=1).tolist() == [True, True, False, True]

    @pytest.mark.parametrize("matcher", [SSDMatcher(ignore_above=0.4), TaskAlignedMatcher()])
    def test_a_gpus_sums_over_all_boxes_are_a_cpus_over_some(self, kind, matcher, monkeypatch):
        torch.manual_seed(0)
        anchors = DefaultBoxes(Anchors(border="ignore"))
        outputs = [torch.randn(3, len(anchors), 4, requires_grad=True) for _ in range(2)]

        def results():
            found = predictions(anchors, *outputs, kind.background)
            terms = kind()(found, matcher(anchors, random_targets([3, 0, 5]), found.detached()))
            return terms, torch.autograd.grad((terms.classes + terms.boxes).sum(), outputs)

        on_cpu = results()
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        torch.testing.assert_close(results(), on_cpu)

    @pytest.mark.parametrize("matcher", [SSDMatcher(ignore_above=0.4), ATSSMatcher(), TaskAlignedMatcher()])
    def test_never_waits_for_the_device(self, kind, matcher):
        """Meta tensors have no values, so anything that reads one on the host raises."""
        anchors, objects = DefaultBoxes(Anchors()).to("meta"), random_targets([3, 0, 70])
        objects = replace(objects, **{f.name: getattr(objects, f.name).to("meta") for f in fields(objects)[:-1]})
        logits, offsets = (torch.zeros(3, len(anchors), 4, device="meta") for _ in range(2))
        found = predictions(anchors, logits, offsets, kind.background)
        assert kind()(found, matcher(anchors, objects, found)).classes.shape == (3,)


@pytest.mark.parametrize(
    ("schedule", "steps", "expected"),
    [
        (OneCycle(), 100, {0: 0.05, 5: 0.525, 10: 1, 55: 0.525, 100: 0.05}),
        (Cosine(warmup=0.1), 100, {0: 0.1, 9: 1, 55: 0.5, 100: 0}),
        (Steps(), 120_000, {299: 0.5, 79_999: 1, 80_000: 0.1, 99_999: 0.1, 100_000: 0.01}),
    ],
)
def test_schedules_by_hand(schedule, steps, expected):
    assert {step: schedule(step, steps) for step in expected} == pytest.approx(expected)
