"""Reading images. Every image is used upright, as its EXIF orientation says, in 8-bit RGB.

Pillow identifies each file and gives its size and orientation, except that tifffile does so for TIFF, whose depths and
bands Pillow lacks. The `decoders` only ever supply the pixels as they are stored, and the header turns them upright.
"""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from ssd_lightning import limits
from ssd_lightning.data.decoders import decode, decode_jpeg, decode_tiff, pillow_pixels
from ssd_lightning.data.pixels import to_rgb
from ssd_lightning.errors import UserError

if TYPE_CHECKING:
    from tifffile import TiffPage

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".gif", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".jp2", ".j2k", ".pgm", ".ppm"),
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations whose rows are stored as columns
ImageInput = str | Path | Image.Image | np.ndarray | Tensor

_PILLOW_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # OpenCV's, for each orientation, after any transposition
_JPEG_START = b"\xff\xd8\xff"
_EXIF_MARKER = b"Exif\0\0"
_MAX_EXIF_BYTES = 2**16
_REDUCED_GREY = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 1: cv2.IMREAD_GRAYSCALE}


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

    def upright_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the stored pixels turned and mirrored as the orientation says."""
        if self.orientation in SIDEWAYS_ORIENTATIONS:
            pixels = cv2.transpose(pixels)
        return cv2.flip(pixels, _FLIP_CODES[self.orientation]) if self.orientation in _FLIP_CODES else pixels

    def upright_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Moves boxes drawn on a sideways photo's stored pixels onto the upright photo. Corners may end up swapped."""
        mirrored = np.array([self.orientation in (6, 7), self.orientation in (7, 8)])
        points = boxes.reshape(-1, 2, 2)[..., ::-1]
        return np.where(mirrored, self.size - points, points).reshape(-1, 4)


def read_header(path: Path) -> ImageHeader:
    """Returns an image file's header. An image that is too large is refused here, before any of it is decoded."""
    with _explaining_errors(path), path.open("rb") as file, _opened(file) as (_, header):
        return header


def read_image(path: Path) -> np.ndarray:
    """Returns the decoded image [height, width, 3]. Its size is not always checked first: `read_header` does that."""
    with _explaining_errors(path):
        content = path.read_bytes()
        # This JPEG has no orientation, and parsing its header would add a tenth to the time that it takes.
        if content.startswith(_JPEG_START) and _EXIF_MARKER not in content:
            return decode_jpeg(content)
        with _opened(io.BytesIO(content)) as (image, header):
            pixels = decode(image, content) if isinstance(image, Image.Image) else decode_tiff(image, content)
            return header.upright_pixels(pixels)


def read_grey(path: Path, min_side: int) -> tuple[ImageHeader, np.ndarray, int]:
    """Returns a file's header, its upright image in grey, and the factor by which that was shrunk.

    Only a JPEG is shrunk, since it is quicker to decode that way, and never to less than `min_side` pixels a side.
    """
    header = read_header(path)
    with _explaining_errors(path):
        if (content := path.read_bytes()).startswith(_JPEG_START):
            reduction = max(factor for factor in _REDUCED_GREY if factor <= max(1, min(header.size) // min_side))
            return header, header.upright_pixels(decode_jpeg(content, _REDUCED_GREY[reduction])), reduction
    return header, cv2.cvtColor(read_image(path), cv2.COLOR_RGB2GRAY), 1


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
        pixels = pillow_pixels(source)
        return ImageHeader(source.size, _exif_orientation(source)).upright_pixels(pixels)
    if isinstance(source, Tensor):
        tensor = source.detach().cpu()
        tensor = tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor
        source = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    pixels = np.atleast_3d(source)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        shapes = "an array is [height, width, 3], and a tensor [3, height, width]"
        raise UserError(f"A {type(source).__name__} of shape {np.shape(source)} is not an image: {shapes}.")
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (255 * pixels).round().astype(np.uint8)
    elif pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise UserError(f"An image of {pixels.dtype} is ambiguous: give uint8, or floats from 0 to 1.")
    return to_rgb(pixels)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple["Image.Image | TiffPage", ImageHeader]]:
    """Yields a file's first image, not yet decoded, and its header."""
    signature = file.read(8)
    file.seek(0)
    if signature.startswith(_TIFF_SIGNATURES):
        import tifffile

        with tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            size = _check_size((page.imagewidth, page.imagelength))
            yield page, ImageHeader(size, _valid_orientation(page.tags.valueof("Orientation")))
        return
    formats = _PILLOW_FORMATS
    if signature[4:] == b"ftyp":  # the container of AVIF and HEIC
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = ("AVIF", "HEIF")
    with Image.open(file, formats=formats) as image:
        size = _check_size(image.size)
        if image.format == "PNG" and "exif" not in image.info:
            file.seek(max(0, file.seek(0, io.SEEK_END) - _MAX_EXIF_BYTES))
            if b"eXIf" in file.read():
                image.load()  # Pillow finds EXIF data that follow the pixels only by decoding those
        yield image, ImageHeader(size, _exif_orientation(image))


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise ImageTooLargeError(
            f"{path} is past the limit of {limits.PIXELS // 10**6} megapixels: shrink it, or cut it into tiles."
        ) from None
    except Exception as error:  # each decoder has exceptions of its own for a damaged file
        if isinstance(error, UnidentifiedImageError):
            reason = "its content is in no image format that is read"
        else:
            reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UserError(f"{path} cannot be read as an image ({reason}): replace it or remove it.") from None


def _check_size(size: tuple[int, int]) -> tuple[int, int]:
    if math.prod(size) > limits.PIXELS:
        raise Image.DecompressionBombError
    return size


def _exif_orientation(image: Image.Image) -> int:
    """Returns the orientation in the EXIF data. `getexif` would also read XMP's, which labelling tools ignore."""
    if "exif" in image.info:
        with suppress(SyntaxError, ValueError, struct.error):  # a viewer shows a photo whose EXIF data are damaged
            exif = Image.Exif()
            exif.load(image.info["exif"])
            return _valid_orientation(exif.get(ExifTags.Base.Orientation))
    return 1


def _valid_orientation(value: Any) -> int:
    return int(value) if value in range(1, 9) else 1
