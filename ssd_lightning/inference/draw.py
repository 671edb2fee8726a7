"""Labelled boxes on an image, quickly enough for video."""

from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ssd_lightning.colours import colour
from ssd_lightning.data.images import ImageInput, as_pixels
from ssd_lightning.structures import Detections


def draw(image: ImageInput, detections: Detections) -> Image.Image:
    """A copy of the image with its detections."""
    return Image.fromarray(drawn(as_pixels(image), detections))


def drawn(pixels: np.ndarray, detections: Detections) -> np.ndarray:
    """Lines and letters grow with the image. The best detection is drawn last, over the others."""
    canvas, (height, width) = pixels.copy(), pixels.shape[:2]
    letters, line = max(11, round(max(height, width) / 55)), max(1, round(max(height, width) / 400))
    order = detections[detections.scores.argsort()]
    rows = list(
        zip(order.boxes.round().int().tolist(), order.labels.tolist(), order.names, order.scores.tolist(), strict=True)
    )
    for (x1, y1, x2, y2), label, _, _ in rows:
        cv2.rectangle(canvas, (x1, y1), (x2 - 1, y2 - 1), colour(label), line)
    for (x1, y1, _, _), label, name, score in rows:
        plate = np.hstack([_plate(text, label, letters) for text in (name, f"{score:.2f}")])[:height, :width]
        top = min(y1 - len(plate) if y1 >= len(plate) else max(0, y1), height - len(plate))
        left = max(0, min(x1 - line // 2, width - plate.shape[1]))
        canvas[top : top + len(plate), left : left + plate.shape[1]] = plate
    return canvas


@lru_cache(maxsize=2048)
def _plate(text: str, label: int, letters: int) -> np.ndarray:
    font, margin, text = _font(letters), round(letters / 5), " ".join(text.split())
    plate = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, round(1.3 * letters)), colour(label))
    ImageDraw.Draw(plate).text((margin, plate.height / 2), text, "black", font, "lm")
    return np.asarray(plate)


@cache
def _font(letters: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's, which has far more alphabets than Pillow's own."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", letters)
