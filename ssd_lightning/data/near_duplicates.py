"""Finding near-duplicate images: resized or recompressed copies, and neighbouring frames of a video.

Two images are near-duplicates if their perceptual hashes are close and they have the same objects in the same places.
The hash alone would merge all the photos of a fixed camera, since it mostly describes the background.
"""

import os
import re
from collections.abc import Iterator

import imagehash
import numpy as np
import torch
from PIL import Image

from ssd_lightning.boxes import iou
from ssd_lightning.data.index import content_digest, load_or_compute
from ssd_lightning.data.records import HASH_WORDS, Records

# Distances in the hash's 256 bits. Unrelated photos are more than 80 apart, and most of a video's steps less than 64.
_MAX_DISTANCE = 24
_MAX_FRAME_DISTANCE = 64  # for images whose names follow each other
# An image is compared with this many of its successors, when sorted by name and when sorted by content.
_FRAME_WINDOW = 2
_SEARCH_WINDOW = 4
_MIN_IOU = 0.5
_SAMPLED_OBJECTS = 16  # how many of an image's objects are looked for in the other image
_MISSING_SHARE = 0.2  # the share of them that the other image may lack
_MIN_CONTRAST = 4  # in grey levels; the hash of a blank image is only rounding noise
_IOUS_PER_CHUNK = 2**21


def perceptual_hash(grey: np.ndarray, extent: tuple[float, float]) -> np.ndarray:
    """Returns the 256-bit pHash of a greyscale image as `HASH_WORDS` integers, or zeros if the image is blank.

    Args:
        extent: The image's width and height in `grey`. A JPEG decoded at reduced size ends inside its last pixel.
    """
    if np.ptp(grey) < _MIN_CONTRAST:
        return np.zeros(HASH_WORDS, np.uint64)
    box = (0, 0, min(extent[0], grey.shape[1]), min(extent[1], grey.shape[0]))
    thumbnail = Image.fromarray(grey).resize((32, 32), Image.Resampling.BILINEAR, box)
    return np.packbits(imagehash.phash(thumbnail, hash_size=16, highfreq_factor=2).hash).view(np.uint64)


def near_duplicate_pairs(records: Records, index_key: object) -> np.ndarray:
    """Returns the indices [P, 2] of pairs of near-duplicates. They are kept in the index under `index_key`."""
    if not records.perceptual_hashes.any():
        return np.zeros((0, 2), int)

    def search() -> dict[str, np.ndarray]:
        pairs = _close_hash_pairs(records)
        return {"pairs": pairs[_have_same_objects(records, pairs)]}

    columns = (
        records.image_files,
        records.perceptual_hashes,
        records.sizes,
        records.image,
        records.boxes,
        records.labels,
    )
    return load_or_compute(index_key, content_digest(*map(np.ascontiguousarray, columns)), search)["pairs"]


def looks_like_any(images: Records, others: Records) -> np.ndarray:
    """Returns for each image whether its hash is close to that of one of `others`. It needs no objects.

    Without objects to compare, the photos of a fixed camera may all look alike.
    """
    theirs = others.perceptual_hashes[others.perceptual_hashes.any(axis=1)]
    alike = np.zeros(len(images), bool)
    for index in np.flatnonzero(images.perceptual_hashes.any(axis=1)):
        distances = np.bitwise_count(images.perceptual_hashes[index] ^ theirs).sum(axis=1)
        alike[index] = (distances <= _MAX_DISTANCE).any()
    return alike


def mean_box_centres(records: Records) -> np.ndarray:
    """Returns the mean centre [N, 2] of each image's boxes as fractions of the image, or zeros where it has none."""
    boxes = _relative_boxes(records)
    sums = np.zeros((len(records), 2))
    np.add.at(sums, records.image, (boxes[:, :2] + boxes[:, 2:]) / 2)
    return sums / np.bincount(records.image, minlength=len(records)).clip(min=1)[:, None]


