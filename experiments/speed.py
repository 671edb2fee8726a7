"""Times ssd_lightning against its peers, in one run on one machine, and then every command.

python experiments/speed.py --root VOCdevkit/VOC2007 --small DIR --trained RUN
python experiments/speed.py training loss suppression      # needs no network and no data; uses a GPU if there is one
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from common import composed, print_head, print_row, rows, ssd, timed
from reference import SSD_STEPS, Samples, with_pillow
from steps import compiling, loss, suppression, training
from torchmetrics.detection import MeanAveragePrecision
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2
from waits import print_waits

from ssd_lightning.config import build
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.generated import generated_set
from ssd_lightning.evaluation import COCOMetric
from ssd_lightning.evaluation.coco import COCO_METRICS
from ssd_lightning.files import read_json
from ssd_lightning.structures import Detections, Targets

# The share that the recipe holds out of trainval, scored every epoch.
HELD_OUT = ["data.val=null", "data.holdout=0.1", "trainer.check_val_every_n_epoch=1"]
SIX = ["anchors.k=1,3,6", "matcher.threshold=0.4,0.5"]


def sweep(options):
    """Whole commands from a cold cache, with start-up, validation, checkpoints and W&B's offline runs."""

    def train(launcher):
        with tempfile.TemporaryDirectory() as folder:
            settings = (
                f"data.root={options.root}",
                "trainer.max_epochs=1",
                f"hydra/launcher={launcher}",
                f"out={folder}/out",
            )
            cost = ssd("train", "-m", "experiment=tutorial", "anchors.grids=[4],[4,2,1]", *SIX, *settings, cache=folder)
            return cost, [row | {"seconds": None} for row in rows(f"{folder}/out/results.csv")]

    # Fills the system's file cache for both sides.
    for record in DetectionDataModule(options.root, val=None, holdout=0.2).catalog.split("train"):
        record.image.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        ssd(
            "train",
            "experiment=tutorial",
            f"data.root={options.root}",
            "trainer.max_steps=1",
            f"out={folder}",
            cache=folder,
        )
    ((ours, memory), together), ((theirs, _), alone) = train("local"), train("basic")
    assert together == alone, "sharing changed a result"
    cells = f"{ours:.0f} s, {memory:.1f} GB", f"one by one: {theirs:.0f} s"
    yield "Twelve tutorial variants, one epoch", *cells, theirs / ours


def cache(options):
    """One epoch of the default recipe on the train split, from its first step to its checkpoint, with validation.

    The twelve are timed together. Alone and from images the backbone takes nearly all the time, so the cheapest of
    them is timed, and stands for each.
    """

    def epoch(folder, name, *settings):
        out, marks = Path(folder, name), {}

        def note(seconds):
            for progress in map(read_json, out.rglob("progress.json")):
                if progress["state"] == "training":
                    marks.setdefault(progress["epoch"], seconds)
            return 1 in marks

        ssd("train", *settings, f"data.root={options.root}", *HELD_OUT, f"out={out}", cache=folder, until=note)
        return marks[1] - marks[0] if name != "fill" else None

    cheapest = "anchors.grids=[10,5]", "anchors.k=1"
    with tempfile.TemporaryDirectory() as folder:
        epoch(folder, "fill", *cheapest)
        ours = epoch(folder, "together", "-m", "anchors.grids=[10,5],[20,10,5]", *SIX)
        theirs = 12 * epoch(folder, "alone", *cheapest, "data.cache_gb=0")
    cells = f"{ours:.0f} s", f"twelve runs from images: {theirs:.0f} s"
    yield "Twelve default variants, one epoch, warm cache", *cells, theirs / ours


def augmentation(options, count=1000):
    """On one core, from files to 300x300 uint8 images with their boxes. The peer gets its faster decoder."""
    augment = build(composed("augment=ssd")["augment"], "augment")
    dataset = DetectionDataModule(options.root, size=300, augment=augment).train_dataloader().dataset
    records = dataset.records[:count]
    reference = v2.Compose([*SSD_STEPS, v2.Resize((300, 300))])  # the resize is what its model then does

    def peer(decode):
        torch.manual_seed(0)
        samples = Samples(records, dataset.labels, reference, decode)
        for index in range(len(samples)):
            samples[index]

    def own():
        for start in range(0, len(records), 20):
            dataset.__getitems__([(0, index) for index in range(start, min(start + 20, len(records)))])

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    own()  # fills the system's file cache for both sides
    decoders = with_pillow, lambda path: tv_tensors.Image(decode_image(str(path), "RGB"))
    ours, theirs = timed(own)[0], min(timed(lambda decode=decode: peer(decode))[0] for decode in decoders)
    torch.set_num_threads(threads)
    rates = f"{len(records) / ours:.0f} images/s", f"torchvision: {len(records) / theirs:.0f} images/s"
    yield "Decoding and the paper's augmentation, one core", *rates, theirs / ours


