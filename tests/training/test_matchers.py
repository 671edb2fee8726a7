import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

import ssd_lightning.training.match
import ssd_lightning.training.matchers
import ssd_lightning.training.neighbourhoods
from ssd_lightning.boxes import centres, iou
from ssd_lightning.model import Anchors, DefaultBoxes
from ssd_lightning.training import ATSSMatcher, SSDMatcher, TaskAlignedMatcher
from ssd_lightning.training.match import SharedTargets
from tests.helpers import cells, predictions, random_targets, targets

MATCHERS = [SSDMatcher(), ATSSMatcher(), TaskAlignedMatcher()]
ANCHORS = DefaultBoxes(Anchors([8, 4], k=3, zoom=1.7))
COUNTS = st.lists(st.integers(0, 8), min_size=1, max_size=4)


def guesses(anchors, images):
    generator = torch.Generator().manual_seed(0)
    logits, offsets = (torch.randn(images, len(anchors), columns, generator=generator) for columns in (3, 4))
    return predictions(anchors, logits, offsets)


def positives(match, image=0):
    return {box: row for box, row in enumerate(match.index[image].tolist()) if row >= 0}


def test_the_tutorials_worked_example():
    objects = targets([(149, 37, 180, 191, 0), (18, 68, 80, 195, 1)], size=224).normalized()
    person = {2: 0.04782, 3: 0.02968, 6: 0.15542, 10: 0.15542, 7: 0.09284, 11: 0.09284, 14: 0.05848, 15: 0.03615}
    horse = {4: 0.17905, 5: 0.10609, 8: 0.23959, 9: 0.13904, 12: 0.10276, 13: 0.06254}
    for overlaps, expected in zip(iou(objects.boxes[:, None], cells(4).boxes), (person, horse), strict=True):
        assert overlaps.tolist() == pytest.approx([expected.get(box, 0) for box in range(16)], abs=1e-5)
    assert positives(SSDMatcher(0.4)(cells(4), objects)) == {10: 0, 8: 1}


def test_two_objects_with_the_same_best_box_both_get_one():
    match = SSDMatcher()(cells(2), targets([(0.1, 0.1, 0.6, 0.4, 0), (0, 0, 0.5, 0.45, 1)]))
    assert positives(match) == {0: 1, 1: 0}


@pytest.mark.parametrize("order", [1, -1])
def test_without_second_choices_the_better_fit_keeps_the_box_in_any_order(order):
    objects = targets([(0.1, 0.1, 0.6, 0.4, 0), (0, 0, 0.5, 0.45, 1)][::order])
    assert SSDMatcher(second_choice=False)(cells(2), objects).labels.tolist() == [[1, -1, -1, -1]]


def test_of_equal_boxes_the_nearest_is_forced():
    assert positives(SSDMatcher()(cells(5), targets([(0.1, 0.1, 0.9, 0.9, 0)]))) == {12: 0}


def test_a_match_does_not_depend_on_the_rest_of_the_batch():
    centred = [(0.5 - side, 0.5 - side, 0.5 + side, 0.5 + side, 0) for side in (1 / 64, 1 / 4)]  # many exact ties
    alone = SSDMatcher()(ANCHORS, targets(centred)).index[0]
    assert all(SSDMatcher()(ANCHORS, targets(centred, centred * more)).index[0].equal(alone) for more in range(2, 12))


def test_an_object_that_touches_no_free_box_gets_the_nearest():
    match = SSDMatcher()(cells(2), targets([(0, 0, 0.3, 0.3, 0), (0.1, 0.4, 0.15, 0.45, 1)]))
    assert positives(match) == {0: 0, 2: 1}


def test_with_more_objects_than_boxes_the_best_fitting_are_served():
    match = SSDMatcher()(cells(1), targets([(0, 0, 0.2, 0.2, 0), (0, 0, 0.6, 0.6, 1), (0, 0, 0.4, 0.4, 2)]))
    assert positives(match) == {0: 1}


