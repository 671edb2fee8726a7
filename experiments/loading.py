"""Reading a generated data set of COCO train's size against pycocotools, and memory with crowded images.

python experiments/loading.py [index yolo workers crowded]

Each figure comes from a new process, after its imports.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import psutil
from common import print_head, print_row, timed


def generate(root, images, pictures):
    """With COCO's 7.3 boxes an image, each with a polygon of 24 points. The pictures are tiny."""
    rng, count = np.random.default_rng(0), round(images * 860 / 118)
    if not (file := root / "annotations" / "instances_train2017.json").exists():
        file.parent.mkdir(parents=True)
        polygons = [json.dumps([rng.uniform(0, 480, 48).round(2).tolist()]) for _ in range(100)]
        columns = rng.integers(images, size=count), rng.integers(1, 81, count), rng.uniform(1, 15, (count, 4)).round(2)
        objects = (
            f'{{"segmentation":{polygons[n % 100]},"area":{box[2] * box[3]},"iscrowd":0,"image_id":{image},'
            f'"bbox":{box},"category_id":{category},"id":{n + 1}}}'
            for n, (image, category, box) in enumerate(zip(*(column.tolist() for column in columns), strict=True))
        )
        listed = [{"file_name": f"{n:012}.jpg", "height": 32, "width": 32, "id": n} for n in range(images)]
        start = {"info": {}, "images": listed, "categories": [{"id": n, "name": f"class {n}"} for n in range(1, 81)]}
        file.write_text(f'{json.dumps(start)[:-1]},"annotations":[{",".join(objects)}]}}')
    if pictures and not (root / "train2017").exists():
        (root / "train2017").mkdir()
        jpeg = cv2.imencode(".jpg", np.zeros((32, 32, 3), np.uint8))[1].tobytes()
        for n in range(images):
            (root / "train2017" / f"{n:012}.jpg").write_bytes(jpeg + str(n).encode())
    return file


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def cost(work):
    """Seconds, and the gigabytes by which the process's peak rises."""
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")
    seconds, _ = timed(work)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return seconds, (1024 * int(peak.split()[1]) - before) / 1e9


def ours(root, need_images):
    from ssd_lightning.data import Catalog

    def index():
        catalog = Catalog(root, need_images=need_images)
        return catalog.fingerprint("train", "val"), catalog.notes()

    return cost(index)


def theirs(file):
    from pycocotools.coco import COCO

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return cost(lambda: COCO(file))


def index(folder):
    for images in (11_800, 118_000):
        file = apart(generate, root := folder / str(images), images, False)
        costs = {"pycocotools": apart(theirs, file), "labels": apart(ours, root, False)}
        apart(generate, root, images, True)
        costs |= {"labels indexed, images checked": apart(ours, root, True), "the next time": apart(ours, root, True)}
        for name, (seconds, gigabytes) in costs.items():
            print_row(
                f"{images:,} images, {file.stat().st_size / 1e6:.0f} MB: {name}",
                f"{seconds:.1f} s",
                f"{gigabytes:.2f} GB",
            )


def generate_yolo(root, images):
    """With COCO's 7.3 boxes an image. The pictures are tiny."""
    rng = np.random.default_rng(0)
    for folder in ("images", "labels"):
        (root / folder / "train").mkdir(parents=True)
    (root / "data.yaml").write_text(f"train: images/train\nnames: {[f'class {n}' for n in range(80)]}")
    jpeg = cv2.imencode(".jpg", np.zeros((32, 32, 3), np.uint8))[1].tobytes()
    for n, count in enumerate(rng.poisson(860 / 118, images)):
        boxes = rng.uniform(0.25, 0.5, (count, 4)).round(6).tolist()
        (root / f"images/train/{n:012}.jpg").write_bytes(jpeg + str(n).encode())
        (root / f"labels/train/{n:012}.txt").write_text("".join(f"{n % 80} {x} {y} {w} {h}\n" for x, y, w, h in boxes))


def yolo(folder):
    for images in (11_800, 118_000):
        apart(generate_yolo, root := folder / f"yolo-{images}", images)
        for name in ("labels indexed, images checked", "the next time"):
            seconds, gigabytes = apart(ours, root, True)
            print_row(f"{images:,} images in YOLO form: {name}", f"{seconds:.1f} s", f"{gigabytes:.2f} GB")


def workers(folder):
    from ssd_lightning.data import DetectionDataModule

    apart(generate, root := folder / "118000", 118_000, True)
    loader = DetectionDataModule(root, size=32, batch_size=64, workers=2).train_dataloader()
    for step, _ in enumerate(loader):
        if step in (len(loader) // 20, len(loader) - 1):
            own = max(child.memory_full_info().uss for child in psutil.Process().children())
            print_row(f"A loader's process after {(step + 1) / len(loader):.0%} of an epoch", "", f"{own / 1e9:.3f} GB")


def match_and_loss(matcher):
    import torch

    from ssd_lightning import training
    from ssd_lightning.model import Anchors, DefaultBoxes, Predictions, SSDCoder
    from ssd_lightning.structures import Targets

    batch, each = 32, 1000
    anchors, count = DefaultBoxes(Anchors([64, 32, 16, 8, 4, 2, 1], [4, 6, 6, 6, 6, 4, 4])), batch * each
    start, no = 0.9 * torch.rand(count, 2), torch.zeros(count, dtype=torch.bool)
    boxes, image = torch.cat([start, start + 0.01 + 0.09 * torch.rand(count, 2)], 1), torch.arange(count) // each
    objects = Targets(boxes, image % 20, image, no, no, no.float(), torch.arange(batch), torch.ones(batch, 2), each)
    logits, offsets = (torch.randn(batch, len(anchors), columns, requires_grad=True) for columns in (21, 4))

    def step():
        predictions = Predictions(logits, offsets, anchors, SSDCoder(), True)
        with torch.no_grad():
            match = getattr(training, matcher)()(anchors, objects, predictions.detached())
        terms = training.MultiBoxLoss()(predictions, match)
        (terms.classes + terms.boxes).sum().backward()

    return cost(step)


def crowded(folder):
    for matcher in ("SSDMatcher", "TaskAlignedMatcher"):
        seconds, gigabytes = apart(match_and_loss, matcher)
        print_row(
            f"{matcher} and loss: 32 images of 1,000 objects, 24,564 boxes", f"{seconds:.1f} s", f"{gigabytes:.2f} GB"
        )


if __name__ == "__main__":
    benchmarks = {benchmark.__name__: benchmark for benchmark in (index, yolo, workers, crowded)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(benchmarks)}")
    names = parser.parse_args().only or benchmarks
    print_head("Work", "Time", "Memory")
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_CACHE_HOME"] = temporary
        for name in names:
            benchmarks[name](Path(temporary))
