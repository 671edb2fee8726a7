"""Reading images. Every image is used upright, as its EXIF orientation says, in 8-bit RGB.

Pillow identifies each file and gives its size and orientation, except that tifffile does so for TIFF, whose depths and
bands Pillow lacks. A decoder only ever supplies the stored samples: `ImageHeader` turns them, and `to_rgb` maps them.
"""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pillow_heif
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from torch import Tensor

from ssd_lightning import limits
from ssd_lightning.data.pixels import to_rgb
from ssd_lightning.errors import UserError

pillow_heif.register_heif_opener()

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".gif", ".avif", ".heic", ".heif"),
    *(".tif", ".tiff", ".jp2", ".j2k", ".pgm", ".ppm"),
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations whose rows are stored as columns
ImageInput = str | Path | Image.Image | np.ndarray | Tensor

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # OpenCV's, for each orientation, after any transposition
_DEEP_PNG_MODES = ("RGB;16B", "RGBA;16B", "LA;16B")
_JPEG_END = b"\xff\xd9"
_JPEG_BLOCK = 18  # the side of a JPEG's largest usual block, and the pixels around it that its colour reaches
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
    with _opened(path) as (_, header):
        return header


def read_image(path: Path) -> np.ndarray:
    """Returns the decoded image [height, width, 3]."""
    with _opened(path) as (image, header):
        if isinstance(image, tifffile.TiffPage):
            return _read_tiff(image, header, path)
        if _is_plain_jpeg(image):
            pixels = _decode_jpeg(path.read_bytes(), cv2.IMREAD_COLOR_RGB)
        elif _has_deep_colour(image):
            samples = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
            if samples is None:
                raise OSError("it is cut off or damaged")
            has_alpha = samples.shape[2] == 4
            pixels = to_rgb(samples[..., [2, 1, 0, 3] if has_alpha else [2, 1, 0]], has_alpha)
        else:
            pixels = _pillow_pixels(image)
        return header.upright_pixels(pixels)


def read_grey(path: Path, min_side: int) -> tuple[ImageHeader, np.ndarray, int]:
    """Returns a file's header, its upright image in grey, and the factor by which that was shrunk.

    Only a JPEG is shrunk, since it is quicker to decode that way, and never to less than `min_side` pixels a side.
    """
    with _opened(path) as (image, header):
        if isinstance(image, Image.Image) and _is_plain_jpeg(image):
            reduction = max(factor for factor in _REDUCED_GREY if factor <= max(1, min(header.size) // min_side))
            return header, header.upright_pixels(_decode_jpeg(path.read_bytes(), _REDUCED_GREY[reduction])), reduction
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
        return read_image(Path(source).expanduser())
    if isinstance(source, Image.Image):
        pixels = _pillow_pixels(source)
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
def _opened(path: Path) -> Iterator[tuple[Image.Image | tifffile.TiffPage, ImageHeader]]:
    """Yields a file's first image, not yet decoded, and its header. A failure to decode it becomes a `UserError`."""
    try:
        with path.open("rb") as file:
            is_tiff = file.peek(4)[:4] in _TIFF_SIGNATURES
            with tifffile.TiffFile(file) if is_tiff else Image.open(file, formats=_PILLOW_FORMATS) as opened:
                if isinstance(opened, tifffile.TiffFile):
                    page = opened.pages.first
                    size = _check_size((page.imagewidth, page.imagelength))
                    yield page, ImageHeader(size, _valid_orientation(page.tags.valueof("Orientation")))
                else:
                    size = _check_size(opened.size)
                    if opened.format == "PNG" and "exif" not in opened.info and b"eXIf" in path.read_bytes():
                        opened.load()  # Pillow finds EXIF data that follow the pixels only by decoding those
                    yield opened, ImageHeader(size, _exif_orientation(opened))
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


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return to_rgb(np.array(image))
    has_alpha = image.has_transparency_data and image.format != "TIFF"
    mode = "RGBA" if has_alpha else "RGB"
    return to_rgb(np.array(image if image.mode == mode else image.convert(mode)), has_alpha)


def _is_plain_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")


def _has_deep_colour(image: Image.Image) -> bool:
    """Returns whether a PNG has several bands of 16 bits, of which Pillow would keep only the high bytes."""
    return isinstance(image, PngImageFile) and any(tile.args in _DEEP_PNG_MODES for tile in image.tile)


def _decode_jpeg(content: bytes, flags: int) -> np.ndarray:
    """Decodes with OpenCV, which gives the same pixels as Pillow in a fifth less time."""
    flags |= cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None and _lacks_only_its_end(content):
        pixels = cv2.imdecode(np.frombuffer(content + _JPEG_END, np.uint8), flags)
    if pixels is None:
        raise OSError("it is cut off or damaged")
    return pixels


def _lacks_only_its_end(jpeg: bytes) -> bool:
    """Returns whether what stands in for the lost bytes of a JPEG changes no pixel outside its last block."""
    try:
        ended, padded = (np.array(Image.open(io.BytesIO(jpeg + end))) for end in (_JPEG_END, b"\x55" * 256 + _JPEG_END))
    except OSError:
        return False
    differs = ended != padded
    differs[-_JPEG_BLOCK:, -_JPEG_BLOCK:] = False
    return not differs.any()


def _read_tiff(page: tifffile.TiffPage, header: ImageHeader, path: Path) -> np.ndarray:
    """Returns the upright image. A fourth band is left out, since aerial photos often label infrared as alpha."""
    photometric = tifffile.PHOTOMETRIC
    is_jpeg_colour = page.photometric == photometric.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    if page.photometric not in (photometric.MINISBLACK, photometric.MINISWHITE, photometric.RGB) and not is_jpeg_colour:
        with Image.open(path) as image:  # Pillow knows palettes, CMYK and Lab, and turns a TIFF as it decodes it
            return _pillow_pixels(image)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [separate bands, height, width, interleaved bands]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    if page.bitspersample < 8:
        samples = samples.astype(np.uint8) * (255 // (2**page.bitspersample - 1))
    elif samples.dtype != np.uint8 and "GDAL_NODATA" in page.tags:
        is_gap = samples == page.nodata
        if not is_gap.all():
            samples = np.where(is_gap, samples[~is_gap].min(), samples)
    pixels = header.upright_pixels(to_rgb(samples))
    return 255 - pixels if page.photometric == photometric.MINISWHITE else pixels