def test_the_ignore_band_lies_below_the_threshold():
    match = SSDMatcher(0.5, ignore_above=0.2)(cells(2), targets([(0, 0, 0.8, 0.5, 0)]))  # IoUs 0.625, 0.3, 0, 0
    assert positives(match) == {0: 0}
    assert (match.ignored & ~match.positive)[0].tolist() == [False, True, False, False]


@given(COUNTS, st.integers(0, 1000))
def test_the_papers_matcher_equals_a_plain_loop(counts, seed):
    objects = random_targets(counts, seed=seed)
    match = SSDMatcher(0.4)(ANCHORS, objects)
    for image in range(len(counts)):
        rows = (objects.image == image).nonzero()[:, 0].tolist()
        overlaps = {row: box_iou(objects.boxes[[row]], ANCHORS.boxes)[0] for row in rows}
        owners, forced = positives(match, image), set()
        above = {box for row in rows for box in (overlaps[row] > 0.4).nonzero()[:, 0].tolist()}
        for row in sorted(rows, key=lambda row: -overlaps[row].max()):
            best = max(value for box, value in enumerate(overlaps[row].tolist()) if box not in forced)
            [box, *_] = (box for box, owner in owners.items() if owner == row and overlaps[row][box] > best - 1e-4)
            forced.add(box)
        assert set(owners) == above | forced
        assert all(owners[box] == max(rows, key=lambda row: overlaps[row][box]) for box in above - forced)


@pytest.mark.parametrize("border", ["keep", "clip", "ignore"])
@pytest.mark.parametrize("layout", ["scattered", "heaped", "repeated"])
@pytest.mark.parametrize("matcher", [SSDMatcher(0.4, ignore_above=0.0), SSDMatcher(second_choice=False)])
def test_a_crowd_gets_the_matches_that_comparing_every_pair_gives(monkeypatch, matcher, layout, border):
    anchors = DefaultBoxes(Anchors([12, 3], k=[2, 1], zoom=1.5, border=border))
    objects = random_targets([70, 0, 3, 150])
    objects.labels[5::9] = -1  # padding
    if layout == "scattered":
        objects.boxes[:, 2:] = objects.boxes[:, :2].lerp(objects.boxes[:, 2:], 0.1)
    elif layout == "heaped":  # more objects than boxes that overlap them
        objects.boxes *= 0.1
    else:
        objects.boxes = objects.boxes[:7].repeat(32, 1)[:223]
    monkeypatch.setattr(ssd_lightning.training.neighbourhoods, "_PAIRS_IN_A_NEIGHBOURHOOD", 1000)
    match = matcher(anchors, objects)
    monkeypatch.setattr(ssd_lightning.training.matchers, "_CROWD", 1000)
    expected = matcher(anchors, objects)
    assert match.index.equal(expected.index)
    assert match.forced.equal(expected.forced)
    assert matcher.ignore_above is None or match.ignored.equal(expected.ignored)


def test_a_neighbourhood_leaves_out_the_default_boxes_that_it_does_not_overlap(monkeypatch):
    monkeypatch.setattr(ssd_lightning.training.neighbourhoods, "_PAIRS_IN_A_NEIGHBOURHOOD", 2)
    boxes = torch.tensor([(0.6, 0.6, 0.7, 0.7), (0.1, 0.1, 0.6, 0.2)])
    found = ssd_lightning.training.neighbourhoods.neighbourhoods(cells(2), boxes)
    assert {rows.item(): near.tolist() for rows, near in found} == {0: [3], 1: [0, 1]}


@pytest.mark.parametrize("seed", range(5))
def test_atss_equals_a_plain_loop(seed):
    objects = random_targets([1], seed=seed)
    [box], overlap = objects.boxes, box_iou(objects.boxes, ANCHORS.boxes)[0]
    distance = (centres(ANCHORS.boxes) - centres(box)).norm(dim=1)
    near = torch.cat([distance[:192].argsort()[:27], 192 + distance[192:].argsort()[:27]])
    inside = ((box[:2] < centres(ANCHORS.boxes)) & (centres(ANCHORS.boxes) < box[2:])).all(dim=1)
    expected = {i for i in near.tolist() if inside[i] and overlap[i] >= overlap[near].mean() + overlap[near].std()}
    chosen = set(positives(ATSSMatcher()(ANCHORS, objects)))
    assert chosen == expected if expected else overlap[list(chosen)].tolist() == pytest.approx([overlap.max()])


