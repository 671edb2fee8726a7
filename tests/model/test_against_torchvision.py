"""With the same weights and settings, our presets compute what torchvision's SSDs do."""

import pytest
import torch
from torch import nn
from torchvision.models.detection import ssd300_vgg16, ssdlite320_mobilenet_v3_large

from ssd_lightning import Detector
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.model import NMS
from ssd_lightning.training import SSDModule, builders
from tests.helpers import composed, targets

CLASSES = ["a", "b", "c"]
# No image is empty and no two objects share a best box: there torchvision departs from the paper.
OBJECTS = targets([(0.11, 0.13, 0.42, 0.57, 0), (0.52, 0.31, 0.93, 0.88, 2)], [(0.23, 0.41, 0.79, 0.72, 1)])
CASES = {"ssd300": ssd300_vgg16, "ssdlite320": ssdlite320_mobilenet_v3_large}


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    """torchvision's model with random weights, and their file."""
    torch.manual_seed(0)
    theirs = CASES[request.param](weights=None, weights_backbone=None, num_classes=4, topk_candidates=10**5)
    for layer in theirs.modules():  # so that the signal survives untrained layers, and the scores differ
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        calibration = nn.functional.interpolate(torch.randn(8, 3, 12, 12), 320, mode="bilinear")
        theirs.head(list(theirs.backbone(calibration).values())) if request.param == "ssdlite320" else None
    file = tmp_path_factory.mktemp("weights") / f"{request.param}.pth"
    torch.save(dict(reversed(theirs.state_dict().items())), file)
    return theirs.eval(), file


@pytest.fixture(scope="module")
def pair(saved):
    theirs, file = saved
    checkpoint = Checkpoint.load(file)
    backbone = checkpoint.built_backbone(checkpoint.config)
    ours = SSDModule(backbone, CLASSES, builders.build_recipe(checkpoint.config)).eval()
    checkpoint.fill(ours.members[0].head, checkpoint.head)
    images = nn.functional.interpolate(torch.rand(2, 3, 12, 12) * 255, backbone.size, mode="bilinear").byte()
    with torch.no_grad():
        yield ours, ours(images)[0], theirs, images / 255


def test_the_presets_have_their_layers(saved):
    config = Checkpoint.load(saved[1]).config
    preset = composed(f"experiment={saved[1].stem}")
    assert (config["head"], config["anchors"]["grids"]) == (preset["head"], preset["anchors"]["grids"])


@pytest.mark.slow
def test_a_detector_from_their_file_finds_what_their_model_does(saved, pair):
    theirs, images = saved[0], pair[3]
    found, [expected] = Detector(saved[1], bfloat16=False, score=theirs.score_thresh)(images[0]), theirs(images[:1])
    torch.testing.assert_close(found.scores[:20], expected["scores"][:20], atol=1e-3, rtol=0)
    assert torch.cdist(found.boxes[:20], expected["boxes"]).amin(dim=1).max() < 0.5


def test_default_boxes_and_raw_outputs_are_equal(pair):
    _, found, theirs, images = pair
    batch, _ = theirs.transform(images)
    maps = list(theirs.backbone(batch.tensors).values())
    close(found.anchors.boxes, theirs.anchor_generator(batch, maps)[0] / images.shape[-1])
    outputs = theirs.head(maps)
    assert outputs["cls_logits"].std() > 0.1
    close(found.logits, outputs["cls_logits"])
    close(found.offsets, outputs["bbox_regression"])


def test_losses_are_equal(pair, monkeypatch):
    ours, found, theirs, images = pair
    monkeypatch.setattr(theirs, "training", True)  # gives losses, while its BatchNorm layers stay as they are
    chosen = [OBJECTS.image == image for image in range(2)]
    boxes = OBJECTS.boxes * images.shape[-1]
    losses = theirs(images, [{"boxes": boxes[rows], "labels": OBJECTS.labels[rows] + 1} for rows in chosen])
    recipe = ours.members[0].recipe
    terms = recipe.loss(found, recipe.matcher(found.anchors, OBJECTS, found))
    close(terms.classes.sum() / terms.weight.sum(), losses["classification"])
    close(terms.boxes.sum() / terms.weight.sum(), losses["bbox_regression"])


def test_detections_are_equal(pair):
    _, found, theirs, images = pair
    nms = NMS(theirs.nms_thresh, theirs.score_thresh, 10**5, theirs.detections_per_img)
    ours = nms(found.boxes, found.scores)
    for image, expected in enumerate(theirs(images)):
        mine = ours[ours.image == image]
        assert len(mine) == len(expected["scores"]) == nms.top
        close(mine.scores, expected["scores"])
        # Scores that differ only by rounding may change places, so each detection looks for its twin.
        rows = torch.column_stack([mine.boxes, mine.labels + 1, mine.scores])
        twins = torch.column_stack([expected["boxes"] / images.shape[-1], expected["labels"], expected["scores"]])
        assert (rows[:, None] - twins).abs().amax(dim=2).amin(dim=1).max() < 1e-4
