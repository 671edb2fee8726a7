"""torchvision's SSDLite320 on an ImageNet backbone, with settings that suit a short run."""

from functools import partial
from itertools import count, islice
from unittest.mock import patch

import torch
from common import timed
from reference import POLICIES, TO_FLOAT, Samples, with_pillow
from torch import nn
from torchvision.models import mobilenet_v3_large
from torchvision.models.detection import ssdlite

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.evaluation import Scorer
from ssd_lightning.hardware import keep_freed_memory
from ssd_lightning.model import SSDLiteMobileNet
from ssd_lightning.structures import Detections

BATCH = 16


def train(root, run, epochs=6):
    """On the images that our recipes train on, for as many steps as `epochs` of all trainval take.

    Gives (seconds, validation mAP) after each of those. Its clock stops while it is scored.
    """
    keep_freed_memory(unlimited=True)  # as our command line does
    data, model, steps, advance = _training(root, epochs)
    curve, seconds = [], 0.0
    for _ in range(epochs):
        seconds += timed(lambda: advance(steps))[0]
        curve.append((seconds, _score(model, data, "val")))
    run.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), run / "weights.pt")
    return {"seconds": seconds, "curve": curve}


def stock_epoch(root, tried=40):
    """The seconds that an epoch of trainval takes with the allocator left alone, from some steps after a warm-up."""
    _, _, steps, advance = _training(root, 1)
    advance(5)
    return timed(lambda: advance(tried))[0] * steps / tried


def _training(root, epochs):
    torch.manual_seed(0)
    data = DetectionDataModule(root, train="trainval")
    samples = Samples(data.catalog.split("train"), data.classes, POLICIES["ssdlite320"])
    steps = (len(samples) + len(data.catalog.split("val"))) // BATCH
    model = network(len(data.classes))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, epochs * steps, pct_start=0.05, cycle_momentum=False
    )
    stream = (samples[index] for _ in count() for index in torch.randperm(len(samples)).tolist())

    def advance(count):
        model.train()
        for _ in range(count):
            sum(model(*map(list, zip(*islice(stream, BATCH), strict=True))).values()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    return data, model, steps, advance


def test(root, run):
    data = DetectionDataModule(root, train="trainval")
    model = network(len(data.classes))
    model.load_state_dict(torch.load(run / "weights.pt"))
    return _score(model, data, "test")


def network(classes):
    """With timm's ImageNet weights, which fit the network without its reduced tail."""
    published, norm = SSDLiteMobileNet(), partial(nn.BatchNorm2d, momentum=0.03)
    scaling = {"image_mean": (published.mean / 255).flatten(), "image_std": (published.std / 255).flatten()}
    with patch.object(ssdlite, "mobilenet_v3_large", lambda **_: mobilenet_v3_large(norm_layer=norm)):
        model = ssdlite.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=classes + 1, **scaling)
    features = model.backbone.features
    features.load_state_dict(dict(zip(features.state_dict(), published.body.state_dict().values(), strict=True)))
    return model.to(memory_format=torch.channels_last)


@torch.inference_mode()
def _score(model, data, split):
    records, found = data.catalog.split(split), []
    for start in range(0, len(records), BATCH):
        found += model.eval()([TO_FLOAT(with_pillow(r.image)) for r in records[start : start + BATCH]])
    boxes, scores, labels = (torch.cat([each[key] for each in found]) for key in ("boxes", "scores", "labels"))
    image = torch.repeat_interleave(torch.tensor([len(each["scores"]) for each in found]))
    targets = records.targets(data.classes, torch.float32)
    return Scorer(data.classes, "voc").score(Detections(boxes, scores, labels - 1, image), targets)["voc07_map"]