def _close_hash_pairs(records: Records) -> np.ndarray:
    """Returns pairs [P, 2] with close hashes, by comparing only images that are neighbours in some sort order.

    Images without objects are left out: a fixed camera's would form one group, which might be all that is held out.
    """
    count = len(records)
    pair_codes = []  # a pair (i, j) with i < j is coded as i * count + j
    eligible = records.perceptual_hashes.any(axis=1) & (np.bincount(records.image, minlength=count) > 0)
    searches = (
        (_name_orders(records), _FRAME_WINDOW, _MAX_FRAME_DISTANCE),
        (_content_orders(records), _SEARCH_WINDOW, _MAX_DISTANCE),
    )
    for orders, window, max_distance in searches:
        for order in orders:
            order = order[eligible[order]]
            hashes = records.perceptual_hashes[order]
            for offset in range(1, window + 1):
                close = np.bitwise_count(hashes[:-offset] ^ hashes[offset:]).sum(axis=1) <= max_distance
                first, second = order[:-offset][close], order[offset:][close]
                pair_codes.append(np.minimum(first, second) * count + np.maximum(first, second))
    return np.stack(np.divmod(np.unique(np.concatenate(pair_codes)), count), axis=1)


def _name_orders(records: Records) -> Iterator[np.ndarray]:
    """Yields the orders in which a video's frames follow each other: within folders, and across them."""
    files = records.image_files.tolist()
    shared = len(os.path.commonpath(files))
    paths = [re.sub(rb"\d+", lambda number: number[0].zfill(12), path[shared:]) for path in files]
    yield np.argsort(paths, kind="stable")
    yield np.argsort([path.rpartition(os.sep.encode())[2] for path in paths], kind="stable")


def _content_orders(records: Records) -> Iterator[np.ndarray]:
    """Yields orders, in one of which two copies of an image are very likely to be neighbours."""
    x, y = mean_box_centres(records).T  # these tell apart the similar images of a fixed camera
    strips = len(records) ** 0.5 / 4
    yield np.lexsort((y, (x * strips).round()))
    yield np.lexsort((x, (y * strips).round()))
    hash_bytes = np.ascontiguousarray(records.perceptual_hashes).view(np.uint8)
    wrapped = np.hstack([hash_bytes, hash_bytes])
    for start in range(hash_bytes.shape[1]):  # close hashes agree on a long run of bits somewhere
        yield wrapped[:, start : start + 8].copy().view(">u8")[:, 0].argsort(kind="stable")


def _have_same_objects(records: Records, pairs: np.ndarray) -> np.ndarray:
    """Returns for each pair whether nearly all the objects of its fuller image have a match in the other."""
    counts = np.bincount(records.image, minlength=len(records))
    starts = counts.cumsum() - counts
    boxes = torch.from_numpy(_relative_boxes(records)).float()

    def has_match(objects: np.ndarray, images: np.ndarray) -> np.ndarray:
        """Returns whether `objects[i]` overlaps an object of its class in `images[i]`, for each i."""
        owner = np.repeat(np.arange(len(images)), counts[images])
        first_row = counts[images].cumsum() - counts[images]
        ours = objects[owner]
        theirs = (starts[images] - first_row)[owner] + np.arange(len(owner))
        overlaps = iou(boxes[ours], boxes[theirs]).numpy() >= _MIN_IOU
        same_class = records.labels[ours] == records.labels[theirs]
        return np.bincount(owner[overlaps & same_class], minlength=len(images)) > 0

    first_is_fuller = counts[pairs[:, 0]] >= counts[pairs[:, 1]]
    fuller, other = np.where(first_is_fuller[:, None], pairs, pairs[:, ::-1]).T
    sampled = counts[fuller].clip(max=_SAMPLED_OBJECTS)
    misses_left = (_MISSING_SHARE * sampled).astype(int)
    for step in range(_SAMPLED_OBJECTS):
        undecided = np.flatnonzero((misses_left >= 0) & (sampled > step))
        for chunk in np.array_split(undecided, 1 + counts[other[undecided]].sum() // _IOUS_PER_CHUNK):
            objects = starts[fuller[chunk]] + step * counts[fuller[chunk]] // sampled[chunk]
            misses_left[chunk] -= ~has_match(objects, other[chunk])
    return misses_left >= 0


def _relative_boxes(records: Records) -> np.ndarray:
    return records.boxes / np.tile(records.sizes.clip(min=1), 2)[records.image]
