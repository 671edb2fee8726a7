import albumentations as A
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from ssd_lightning import UserError
from ssd_lightning.config import build
from ssd_lightning.data import Augment, DetectionDataModule, Flip, MinIoUCrop, Rotate, Zoom, ZoomOut
from ssd_lightning.data.augment import AugmentPipeline
from ssd_lightning.data.geometry import View
from ssd_lightning.data.resize import resize
from ssd_lightning.model.warp import warp
from tests.helpers import composed, voc_object, write_voc

BOXES = np.array([[30.0, 40, 150, 160], [200, 20, 280, 110]])
SEEDS = st.integers(0, 10_000)


def scene():
    """A red and a green object."""
    image = np.zeros((200, 300, 3), np.uint8)
    for channel, (x1, y1, x2, y2) in enumerate(BOXES.astype(int)):
        image[y1:y2, x1:x2, channel] = 255
    return image


@pytest.mark.parametrize(
    "augment",
    [
        Augment(),
        Augment({"rotate": Rotate(3, p=1), "flip": Flip()}),
        Augment({"out": ZoomOut(), "crop": MinIoUCrop(), "flip": Flip()}),
        Augment({"flip": Flip()}, {"upside_down": A.VerticalFlip(), "crop": A.RandomCrop(80, 100)}),
    ],
    ids=["none", "tutorial", "ssd", "albumentations"],
)
@given(seed=SEEDS)
def test_a_box_still_fits_its_object(augment, seed):
    image, boxes, rows = AugmentPipeline(augment)(scene(), BOXES, [seed], (96, 128))
    assert image.shape == (96, 128, 3)
    assert len(rows)
    for box, row in zip(boxes, rows, strict=True):
        y, x = np.nonzero(image[..., row].astype(int) - image[..., 2] > 110)
        assert box == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=1.6)


@pytest.mark.parametrize("geometry", [{}, {"flip": Flip()}], ids=["alone", "after pixels"])
def test_a_box_still_fits_its_object_on_warped_maps(tmp_path, geometry):
    objects = voc_object(BOXES[0] + (1, 1, 0, 0), "a") + voc_object(BOXES[1] + (1, 1, 0, 0), "b")
    write_voc(tmp_path, {"x": objects, "y": objects}, train="x", val="y")
    Image.fromarray(scene()).save(tmp_path / "JPEGImages/x.jpg", "PNG")
    augment = Augment(geometry, maps={"zoom": Zoom(2, 1.5, shift=0.1, p=1), "flip": Flip()})
    dataset = DetectionDataModule(tmp_path, size=(96, 128), augment=augment).train_dataloader().dataset
    batch = dataset.__getitems__([(epoch, 0) for epoch in range(60)])
    maps, objects = warp(batch.images.float(), batch.views), batch.targets.normalized()  # the image is its own map
    assert 60 < len(objects.labels) < 120
    for box, label, image in zip(objects.boxes, objects.labels, objects.image, strict=True):
        y, x = np.nonzero(maps[image, label].numpy() > 127)
        assert box.numpy() * (128, 96, 128, 96) == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=1.6)


def test_zooming_out_after_a_crop_is_refused():
    with pytest.raises(UserError, match="maps zooms out after a crop"):
        Augment(maps={"crop": MinIoUCrop(), "zoom": Zoom()})


@given(SEEDS, st.sampled_from([0.1, 0.3, 0.5]))
def test_a_crop_reaches_its_iou_and_keeps_boxes_by_their_centre(seed, least):
    whole = View(np.eye(3), np.array([300.0, 200]), np.column_stack([BOXES, [0, 1]]))
    view = MinIoUCrop([least], trials=5000)(whole, np.random.default_rng(seed))
    start = -view.matrix[:2, 2]
    assert box_iou(torch.tensor([[*start, *(start + view.size)]]), torch.tensor(BOXES)).max() >= least
    centres = (BOXES[:, :2] + BOXES[:, 2:]) / 2 - start
    assert view.boxes[:, 4].tolist() == np.flatnonzero(((centres > 0) & (centres < view.size)).all(axis=1)).tolist()


def test_where_no_crop_can_reach_the_iou_all_are_rejected():
    whole = View(np.eye(3), np.array([300.0, 200]), np.array([[100.0, 100, 110, 110]]))
    assert MinIoUCrop([0.5])(whole, np.random.default_rng(0)) is whole


def test_shrinking_averages_fine_detail():
    stripes = np.tile(np.array([255, 0, 0, 0], np.uint8)[None, :, None], (800, 200, 3))
    assert np.abs(resize(stripes, (50, 50)).astype(int) - 64).max() <= 1


def test_a_sample_depends_on_seed_and_epoch_but_not_on_the_workers():
    augment = build(composed("augment=ssd")["augment"], "augment")

    def batches(epoch=0, **settings):
        loader = DetectionDataModule(size=32, batch_size=48, augment=augment, **settings).train_dataloader()
        loader.sampler.set_epoch(epoch)
        images, ids = zip(*((batch.images, batch.targets.ids) for batch in loader), strict=True)
        return torch.cat(images)[torch.cat(ids).argsort()]

    first = batches(workers=0)
    assert first.equal(batches(workers=2))
    for other in (batches(epoch=1), batches(shuffle_seed=1)):
        assert (first != other).flatten(1).any(dim=1).float().mean() > 0.95


def test_normalising_in_the_pipeline_is_refused():
    with pytest.raises(UserError, match="remove Normalize"):
        AugmentPipeline(Augment(transforms={"normalize": A.Normalize()}))(scene(), BOXES, [0], (32, 32))
