"""Turning decoded samples of any depth and any number of bands into 8-bit RGB.

The mapping depends on the image alone, so it is the same in training and in prediction.
"""

import cv2
import numpy as np

# Transparent pixels show this grey, on which both black and white drawings are visible.
_BACKDROP = 128
# An image whose values span at least this share of their type's range is shown as it is, and any other is stretched.
_MIN_SPAN = 0.25


def to_rgb(samples: np.ndarray, has_alpha: bool = False) -> np.ndarray:
    """Returns uint8 [height, width, 3] for samples [height, width] or [height, width, bands].

    The first three bands are red, green and blue. If there are fewer, the first is grey.

    Args:
        has_alpha: Whether the last band is opacity, as an unsigned integer. Other extra bands are left out.
    """
    samples = np.atleast_3d(samples)
    pixels = samples[..., :3] if samples.shape[2] >= 3 else samples[..., :1]
    if pixels.dtype != np.uint8:
        pixels = _to_8_bits(pixels)
    if has_alpha:
        alpha = samples[..., -1:]
        opaque = np.iinfo(alpha.dtype).max
        if alpha.min() < opaque and alpha.any():  # some programs fill an unused alpha band with zeros
            opacity = alpha / np.float32(opaque)
            pixels = (pixels * opacity + _BACKDROP * (1 - opacity)).round().astype(np.uint8)
    if pixels.shape[2] == 1:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return np.ascontiguousarray(pixels)


def _to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Maps samples [height, width, bands] to uint8. Those that are not finite become black."""
    is_float = samples.dtype.kind == "f"
    values = samples.astype(np.float32)
    finite = np.isfinite(values)
    if not finite.any():
        return np.zeros(values.shape, np.uint8)
    if not finite.all():
        values[~finite] = values[finite].min()

    # The median keeps a sensor's dead and hot pixels from deciding the range.
    smoothed = cv2.medianBlur(values, 3)
    low, high = float(smoothed.min()), float(smoothed.max())
    if low == high:
        low, high = float(values.min()), float(values.max())
    white = 1 if is_float else 2**16 - 1
    if low >= 0 and high <= white and (low == high or high - low >= _MIN_SPAN * white):
        levels = (255 * values).round() if is_float else values / 256
    else:
        levels = ((values.clip(low, high) - low) / ((high - low) or 1) * 255).round()
    return levels.clip(0, 255).astype(np.uint8)
