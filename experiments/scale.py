"""How start-up and memory grow with the variants of a sweep and with the images and classes of a data set.

python experiments/scale.py [variants] [images] [classes]
"""

import argparse
import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
from common import print_head, print_row, ssd

SMALL = ("backbone.name=test_resnet", "backbone.pretrained=false", "data.size=64", "head.channels=16")
SMALL += ("anchors.grids=[4,2]", "trainer.max_epochs=1", "logger=csv")


def variants(folder):
    """The default recipe on the generated set, with a warm cache: until training starts, and one epoch's memory."""
    recipe = ("train", "trainer.max_epochs=1", "logger=csv")
    ssd(*recipe, f"out={folder / 'warm'}", cache=folder)
    for count in (1, 20, 200):
        out, started = folder / str(count), []

        def note_start(seconds, out=out, started=started):
            if not started and any("training" in path.read_text() for path in out.rglob("progress.json")):
                started.append(seconds)

        sweep = ["-m", f"optimizer.lr={','.join(str(n / 1e5) for n in range(1, count + 1))}"] * (count > 1)
        cost = ssd(*recipe, *sweep, f"out={out}", cache=folder, until=note_start)
        print_row(f"Variants: {count}", f"{started[0]:.0f} s", f"{cost.seconds:.0f} s", f"{cost.gigabytes:.2f} GB")


def images(folder):
    """A tiny backbone and input, from a cold cache, on as many images as VOC2007 trainval and on ten times that."""
    rng = np.random.default_rng(0)
    for count in (5_011, 50_110):
        root = folder / f"set{count}"
        root.mkdir()
        for number in range(count):
            cv2.imwrite(str(root / f"{number}.jpg"), rng.integers(256, size=(32, 32, 3), dtype=np.uint8))
        labels = {
            "images": [{"id": n, "file_name": f"{n}.jpg", "width": 32, "height": 32} for n in range(count)],
            "annotations": [{"id": n, "image_id": n, "category_id": 1, "bbox": [4, 4, 20, 16]} for n in range(count)],
            "categories": [{"id": 1, "name": "noise"}],
        }
        (root / "labels.json").write_text(json.dumps(labels))
        cost = ssd(
            "train", *SMALL, f"data.root={root / 'labels.json'}", f"out={folder / str(count)}", cache=root / ".c"
        )
        cached = sum(path.stat().st_size for path in (root / ".c").rglob("*")) / 1e9
        print_row(
            f"Images: {count:,}, cached in {cached:.2f} GB", "", f"{cost.seconds:.0f} s", f"{cost.gigabytes:.2f} GB"
        )


def classes(folder):
    """`ssd eval` of saved detections, 200 in each of 5,000 images of 1,200 classes, with its error analysis."""
    rng = np.random.default_rng(0)
    objects, detections = [], []
    for image in range(5000):
        boxes = np.hstack([rng.uniform(0, 400, (200, 2)), rng.uniform(10, 200, (200, 2))])
        labels = rng.integers(1200, size=200).tolist()
        for number, (box, label) in enumerate(zip(boxes, labels, strict=True)):
            row = {"image_id": image, "category_id": label}
            detections.append(
                row | {"bbox": box.round(2).tolist(), "score": rng.uniform() * (1 if number < 12 else 0.3)}
            )
            if number < 12:
                objects.append(row | {"id": len(objects) + 1, "bbox": (box + rng.normal(0, 2, 4)).clip(1).tolist()})
    labels = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 640, "height": 640} for n in range(5000)],
        "annotations": objects,
        "categories": [{"id": n, "name": f"class {n}"} for n in range(1200)],
    }
    (folder / "set").mkdir()
    (folder / "set/labels.json").write_text(json.dumps(labels))
    (folder / "found.json").write_text(json.dumps(detections))
    paths = f"detections={folder / 'found.json'}", f"data.root={folder / 'set/labels.json'}", f"out={folder / 'out'}"
    cost = ssd("eval", *paths, cache=folder)
    print_row("Scoring 1,200 classes in 5,000 images", "", f"{cost.seconds:.0f} s", f"{cost.gigabytes:.2f} GB")


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (variants, images, classes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(benchmarks)}")
    names = parser.parse_args().only or benchmarks
    print_head("Work", "Until training starts", "In all", "Peak memory")
    for name in names:
        with tempfile.TemporaryDirectory() as temporary:
            benchmarks[name](Path(temporary))
