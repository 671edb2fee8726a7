"""Decoding an image file to uint8 [height, width, 3] as it is stored, whatever its orientation says.

The usual kinds of file go to the fastest library that gives Pillow's pixels. A damaged one raises that library's error.
"""

import io
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image

from ssd_lightning.data.pixels import to_rgb

if TYPE_CHECKING:
    from tifffile import TiffPage

_JPEG_END = b"\xff\xd9"
_JPEG_BLOCK = 18  # the side of a JPEG's largest usual block, and the pixels around it that its colour reaches
# Pillow turns a TIFF as it decodes it. These transpositions undo each orientation.
_UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def decode(image: Image.Image, content: bytes) -> np.ndarray:
    """Decodes any file but a TIFF, given Pillow's image of it and its content."""
    if image.format in ("JPEG", "MPO"):
        return decode_jpeg(content)
    if image.format == "PNG" and image.mode in ("RGB", "RGBA"):  # of 16-bit colour, Pillow keeps only the high bytes
        from imagecodecs import png_decode

        samples = png_decode(content)
        return to_rgb(samples, has_alpha=samples.shape[2] in (2, 4))
    if image.format in ("BMP", "WEBP") and image.mode == "RGB" and (pixels := _opencv(content)) is not None:
        return pixels
    return pillow_pixels(image)


def decode_jpeg(content: bytes, flags: int = cv2.IMREAD_COLOR_RGB) -> np.ndarray:
    """Decodes a JPEG as OpenCV's flags say. It may lack its end marker."""
    pixels = _opencv(content, flags)
    if pixels is None and _lacks_only_its_end(content):
        pixels = _opencv(content + _JPEG_END, flags)
    if pixels is None:
        raise OSError("it is cut off or damaged")
    return pixels


def decode_tiff(page: "TiffPage", content: bytes) -> np.ndarray:
    """Decodes a TIFF's first page. A fourth band is left out, since aerial photos often label infrared as alpha."""
    from tifffile import COMPRESSION, PHOTOMETRIC

    orientation = page.tags.valueof("Orientation", 1)
    bands = page.photometric, page.samplesperpixel
    is_plain = page.dtype == np.uint8 and bands in ((PHOTOMETRIC.RGB, 3), (PHOTOMETRIC.MINISBLACK, 1))
    if is_plain and orientation == 1 and page.compression == COMPRESSION.LZW and (rgb := _opencv(content)) is not None:
        return rgb
    is_jpeg_colour = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB) and not is_jpeg_colour:
        upright = Image.open(io.BytesIO(content)).convert("RGB")  # Pillow knows palettes, CMYK and Lab
        return np.array(
            upright.transpose(_UNDO_ORIENTATION[orientation]) if orientation in _UNDO_ORIENTATION else upright
        )

    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [separate bands, height, width, interleaved bands]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    if page.bitspersample < 8:
        samples = samples.astype(np.uint8) * (255 // (2**page.bitspersample - 1))
    elif samples.dtype != np.uint8 and "GDAL_NODATA" in page.tags:
        is_gap = samples == page.nodata
        if not is_gap.all():
            samples = np.where(is_gap, samples[~is_gap].min(), samples)
    pixels = to_rgb(samples)
    return 255 - pixels if page.photometric == PHOTOMETRIC.MINISWHITE else pixels


def pillow_pixels(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return to_rgb(np.array(image))
    has_alpha = image.has_transparency_data and image.format != "TIFF"
    mode = "RGBA" if has_alpha else "RGB"
    return to_rgb(np.array(image if image.mode == mode else image.convert(mode)), has_alpha)


def _opencv(content: bytes, flags: int = cv2.IMREAD_COLOR_RGB) -> np.ndarray | None:
    return cv2.imdecode(np.frombuffer(content, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)


def _lacks_only_its_end(jpeg: bytes) -> bool:
    """Returns whether what stands in for the lost bytes of a JPEG changes no pixel outside its last block."""
    try:
        ended, padded = (np.array(Image.open(io.BytesIO(jpeg + filler + _JPEG_END))) for filler in (b"", b"\x55" * 256))
    except OSError:
        return False
    differs = ended != padded
    differs[-_JPEG_BLOCK:, -_JPEG_BLOCK:] = False
    return not differs.any()