def test_task_alignment_by_hand():
    scores = torch.tensor(
        [0.2, 0.8, 0.9, 0.4]
    )  # the object holds the centres of boxes 0 and 1, with IoUs 0.625 and 0.3
    found = predictions(cells(2), scores.logit().view(1, 4, 1))
    objects = targets([(0, 0, 0.8, 0.5, 0)])
    match = TaskAlignedMatcher(top=2, beta=1)(cells(2), objects, found)
    assert match.quality[0].tolist() == pytest.approx([0.125 / 0.24 * 0.625, 0.625, 0, 0])
    assert positives(TaskAlignedMatcher(top=1, beta=1)(cells(2), objects, found)) == {1: 0}


@pytest.mark.parametrize("matcher", MATCHERS, ids=lambda matcher: type(matcher).__name__)
class TestEveryMatcher:
    def test_a_batch_with_no_objects_is_all_background(self, matcher):
        assert (matcher(ANCHORS, targets([], []), guesses(ANCHORS, 2)).labels == -1).all()

    def test_an_object_that_holds_no_centre_is_still_learnt(self, matcher):
        assert positives(matcher(cells(2), targets([(0.6, 0.05, 0.7, 0.1, 0)]), guesses(cells(2), 1))) == {1: 0}

    def test_ignored_border_boxes_never_match(self, matcher):
        anchors = cells(4, zoom=2, border="ignore")
        match = matcher(anchors, random_targets([9]), guesses(anchors, 1))
        assert set() < set(positives(match)) <= {5, 6, 9, 10}

    def test_working_in_pieces_changes_nothing(self, matcher, monkeypatch):
        objects, found = random_targets([5, 0, 9, 1]), guesses(ANCHORS, 4)
        whole = matcher(ANCHORS, objects, found)
        monkeypatch.setattr(ssd_lightning.training.match, "_PAIRS_AT_ONCE", 2 * len(ANCHORS))
        assert matcher(ANCHORS, objects, found).index.equal(whole.index)
        assert (objects.image[whole.index] == torch.arange(4)[:, None])[whole.positive].all()

    @pytest.mark.parametrize("counts", [[5, 0, 9, 1], [0], [8, 8, 8], [2, 17]])
    def test_padding_and_difficult_objects_as_padding_change_nothing(self, matcher, counts):
        objects, found = random_targets(counts), guesses(ANCHORS, len(counts))
        objects.difficult[1::3] = True
        expected = matcher(ANCHORS, objects.learnable(), found)
        match = matcher(ANCHORS, objects.with_ignored_as_padding().padded(), found)
        assert match.labels.equal(expected.labels)
        assert match.boxes.equal(expected.boxes)


def test_padding_gives_batches_few_shapes():
    rng = np.random.default_rng(0)
    batches = (random_targets(rng.integers(rng.integers(1, 65), size=16)).padded() for _ in range(40))
    assert {(len(each.labels), each.most) for each in batches} == {
        (64, 8),
        (128, 16),
        (256, 32),
        (512, 64),
        (1024, 128),
    }


def test_members_share_the_overlaps_of_equal_default_boxes_and_no_others():
    objects = random_targets([5, 0, 9])
    shared = SharedTargets.of(objects)
    matchers = [SSDMatcher(0.4), SSDMatcher(0.6), SSDMatcher(second_choice=False), ATSSMatcher(), ATSSMatcher()]
    for anchors in (cells(4), cells(4), cells(4, zoom=2)):
        for matcher in matchers:
            match = matcher(anchors, shared)
            assert match.index.equal(matcher(anchors, objects).index)
            match.index.fill_(-1)  # as a user's subclass may
    assert len(shared.results) == 2 * 3
    assert not shared.only(shared.labels == 0).results
