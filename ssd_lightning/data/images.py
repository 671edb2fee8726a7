"""Image files. Every image is used upright, as its EXIF orientation says, in 8-bit RGB."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from ssd_lightning.errors import UserError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}


class Header(NamedTuple):
    stored_size: tuple[int, int]  # width, height
    orientation: int  # EXIF's: from 5 to 8, rows are stored as columns

    @property
    def size(self) -> tuple[int, int]:
        return self.stored_size[::-1] if self.orientation in (5, 6, 7, 8) else self.stored_size

    def upright(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes drawn on the stored pixels of a sideways photo, moved onto the upright one; corners in any order."""
        mirrored = np.array([self.orientation in (6, 7), self.orientation in (7, 8)])
        points = boxes.reshape(-1, 2, 2)[..., ::-1]
        return np.where(mirrored, self.size - points, points).reshape(-1, 4)


def read_header(path: Path) -> Header:
    try:
        with Image.open(path) as image:
            # The base method looks only at the header. PNG's own would decode the whole file.
            return Header(image.size, Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (OSError, Image.DecompressionBombError):
        raise _unreadable(path) from None


def read_image(path: Path) -> np.ndarray:
    """[height, width, 3]"""
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    if image is None:
        raise _unreadable(path)
    return image


def _unreadable(path: Path) -> UserError:
    return UserError(f"{path} cannot be read as an image: replace it, or remove it from the data set.")


def one_thread(worker: int) -> None:
    """How a loader's process starts: there are as many of them as there are cores to spare."""
    cv2.setNumThreads(0)
