from itertools import combinations

import numpy as np

from ssd_lightning.captions import place_captions


def test_a_caption_goes_above_its_box_unless_an_object_or_the_border_is_there():
    boxes = np.array([[50, 50, 70, 70], [50, 72, 70, 92], [0, 0, 20, 20]])
    assert place_captions(boxes, np.array([[40, 10]] * 3), (200, 200)) == {0: (50, 40), 1: (50, 92), 2: (0, 20)}


def test_captions_in_a_crowd_hide_neither_objects_nor_each_other():
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 260, (40, 2))
    boxes = np.hstack([starts, starts + rng.integers(8, 40, (40, 2))])
    masks = []
    for x, y in place_captions(boxes, np.array([[50, 12]] * 40), (300, 300)).values():
        masks.append(np.zeros((300, 300), bool))
        masks[-1][y : y + 12, x : x + 50] = True
        assert masks[-1].sum() == 600
    assert 5 < len(masks) < 40
    assert not any((a & b).any() for a, b in combinations(masks, 2))
    assert max(sum(masks)[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in boxes) <= 0.1
