"""Drawing labelled boxes on an image, quickly enough for video."""

from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ssd_lightning.boxes import sizes
from ssd_lightning.captions import place_captions
from ssd_lightning.colours import colour
from ssd_lightning.data.images import ImageInput, as_pixels
from ssd_lightning.structures import Detections

_SMALLEST_FONT = 11  # pixels


def draw(image: ImageInput, detections: Detections) -> Image.Image:
    """Returns a copy of the image with its detections."""
    return Image.fromarray(draw_on_array(as_pixels(image), detections))


def draw_on_array(pixels: np.ndarray, detections: Detections) -> np.ndarray:
    """Returns an annotated copy of the pixels. Lines and text grow with the image, and the best detection is on top.

    A caption is left out if it would hide an object or a better detection's caption.
    """
    canvas = pixels.copy()
    height, width = pixels.shape[:2]
    font_size = max(_SMALLEST_FONT, round(min(max(height, width) / 55, _typical_side(detections) / 3)))
    line_width = max(1, round(max(height, width) / 400))
    best_first = detections[detections.scores.argsort(descending=True)]
    boxes, labels = best_first.boxes.round().int().tolist(), best_first.labels.tolist()
    for (x1, y1, x2, y2), label in zip(reversed(boxes), reversed(labels), strict=True):
        cv2.rectangle(canvas, (x1, y1), (x2 - 1, y2 - 1), colour(label), line_width)

    captions = [
        np.hstack([_caption(text, label, font_size) for text in (name, f"{score:.2f}")])[:height, :width]
        for label, name, score in zip(labels, best_first.names, best_first.scores.tolist(), strict=True)
    ]
    extents = np.array([caption.shape[1::-1] for caption in captions])
    for index, (left, top) in place_captions(np.reshape(boxes, (-1, 4)), extents, (width, height)).items():
        canvas[top : top + extents[index, 1], left : left + extents[index, 0]] = captions[index]
    return canvas


def _typical_side(detections: Detections) -> float:
    """Returns the median of the boxes' longer sides. Captions much larger than that would hide undetected objects."""
    return float(sizes(detections.boxes).amax(dim=1).median()) if len(detections) else 0


@lru_cache(maxsize=2048)
def _caption(text: str, label: int, font_size: int) -> np.ndarray:
    """Returns the pixels of some text on its class's colour."""
    font = _font(font_size)
    margin = round(font_size / 5)
    text = " ".join(text.split())
    caption = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, round(1.3 * font_size)), colour(label))
    ImageDraw.Draw(caption).text((margin, caption.height / 2), text, "black", font, "lm")
    return np.asarray(caption)


@cache
def _font(font_size: int) -> ImageFont.FreeTypeFont:
    """Returns Matplotlib's font, which has far more alphabets than Pillow's own."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    return ImageFont.truetype(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", font_size)
