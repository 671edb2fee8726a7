import csv
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image

from ssd_lightning.model import Anchors, DefaultBoxes, Predictions, SSDCoder
from ssd_lightning.structures import Detections, Targets

# A model and a training so small that a command takes about a second.
TINY = (
    *("backbone.name=test_resnet", "backbone.pretrained=false", "data.size=64", "data.batch_size=8", "head.channels=8"),
    *("anchors.grids=[4,2]", "trainer.max_epochs=2", "trainer.limit_train_batches=2", "trainer.limit_val_batches=2"),
    "logger=csv",
)


def quick_and_slow(cases, quick):
    """Returns the cases as parameters, with those that are not `quick` marked as slow."""
    return [pytest.param(case, marks=() if quick(case) else pytest.mark.slow) for case in cases]


def targets(*images, difficult=(), crowd=(), ids=None, size=1):
    """Each image is a list of (x1, y1, x2, y2, label). `difficult` and `crowd` are rows over the whole batch."""
    rows = torch.tensor([(*row, i) for i, image in enumerate(images) for row in image], dtype=torch.float32).view(-1, 6)
    boxes, numbers = rows[:, :4], torch.arange(len(rows))
    return Targets(
        boxes=boxes,
        labels=rows[:, 4].long(),
        image=rows[:, 5].long(),
        difficult=torch.isin(numbers, torch.tensor(difficult)),
        crowd=torch.isin(numbers, torch.tensor(crowd)),
        area=(boxes[:, 2:] - boxes[:, :2]).prod(dim=1),
        ids=torch.tensor(ids or range(len(images))),
        sizes=torch.full((len(images), 2), size),
        most=max(map(len, images)),
    )


def random_targets(counts, classes=3, seed=0):
    rng = np.random.default_rng(seed)

    def box():
        size = rng.uniform(0.03, 0.6, 2)
        start = rng.uniform(0, 1 - size)
        return (*start, *(start + size), rng.integers(classes))

    return targets(*([box() for _ in range(count)] for count in counts))


def detections(*images):
    """Each image is a list of (x1, y1, x2, y2, label, score)."""
    rows = torch.tensor([(*row, i) for i, image in enumerate(images) for row in image], dtype=torch.float32).view(-1, 7)
    return Detections(rows[:, :4], rows[:, 5], rows[:, 4].long(), rows[:, 6].long())


def cells(grid, **settings):
    """Default boxes that are the cells of one grid."""
    return DefaultBoxes(Anchors(**{"grids": [grid], "k": 1, "zoom": 1} | settings))


def predictions(anchors, logits, offsets=None, background=False, coder=SSDCoder()):
    offsets = torch.zeros(*logits.shape[:2], 4) if offsets is None else offsets
    return Predictions(logits, offsets, anchors, coder, background)


def quiet_trainer(**settings):
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(**off | {"accelerator": "cpu", "num_sanity_val_steps": 0} | settings)


def write_image(path, size=(100, 80), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (90, 120, 150)).save(path, **options)


def voc_object(box, name="cat", extra=""):
    sides = "".join(
        f"<{side}>{value}</{side}>" for side, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object><name>{name}</name>{extra}<bndbox>{sides}</bndbox></object>"


def write_voc(root, images, **splits):
    """`images` maps a stem to what its <annotation> holds. Each picture is 100 wide and 80 high."""
    for folder in ("Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for stem, content in images.items():
        write_image(root / "JPEGImages" / f"{stem}.jpg")
        (root / "Annotations" / f"{stem}.xml").write_text(f"<annotation>{content}</annotation>", encoding="utf-8")
    for split, stems in splits.items():
        (root / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(stems))
    return root


def write_coco(path, images, annotations, categories, folder=None):
    """`images` are ids, `annotations` dicts without ids, and `categories` maps ids to names."""
    for image in images:
        write_image((folder or path.parent) / f"{image}.jpg")
    content = {
        "images": [{"id": image, "file_name": f"{image}.jpg", "width": 100, "height": 80} for image in images],
        "annotations": [{"id": number} | entry for number, entry in enumerate(annotations)],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def table(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def metrics(folder):
    return json.loads((Path(folder) / "metrics.json").read_text(encoding="utf-8"))


def weights(folder):
    return torch.load(Path(folder) / "best.ckpt", weights_only=True)["head"]


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_same_sweeps(a, b):
    """The same variants, with the same weights, histories and figures."""
    for one, other in zip(table(Path(a) / "results.csv"), table(Path(b) / "results.csv"), strict=True):
        assert one["status"] == "finished"
        assert one | {"seconds": 0, "run": 0} == other | {"seconds": 0, "run": 0}
        assert_same(weights(Path(a) / one["run"]), weights(Path(b) / other["run"]))
        assert table(Path(a) / one["run"] / "history.csv") == table(Path(b) / other["run"] / "history.csv")


def snapshot(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and path.suffix != ".lock" and path.name != ".lock"
    }


def composed(*overrides):
    """The resolved config of `ssd train` with these overrides."""
    from ssd_lightning.composition.composer import Composer

    composer = Composer("train", overrides)
    return composer.compose(composer.typed)


@contextmanager
def serving(files, cut=()):
    """A server on loopback that honours ranges. It gives its address, and a list of each request's first byte.

    The first request for a file that is in `cut` ends halfway.
    """
    starts, cut = [], set(cut)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, start = self.path[1:], int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            body = files.get(name, b"")[start:]
            starts.append(start)
            self.send_response(404 if name not in files else 206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Type", "application/octet-stream")
            if start:
                self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{start + len(body)}")
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if name in cut else body)
            cut.discard(name)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", starts
        server.shutdown()
