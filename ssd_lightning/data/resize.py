"""Resizing and warping images, in the same way for training and for inference."""

import cv2
import numpy as np

_FILL = (124, 116, 104)  # ImageNet's mean colour


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns the image resized to (height, width), with the same filtering that augmented images get."""
    return warp_image(image, np.diag([size[1] / image.shape[1], size[0] / image.shape[0], 1]), size)


def median_aspect(sizes: np.ndarray) -> float:
    """Returns the median width over height of images with these widths and heights, [N, 2]."""
    known = sizes[sizes[:, 1] > 0]
    return float(np.median(known[:, 0] / known[:, 1])) if len(known) else 1.0


def size_with_aspect(longer_side: int, sizes: np.ndarray, multiple: int = 1) -> tuple[int, int]:
    """Returns a height and width in the `median_aspect` of `sizes`, with the shorter side rounded to a `multiple`."""
    aspect = median_aspect(sizes)
    shorter_side = min(longer_side, max(1, round(longer_side * min(aspect, 1 / aspect) / multiple)) * multiple)
    return (shorter_side, longer_side) if aspect > 1 else (longer_side, shorter_side)


def warp_image(image: np.ndarray, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns an image of (height, width), given the affine `matrix` [3, 3] from the input's pixels to the output's."""
    linear = matrix[:2, :2]
    shift = matrix[:2, 2]
    # Bilinear sampling skips pixels when it shrinks by more than half, so halve by averaging until it does not.
    while np.linalg.norm(linear, axis=0).max() < 0.5 and min(image.shape[:2]) > 1:
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        linear = linear * 2
    shift = shift + linear.sum(axis=1) / 2 - 0.5  # OpenCV's coordinates are those of pixels' centres
    return cv2.warpAffine(image, np.column_stack([linear, shift]), size[::-1], borderValue=_FILL)