def scoring(options, images=5000, batch=50):
    """Generated boxes in COCO val's proportions: 80 classes, and for each image 7 objects and 100 detections."""
    rng, ours, theirs = np.random.default_rng(0), [], []
    for first in range(0, images, batch):
        size = np.exp(rng.uniform(2.5, 5.7, (batch, 7, 2)))
        start, labels = rng.uniform(0, 340, size.shape), rng.integers(80, size=(batch, 7))
        boxes = np.concatenate([start, start + size], axis=2)
        copies = np.arange(100) % 7
        noise = rng.uniform(0, 0.4, (batch, 100, 1))
        found = boxes[:, copies] + noise * rng.uniform(-1, 1, (batch, 100, 4)) * np.tile(size[:, copies], 2)
        guessed = np.where(np.arange(100) < 21, labels[:, copies], rng.integers(80, size=(batch, 100)))
        scores = rng.uniform(size=(batch, 100)) * (1 - 2 * noise[..., 0]) * np.where(np.arange(100) < 21, 1, 0.4)
        boxes, found, scores = (torch.tensor(array).float() for array in (boxes, found, scores))
        labels, guessed, image = torch.tensor(labels), torch.tensor(guessed), torch.arange(batch)
        flat, no = boxes.flatten(0, 1), torch.zeros(batch * 7, dtype=torch.bool)
        area, sizes = (flat[:, 2:] - flat[:, :2]).prod(1), torch.full((batch, 2), 640)
        targets = Targets(flat, labels.flatten(), image.repeat_interleave(7), no, no, area, image + first, sizes, 7)
        ours.append(
            (
                Detections(found.flatten(0, 1), scores.flatten(), guessed.flatten(), image.repeat_interleave(100)),
                targets,
            )
        )
        predictions = [{"boxes": found[i], "scores": scores[i], "labels": guessed[i]} for i in image]
        theirs.append((predictions, [{"boxes": boxes[i], "labels": labels[i]} for i in image]))

    def score(metric, batches):
        for arguments in batches:
            metric.update(*arguments)
        figures = metric.compute()
        return [float(figures[name]) for name in COCO_METRICS]

    own, figures = timed(lambda: score(COCOMetric([str(label) for label in range(80)]), ours))
    peer, expected = timed(lambda: score(MeanAveragePrecision(), theirs))
    assert np.allclose(figures, expected, atol=1e-3), "the figures differ"  # the peer's thresholds are float32
    yield "COCO scoring of 5,000 images", f"{own:.2f} s", f"torchmetrics: {peer:.1f} s", peer / own


if __name__ == "__main__":
    benchmarks = {
        each.__name__: each for each in (training, loss, suppression, compiling, augmentation, scoring, sweep, cache)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(benchmarks)}, commands")
    parser.add_argument("--root", type=Path, help="the VOC2007 folder; without it, a small generated set")
    parser.add_argument("--small", type=Path, help="a small data set, on which the commands are timed too")
    parser.add_argument(
        "--trained", type=Path, nargs="*", default=[], help="checkpoints with the paper's loss and coder"
    )
    options = parser.parse_args()
    options.root, names = options.root or generated_set(), options.only or [*benchmarks, "commands"]
    if unknown := set(names) - {*benchmarks, "commands"}:
        parser.error(f"there is no benchmark named {unknown.pop()}")
    if chosen := [benchmarks[name] for name in names if name in benchmarks]:
        print_head("Work", "ssd_lightning", "Peer", "Ratio")
    for benchmark in chosen:
        for *cells, ratio in benchmark(options):
            print_row(*cells, f"{ratio:.1f}x")
    if "commands" in names:
        print_waits(options.small or generated_set(), options.root)
