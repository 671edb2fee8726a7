"""A trained detector that labels images for another one's training."""

import os
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from ssd_lightning.boxes import sizes
from ssd_lightning.data import index
from ssd_lightning.data.geometry import box_areas
from ssd_lightning.data.records import Records
from ssd_lightning.files import cache_folder, file_digest
from ssd_lightning.inference.detector import Detector
from ssd_lightning.inference.exported import open_detector
from ssd_lightning.inference.lineage import seen_images
from ssd_lightning.pretrained import locate

_IMAGES_PER_SAVE = 200
_SMALLEST_SIDE = 1.0  # pixels


class Teacher:
    """Labels images with a detector's detections above its own threshold, the one with the best F1 in validation.

    The labels are kept in the user's cache folder by the content of the detector and of each image, so that no
    image is labelled twice, and every run of a sweep gets the same labels.

    Args:
        checkpoint: Anything that `Detector` opens.
        folder: The unlabelled images, at any depth.
        device, trust: As for `Detector`.
    """

    def __init__(
        self, checkpoint: str | Path, folder: str | Path, device: str | None = None, trust: bool = False
    ) -> None:
        self.file = locate(checkpoint)
        self.folder = Path(folder).expanduser().resolve()
        self._device = device
        self._trust = trust
        opened = open_detector(self.file, trust)
        self.classes = list(opened.categories)
        self.trained_on = seen_images(opened)["trained_on"]

    def label(self, images: Records) -> Records:
        """Returns the images with the objects that it finds in them."""
        stored = self._stored_labels(images)
        order = images.content_hashes.argsort()
        rows = np.flatnonzero(np.isin(stored["object_images"], images.content_hashes))
        image = order[images.content_hashes.searchsorted(stored["object_images"][rows], sorter=order)]
        by_image = image.argsort(kind="stable")
        boxes = stored["boxes"][rows[by_image]]
        unflagged = np.zeros(len(rows), bool)
        return replace(
            images,
            image=image[by_image],
            boxes=boxes,
            labels=stored["labels"][rows[by_image]],
            difficult=unflagged,
            crowd=unflagged,
            area=box_areas(boxes),
            classes=self.classes,
        )

    def _stored_labels(self, images: Records) -> index.Arrays:
        """Returns all the labels that this detector has ever made, after making those that these images lack."""
        digest = file_digest(self.file)
        key = "teacher", digest
        with ExitStack() as stack:
            with suppress(OSError):  # the cache may be read-only
                stack.enter_context(FileLock(cache_folder() / "index" / f"teacher-{digest[:12]}.lock"))
            stored = index.load(key) or _no_labels()
            missing = np.flatnonzero(~np.isin(images.content_hashes, stored["images"]))
            interval = 0.2 if sys.stderr.isatty() else 30
            with tqdm(desc="Labelling", total=len(missing), unit=" images", delay=1, mininterval=interval) as bar:
                for start in range(0, len(missing), _IMAGES_PER_SAVE):
                    new = self._detect(images, missing[start : start + _IMAGES_PER_SAVE], bar)
                    stored = {name: np.concatenate([stored[name], new[name]]) for name in stored}
                    index.save(key, stored)
        return stored

    def _detect(self, images: Records, image_idxs: np.ndarray, bar: tqdm) -> index.Arrays:
        hashes = images.content_hashes[image_idxs]
        paths = (Path(os.fsdecode(file)) for file in images.image_files[image_idxs].tolist())
        per_image = []
        for found in self._detector.stream(paths):
            per_image.append(found[sizes(found.boxes).amin(dim=1) >= _SMALLEST_SIDE])
            bar.update()
        return {
            "images": hashes,
            "object_images": hashes.repeat([len(found) for found in per_image]),
            "boxes": np.concatenate([found.boxes.double().numpy() for found in per_image]),
            "labels": np.concatenate([found.labels.numpy() for found in per_image]),
        }

    @cached_property
    def _detector(self) -> Detector:
        return Detector(self.file, self._device, self._trust)


def _no_labels() -> index.Arrays:
    """Returns the stored form: the hash of each labelled image, and each object's image hash, box and label."""
    hashes = np.zeros(0, np.uint64)
    return {"images": hashes, "object_images": hashes, "boxes": np.zeros((0, 4)), "labels": np.zeros(0, int)}
