"""The parts of a training against torchvision's, on a GPU if there is one. They need no network."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice

import pytorch_lightning as pl
import torch
from common import composed, timed
from reference import POLICIES, Samples
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, RandomSampler
from torchvision.models.detection import ssd300_vgg16, ssdlite320_mobilenet_v3_large
from torchvision.ops import box_iou

from ssd_lightning.data import DetectionDataModule
from ssd_lightning.hardware import best_accelerator, best_precision, keep_freed_memory
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.inference.network import Network
from ssd_lightning.model import (
    NMS,
    Anchors,
    DefaultBoxes,
    FusedHead,
    MapShape,
    Predictions,
    SSDCoder,
    SSDLiteMobileNet,
)
from ssd_lightning.model.pyramid import Pyramid
from ssd_lightning.pretrained import locate
from ssd_lightning.process import quiet_lightning
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.training import builders
from ssd_lightning.training.depthwise import speed_up_depthwise

DEVICE, BATCH, SIDE = torch.device(best_accelerator()), 32, 300
ON_CPU = DEVICE.type == "cpu"
MODELS = {"ssdlite320": ssdlite320_mobilenet_v3_large, "ssd300": ssd300_vgg16}
SAME_NETWORK = {"ssdlite320": ["backbone.reduced_tail=true"], "ssd300": []}  # as torchvision builds it untrained
STEPS = {"ssdlite320": (2, 10), "ssd300": (1, 2)} if ON_CPU else dict.fromkeys(MODELS, (10, 60))  # warm-up, timed


def training(options, stock_peer=True):
    """Each in a fresh process, since our side changes the allocator of its own."""

    def rate(function, *arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, options.root, *arguments).result()

    for name in MODELS:
        ours = rate(_our_rate, name)
        peers = {False: "torchvision", True: "torchvision with our precision and memory format"}
        for tuned in (False, True) if stock_peer else (True,):
            theirs = rate(_their_rate, name, tuned)
            yield f"Training `{name}`", f"{ours:.1f} images/s", f"{peers[tuned]}: {theirs:.1f} images/s", ours / theirs


@quiet_lightning()
def _our_rate(root, name):
    keep_freed_memory(unlimited=True)  # as the command line does
    (warm, counted), marks, images = STEPS[name], [], []

    class Clock(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            images.append(len(batch.targets))
            if trainer.global_step in (warm, warm + counted):
                marks.append(_now())

    config = composed(f"experiment={name}", "backbone.pretrained=false", "cuda_graphs=true", *SAME_NETWORK[name])
    config["data"]["root"] = root
    brief = {"max_epochs": -1, "max_steps": warm + counted, "limit_val_batches": 0, "check_val_every_n_epoch": 1}
    config["trainer"] = Machine.local().resolve_auto(config["trainer"] | brief)
    data = builders.build_data(config)
    builders.build_trainer(config, [Clock()]).fit(builders.build_module([config], data), data)
    return sum(images[warm:]) / (marks[1] - marks[0])


def _their_rate(root, name, tuned):
    """The loop of torchvision's detection references, with as many loader processes as we take."""
    torch.manual_seed(0)
    (warm, counted), data = STEPS[name], DetectionDataModule(root)
    samples = Samples(data.catalog.split("train"), data.classes, POLICIES[name])
    sampler = RandomSampler(samples, True, BATCH * (warm + counted))
    workers = data.workers_for(DEVICE.type)
    batches = iter(
        DataLoader(samples, BATCH, sampler=sampler, num_workers=workers, collate_fn=list, pin_memory=not ON_CPU)
    )
    model = MODELS[name](weights_backbone=None, num_classes=len(data.classes) + 1).to(DEVICE)
    model = model.to(memory_format=torch.channels_last) if tuned else model
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9, weight_decay=5e-4)
    marks = []
    for steps in (warm, counted):
        for batch in islice(batches, steps):
            images = [image.to(DEVICE, non_blocking=True) for image, _ in batch]
            targets = [
                {key: value.to(DEVICE, non_blocking=True) for key, value in target.items()} for _, target in batch
            ]
            with torch.autocast(DEVICE.type, torch.bfloat16, tuned and best_precision(DEVICE.type) == "bf16-mixed"):
                loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        marks.append(_now())
    return BATCH * counted / (marks[1] - marks[0])


