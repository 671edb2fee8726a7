"""A small data set of drawn shapes in the VOC layout, for trying things out with no download."""

import shutil
from pathlib import Path

import cv2
import numpy as np
from filelock import FileLock

from ssd_lightning.files import cache_folder, digest

SPLITS = {"train": 192, "val": 64, "test": 64}
_CLASSES = ("ellipse", "rectangle", "triangle")
_WIDTH, _HEIGHT = 256, 224


def generated_set(training_images: int = SPLITS["train"]) -> Path:
    """Returns the data set's folder in the user's cache, where it is drawn on first use."""
    folder = cache_folder() / f"shapes-{digest(Path(__file__).read_text(), training_images)}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            _write(partial, SPLITS | {"train": training_images})
            partial.rename(folder)
    return folder


def _write(folder: Path, counts: dict[str, int]) -> None:
    for part in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        stems = [f"{split}-{number:03}" for number in range(count)]
        (folder / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(stems))
        for stem in stems:
            image, objects = _draw(rng)
            cv2.imencode(".jpg", image)[1].tofile(folder / "JPEGImages" / f"{stem}.jpg")
            (folder / "Annotations" / f"{stem}.xml").write_text(f"<annotation>{objects}</annotation>")


def _draw(rng: np.random.Generator) -> tuple[np.ndarray, str]:
    """Returns an image of shapes that do not overlap, and their VOC `<object>` elements."""
    image = cv2.resize(rng.integers(0, 110, (5, 5, 3), dtype=np.uint8), (_WIDTH, _HEIGHT))
    occupied = np.zeros((_HEIGHT, _WIDTH), dtype=bool)
    objects = ""
    for _ in range(rng.integers(1, 6)):
        w, h = (int(side) for side in rng.uniform(32, 120) * rng.uniform(0.7, 1.4, 2))
        x, y = int(rng.integers(_WIDTH - w)), int(rng.integers(_HEIGHT - h))
        if occupied[y : y + h, x : x + w].any():
            continue
        occupied[y : y + h, x : x + w] = True
        name = rng.choice(_CLASSES)
        angles = np.linspace(0, 2 * np.pi, 64)
        outline = {
            "ellipse": (np.stack([np.cos(angles), np.sin(angles)], axis=1) + 1) / 2,
            "rectangle": np.array([(0, 0), (1, 0), (1, 1), (0, 1)]),
            "triangle": np.array([(0, 1), (rng.uniform(), 0), (1, 1)]),
        }[name]
        points = (outline * (w - 1, h - 1) + (x, y)).round().astype(np.int32)
        cv2.fillPoly(image, [points], rng.integers(130, 256, 3).tolist())
        box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
        objects += f"<object><name>{name}</name><bndbox>{box}</bndbox></object>"
    return image, objects
