"""Moving an image's pixels, the same way in training and in use."""

import cv2
import numpy as np

_FILL = (124, 116, 104)  # ImageNet's mean colour


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Squash to (height, width), with the same filtering that training images get."""
    return warp_image(image, np.diag([size[1] / image.shape[1], size[0] / image.shape[0], 1]), size)


def warp_image(image: np.ndarray, matrix: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    linear, shift = matrix[:2, :2], matrix[:2, 2]
    # Bilinear sampling skips pixels when it shrinks by more than half, so halve by averaging until it does not.
    while np.linalg.norm(linear, axis=0).max() < 0.5 and min(image.shape[:2]) > 1:
        image, linear = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), linear * 2
    shift = shift + linear.sum(axis=1) / 2 - 0.5  # OpenCV's coordinates are those of pixels' centres
    return cv2.warpAffine(image, np.column_stack([linear, shift]), size[::-1], borderValue=_FILL)
