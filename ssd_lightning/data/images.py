"""Reading images. Every image is used upright, as its EXIF orientation says, in 8-bit RGB."""

import math
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ssd_lightning import limits
from ssd_lightning.errors import UserError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".jfif", ".gif", ".avif", ".pgm", ".ppm"}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations whose rows are stored as columns
ImageInput = str | Path | Image.Image | np.ndarray | Tensor


class ImageTooLargeError(UserError):
    """An image has more pixels than `limits.PIXELS`."""


class ImageHeader(NamedTuple):
    """What an image file says about itself, without being decoded."""

    stored_size: tuple[int, int]  # width, height
    orientation: int  # EXIF's

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the upright image."""
        return self.stored_size[::-1] if self.orientation in SIDEWAYS_ORIENTATIONS else self.stored_size

    def upright_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Moves boxes drawn on a sideways photo's stored pixels onto the upright photo. Corners may end up swapped."""
        mirrored = np.array([self.orientation in (6, 7), self.orientation in (7, 8)])
        points = boxes.reshape(-1, 2, 2)[..., ::-1]
        return np.where(mirrored, self.size - points, points).reshape(-1, 4)


def read_header(path: Path) -> ImageHeader:
    """Returns an image file's header. An image that is too large is refused here, before any of it is decoded."""
    try:
        with Image.open(path) as image:
            if math.prod(image.size) > limits.PIXELS:
                raise Image.DecompressionBombError
            # OpenCV rotates by EXIF alone, and not XMP, so this does too. Pillow gives a TIFF's size upright already.
            exif = Image.Exif()
            exif.load(image.info.get("exif", b""))
            orientation = exif.get(ExifTags.Base.Orientation, 1)
            return ImageHeader(image.size, int(orientation) if orientation in range(1, 9) else 1)
    except Image.DecompressionBombError:
        raise ImageTooLargeError(
            f"{path} is past the limit of {limits.PIXELS // 10**6} megapixels: shrink it, or cut it into tiles."
        ) from None
    except (OSError, ValueError, SyntaxError):
        raise _unreadable(path) from None


def read_image(path: Path) -> np.ndarray:
    """Returns the decoded image [height, width, 3]."""
    try:
        image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
    except (OSError, cv2.error):
        image = None
    if image is None:
        raise _unreadable(path)
    return image


def read_thumbnail(path: Path, side: int) -> Image.Image:
    """Returns the image shrunk to at most `side` pixels in width and height."""
    image = Image.fromarray(read_image(path))
    image.thumbnail((side, side))
    return image


def as_pixels(source: ImageInput) -> np.ndarray:
    """Returns any image as uint8 [height, width, 3].

    An array must have its channels last, and a tensor its channels first. Floats must run from 0 to 1.
    """
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        read_header(path)  # refuses an image that is too large
        return read_image(path)
    if isinstance(source, Image.Image):
        upright = ImageOps.exif_transpose(source)
        source = np.asarray(upright if upright.mode.startswith("I;16") else upright.convert("RGB"))
    elif isinstance(source, Tensor):
        tensor = source.detach().cpu()
        tensor = tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor
        source = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    pixels = np.atleast_3d(source)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        shapes = "an array is [height, width, 3], and a tensor [3, height, width]"
        raise UserError(f"A {type(source).__name__} of shape {np.shape(source)} is not an image: {shapes}.")
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (255 * pixels).round().astype(np.uint8)
    elif pixels.dtype.kind == "u" and pixels.itemsize == 2:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        raise UserError(f"An image of {pixels.dtype} is ambiguous: give uint8, or floats from 0 to 1.")
    return np.ascontiguousarray(pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3])


def _unreadable(path: Path) -> UserError:
    return UserError(f"{path} cannot be read as an image: replace it or remove it.")