def loss(options):
    """From random outputs and the labels of 32 images to the outputs' gradients."""
    recipe, data = builders.build_recipe(composed("experiment=ssd300")), DetectionDataModule(options.root)
    targets = data.dataset("train").__getitems__(range(BATCH)).targets.learnable().normalized()
    targets = pl.utilities.move_data_to_device(targets, DEVICE)
    anchors, theirs = DefaultBoxes(recipe.anchors).to(DEVICE), _ssd300(len(data.classes))
    logits, offsets = (each.requires_grad_() for each in _random_outputs(len(anchors), len(data.classes)))
    images, in_pixels = [targets.image == image for image in range(BATCH)], [anchors.boxes * SIDE] * BATCH
    wanted = [{"boxes": targets.boxes[rows] * SIDE, "labels": targets.labels[rows] + 1} for rows in images]

    def backward(total):
        torch.autograd.grad(total, [logits, offsets])
        return total.detach()

    def own():
        predictions = Predictions(logits, offsets, anchors, recipe.coder, background=True)
        terms = recipe.loss(predictions, recipe.matcher(anchors, targets, predictions.detached()))
        return backward((terms.classes + terms.boxes).sum() / terms.weight.sum())

    def peer():
        matched = [theirs.proposal_matcher(box_iou(each["boxes"], in_pixels[0])) for each in wanted]
        outputs = {"cls_logits": logits, "bbox_regression": offsets}
        return backward(sum(theirs.compute_loss(wanted, outputs, in_pixels, matched).values()))

    torch.testing.assert_close(own(), peer(), rtol=0.01, atol=0)  # they break ties among forced matches differently
    yield _compared("Matching and loss, 32 images of 8,732 boxes, forward and backward", own, peer)


def suppression(options):
    """From raw outputs for 32 images to their detections, at the paper's thresholds."""
    anchors = DefaultBoxes(builders.build_recipe(composed("experiment=ssd300")).anchors).to(DEVICE)
    cases = [("untrained", Predictions(*_random_outputs(len(anchors), 20), anchors, SSDCoder(), background=True))]
    for path in options.trained:
        network = Network(Checkpoint.load(locate(path))).to(DEVICE)
        images = DetectionDataModule(options.root, size=network.backbone.size).dataset("test")
        raw = network.head(network.backbone(images.__getitems__(range(BATCH)).images.to(DEVICE)))
        cases.append((f"trained, {int((raw.scores > 0.01).sum()) // BATCH:,} candidates an image", raw))
    for name, raw in cases:
        theirs, outputs = _ssd300(raw.logits.shape[2] - 1), {"cls_logits": raw.logits, "bbox_regression": raw.offsets}
        peer = partial(
            theirs.postprocess_detections, outputs, [raw.anchors.boxes * SIDE] * BATCH, [(SIDE, SIDE)] * BATCH
        )
        own = partial(NMS().detect, raw)
        found = own()
        for image, expected in enumerate(peer()):
            torch.testing.assert_close(found.scores[found.image == image][:20], expected["scores"][:20])
        yield _compared(f"Decoding and NMS, 32 images of {len(raw.anchors):,} boxes, {name}", own, peer)


def compiling(options):
    """Forward and backward, with torch.compile and without, of the parts that take most of a step."""
    backbone, layout = SSDLiteMobileNet(pretrained=False), {"device": DEVICE, "memory_format": torch.channels_last}
    speed_up_depthwise(backbone)
    pyramid = Pyramid([MapShape(768, (20, 20))], Anchors().cells, FusedHead())
    images, maps = torch.zeros(BATCH, 3, 320, 320, dtype=torch.uint8), torch.randn(16, 768, 20, 20).bfloat16()
    for name, part, given in (
        ("The default recipe's pyramid", pyramid, {0: maps.to(**layout)}),
        ("SSDLite's backbone", backbone, images.to(**layout)),
    ):

        def step(function, given=given):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                outputs = tree_leaves(function(given))
            torch.autograd.backward(outputs, [output.detach() for output in outputs])

        compiled = torch.compile(part.to(**layout))
        seconds, _ = timed(partial(step, compiled))
        work = f"{name} under `torch.compile`, which first takes {seconds:.0f} s"
        yield _compared(work, partial(step, compiled), partial(step, part), "without", rounds=5)


def _ssd300(classes):
    return ssd300_vgg16(weights_backbone=None, num_classes=classes + 1)


def _random_outputs(boxes, classes):
    torch.manual_seed(0)
    return torch.randn(BATCH, boxes, classes + 1, device=DEVICE), torch.randn(BATCH, boxes, 4, device=DEVICE)


def _compared(work, own, peer, label="torchvision", rounds=15):
    """Medians of rounds in which the two take turns, both under our allocator setting."""
    keep_freed_memory(unlimited=True)

    def seconds(function):
        start = _now()
        function()
        return _now() - start

    ours, theirs = map(statistics.median, zip(*((seconds(own), seconds(peer)) for _ in range(rounds)), strict=True))
    return work, f"{1000 * ours:.1f} ms", f"{label}: {1000 * theirs:.1f} ms", theirs / ours


def _now():
    if not ON_CPU:
        torch.accelerator.synchronize()
    return time.perf_counter()
