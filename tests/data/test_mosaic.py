import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ssd_lightning import UserError
from ssd_lightning.data import Augment, DetectionDataModule, Flip, Mosaic, Sample
from tests.helpers import assert_same, voc_object, write_voc

CLASSES = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Black images, each with one rectangle of the colour that is its class."""
    root = tmp_path_factory.mktemp("colours")
    boxes = {str(n): (11 + 3 * n, 11, 60 + 3 * n, 60) for n in range(7)}
    labels = {name: voc_object(box, CLASSES[int(name) % 3]) for name, box in boxes.items()}
    write_voc(root, labels, train=list("012345"), val=["6"])
    for name, (x1, y1, x2, y2) in boxes.items():
        pixels = np.zeros((80, 100, 3), np.uint8)
        pixels[y1 - 1 : y2, x1 - 1 : x2, 2 - int(name) % 3] = 255
        Image.fromarray(pixels).save(root / "JPEGImages" / f"{name}.jpg", quality=100, subsampling=0)
    return root


def training_set(root, mix):
    return DetectionDataModule(root, size=(96, 128), augment=Augment({"flip": Flip()}, mix=mix)).training_set()


@given(epoch=st.integers(0, 10_000))
def test_a_mosaics_boxes_cover_exactly_the_pixels_of_their_classes(root, epoch):
    batch = training_set(root, Mosaic(p=1, visible=0)).__getitems__([(epoch, 0)])
    assert len(batch.targets.labels) >= 3
    for label in range(3):
        painted = batch.images[0, 2 - label].numpy() > 127
        inside, around = np.zeros((2, 96, 128), bool)
        for x1, y1, x2, y2 in batch.targets.boxes[batch.targets.labels == label].round().int().tolist():
            inside[y1 + 1 : max(y2 - 1, 0), x1 + 1 : max(x2 - 1, 0)] = True
            around[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = True
        assert painted[inside].all()
        assert not painted[~around].any()


def test_the_seed_and_the_epoch_alone_decide_a_mosaic(root):
    alone = training_set(root, Mosaic(p=1)).__getitems__([(3, 1)]).images[0]
    together = training_set(root, Mosaic(p=1)).__getitems__([(3, 0), (3, 1), (4, 1)]).images
    assert_same(together[1], alone)
    assert not together[2].equal(alone)


def test_an_image_that_is_not_mixed_is_augmented_as_without_a_mixer(root):
    keys = [(0, 0), (1, 2)]
    assert_same(*(training_set(root, mix).__getitems__(keys).images for mix in (None, Mosaic(p=0))))


def test_a_mixer_of_ones_own_gets_the_image_whose_turn_it_is_first(root):
    def mix_up(draw, size, rng):
        a, b = draw(size), draw(size)
        return Sample(a.image // 2 + b.image // 2, np.vstack([a.boxes, b.boxes]), np.hstack([a.names, b.names]))

    targets = training_set(root, mix_up).__getitems__([(0, index) for index in range(3)]).targets
    assert targets.image.tolist() == [0, 0, 1, 1, 2, 2]
    assert targets.labels[::2].tolist() == [0, 1, 2]


def test_a_mixer_that_returns_another_size_is_refused(root):
    with pytest.raises(UserError, match=r"augment.mix must return .* 96 by 128"):
        training_set(root, lambda draw, size, rng: draw((48, 64))).__getitems__([(0, 0)])
