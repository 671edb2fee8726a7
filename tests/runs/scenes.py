"""Small data sets of distinct images."""

import numpy as np
from PIL import Image

from tests.helpers import voc_object, write_voc


def write_scenes(root, numbers, objects=1, **splits):
    """Adds a VOC image for each number: 100x80 pixels of noise, with one box 40 pixels wide or many of 4."""
    corners = [(1 + 4 * (place % 24), 1 + 4 * (place // 24)) for place in range(objects)]
    side = 40 if objects == 1 else 4
    boxes = "".join(voc_object((x, y, x + side - 1, y + side - 1)) for x, y in corners)
    names = {split: [f"{number:03}" for number in listed] for split, listed in splits.items()}
    write_voc(root, {f"{number:03}": boxes for number in numbers}, **names)
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 256, (8, 10, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((100, 80)).save(root / "JPEGImages" / f"{number:03}.jpg")
    return root
