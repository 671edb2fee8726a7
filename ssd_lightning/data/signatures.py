"""How a checkpoint recognises the images that it was trained on, even after they were resized or recompressed.

It stores two 64-bit numbers for each image. The hash of the file's content is odd. The signature is even, and packs a
hash of the file's name, the mean centre of its boxes, and the start of its perceptual hash.
"""

import os
from collections.abc import Sequence

import numpy as np
import xxhash
from scipy.spatial import KDTree

from ssd_lightning.data.groups import original_name
from ssd_lightning.data.near_duplicates import mean_box_centres
from ssd_lightning.data.records import Records

# Stored checkpoints depend on these bits: 40 to 63 for the name, 32 to 39 for x, 24 to 31 for y, 1 to 23 for the hash.
_NAME_SHIFT, _X_SHIFT, _Y_SHIFT, _PHASH_BITS = 40, 32, 24, 23
_TOLERANCE = 6  # the differing bits of the perceptual hash, plus the centre's shift in 256ths of the image


def image_hashes(records: Records) -> list[int]:
    """Returns the numbers by which `match_hashes` recognises these images."""
    has_signature = records.perceptual_hashes.any(axis=1)
    return records.content_hashes.tolist() + _signatures(records)[has_signature].tolist()


def match_hashes(records: Records, hashes: Sequence[int]) -> np.ndarray:
    """Returns for each image whether it, or another encoding of it under the same name, is among `hashes`."""
    stored = np.array(hashes, dtype=np.uint64)
    found = np.isin(records.content_hashes, stored)
    signatures = stored[stored % 2 == 0]
    unsure = ~found & records.perceptual_hashes.any(axis=1)
    if len(signatures) and unsure.any():
        points = _as_points(_signatures(records.select_images(unsure)))
        distances, _ = KDTree(_as_points(signatures)).query(points, p=1, distance_upper_bound=_TOLERANCE + 1)
        found[unsure] = distances <= _TOLERANCE
    return found


def _signatures(records: Records) -> np.ndarray:
    names = (os.fsencode(original_name(os.fsdecode(file))) for file in records.image_files.tolist())
    name = np.array([xxhash.xxh3_64_intdigest(each) for each in names], dtype=np.uint64) >> _NAME_SHIFT
    x, y = (255 * mean_box_centres(records)).round().astype(np.uint64).T
    phash = records.perceptual_hashes[:, 0] % 2**_PHASH_BITS
    return name << _NAME_SHIFT | x << _X_SHIFT | y << _Y_SHIFT | phash << 1


def _as_points(signatures: np.ndarray) -> np.ndarray:
    """Unpacks signatures into points whose L1 distance is within the tolerance only if their names are equal."""
    name = (signatures >> _NAME_SHIFT) * (_TOLERANCE + 1)
    phash = [(signatures >> bit) % 2 for bit in range(1, _PHASH_BITS + 1)]
    return np.column_stack([name, (signatures >> _X_SHIFT) % 256, (signatures >> _Y_SHIFT) % 256, *phash])
