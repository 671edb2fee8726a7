import numpy as np
import pytest
import torch
from PIL import Image

from ssd_lightning import UserError
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.tiling import Tiling
from ssd_lightning.inference.merging import merge_tiles
from ssd_lightning.model import NMS
from ssd_lightning.training.tiled_scorer import TiledScorer
from tests.helpers import detections, write_coco

TILING = Tiling(100, 0.2)
ROW = TILING.windows(260, 100)  # tiles from 0, 80 and 160, and then the whole image


def write_set(folder, *boxes):
    """Two images of 100 by 80 in each split, and each has these boxes."""
    for split, ids in {"train": [1, 2], "val": [3, 4]}.items():
        objects = [{"image_id": image, "category_id": 1, "bbox": box} for image in ids for box in boxes]
        write_coco(folder / f"annotations/instances_{split}.json", ids, objects, {1: "cat"}, folder / split)
        for image in ids:
            pixels = np.random.default_rng(image).integers(256, size=(80, 100, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / split / f"{image}.jpg")
    return folder


def merged(*tiles, windows=ROW):
    found = merge_tiles(detections(*tiles), windows, TILING, NMS())
    return torch.column_stack([found.boxes, found.labels, 100 * found.scores]).round().tolist()


def test_the_fewest_tiles_cover_an_image_and_the_whole_image_comes_last():
    assert ROW.tolist() == [[0, 0, 100, 100], [80, 0, 180, 100], [160, 0, 260, 100], [0, 0, 260, 100]]
    assert TILING.windows(262, 60)[:-1].tolist() == [[left, 0, left + 100, 60] for left in (0, 54, 108, 162)]
    assert Tiling((50, 100), 0).windows(100, 100)[:-1].tolist() == [[0, 0, 100, 50], [0, 50, 100, 100]]


def test_an_image_that_fits_in_a_tile_is_one_tile():
    assert TILING.windows(100, 60).tolist() == [[0, 0, 100, 60]]


def test_a_count_of_tiles_in_place_of_their_size_is_refused():
    with pytest.raises(UserError, match="side in pixels"):
        Tiling(4).windows(2000, 1500)


def test_a_tile_has_its_own_pixels_and_the_objects_that_it_shows_enough_of(tmp_path):
    root = write_set(tmp_path, [44, 10, 20, 20], [2, 2, 3, 3], [56, 50, 20, 20])
    dataset = DetectionDataModule(root, size=(80, 60), tile=(80, 60)).dataset("val")  # tiles from 0 and from 40
    images, objects, *_ = dataset.__getitems__([0, 1, 2])
    assert (len(dataset), len(dataset.records)) == (6, 2)
    assert objects.sizes.tolist() == [[60, 80], [60, 80], [100, 80]]
    assert [objects.boxes[objects.image == tile].tolist() for tile in range(3)] == [
        [[44, 10, 60, 30], [2, 2, 5, 5]],
        [[4, 10, 24, 30], [16, 50, 36, 70]],
        [[44, 10, 64, 30], [56, 50, 76, 70]],
    ]
    whole = np.asarray(Image.open(dataset.records[0].image))
    np.testing.assert_allclose(images[1].permute(1, 2, 0).int(), whole[:, 40:], atol=2)
    assert len(set(dataset.content_hashes())) == 6


def test_an_object_that_two_tiles_show_is_found_once():
    assert merged([(84, 10, 94, 20, 0, 0.8)], [(4, 10, 14, 21, 0, 0.9)]) == [[84, 10, 94, 21, 0, 90]]


def test_a_sliver_of_an_object_that_the_next_tile_shows_whole_is_dropped():
    assert merged([(95, 12, 100, 16, 0, 0.9)], [(15, 10, 35, 30, 0, 0.6)]) == [[95, 10, 115, 30, 0, 60]]


def test_the_pieces_of_an_object_in_three_tiles_are_joined():
    pieces = [(50, 10, 100, 40, 0, 0.9)], [(0, 10, 100, 40, 0, 0.7)], [(0, 10, 60, 40, 0, 0.8)]
    assert merged(*pieces) == [[50, 10, 220, 40, 0, 90]]


def test_the_pieces_of_an_object_where_four_tiles_meet_are_joined():
    pieces = (
        [(60, 60, 100, 100, 0, 0.6)],
        [(0, 60, 40, 100, 0, 0.7)],
        [(60, 0, 100, 40, 0, 0.8)],
        [(0, 0, 40, 40, 0, 0.9)],
    )
    assert merged(*pieces, windows=TILING.windows(180, 180)) == [[60, 60, 120, 120, 0, 90]]


@pytest.mark.parametrize("other", [(0, 10, 60, 40, 1, 0.8), (0, 30, 60, 60, 0, 0.8)], ids=["class", "place"])
def test_a_cut_box_is_not_joined_with_another_object(other):
    assert merged([(50, 10, 100, 40, 0, 0.9)], [other])[0] == [50, 10, 100, 40, 0, 90]


def test_the_whole_image_gives_only_large_objects_and_its_edge_cuts_nothing():
    whole = [(10, 10, 200, 90, 0, 0.9), (210, 10, 240, 40, 0, 0.8)]
    assert merged([(0, 0, 5, 5, 0, 0.5)], [], [], whole) == [[10, 10, 200, 90, 0, 90], [0, 0, 5, 5, 0, 50]]
    assert merged([], [], [], []) == []


@pytest.mark.parametrize(("seen", "images"), [([5, 0, 3, 1, 4, 2, 0], [0, 1]), ([0, 3, 4, 5], [1])])
def test_perfect_tiles_in_any_order_score_as_perfect_whole_images(tmp_path, seen, images):
    data = DetectionDataModule(write_set(tmp_path, [30, 10, 40, 20], [2, 2, 3, 3]), tile=(80, 60))
    dataset = data.dataset("val")
    scorer = TiledScorer(data.classes, "coco", dataset.tiles, NMS())
    for tile in seen:
        objects = dataset.__getitems__([tile]).targets
        scorer.update(detections([(*box, 0, 0.9) for box in objects.boxes.tolist()]), objects)
    assert scorer.compute()["map"] == pytest.approx(1)
    found, objects = scorer.scored
    assert objects.ids.tolist() == images
    assert objects.sizes.tolist() == [[100, 80]] * len(images)
    assert objects.boxes.tolist() == [[30, 10, 70, 30], [2, 2, 5, 5]] * len(images)
    assert len(found) == len(objects.boxes)
