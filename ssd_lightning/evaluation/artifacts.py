"""Writes a run's `evidence.json` and example images, so that a report needs neither the data nor the weights."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssd_lightning.data import Record
from ssd_lightning.data.images import read_thumbnail
from ssd_lightning.evaluation.bootstrap import bootstrap_scores, resample_weights
from ssd_lightning.evaluation.caps import detection_cap
from ssd_lightning.evaluation.diagnosis import Diagnosis, diagnose
from ssd_lightning.files import replacing, write_text
from ssd_lightning.structures import Detections, Targets

if TYPE_CHECKING:
    from ssd_lightning.model import Anchors

_NUM_EXAMPLES = 6
_THUMBNAIL_SIDE = 480
_EXTRA_DETECTIONS = 5  # a `Picture` has this many more detections than objects


@dataclass
class Picture:
    """A validation image, with its objects (at a score of 1) and its best detections, in its pixels."""

    image: Image.Image
    objects: Detections
    detections: Detections


class Example(TypedDict):
    """An example image's boxes, each as [x1, y1, x2, y2, caption, kind] in the pixels of its file in `examples/`."""

    size: tuple[int, int]
    objects: list[list[Any]]
    detections: list[list[Any]]


class Evaluation(TypedDict):
    """The content of `evidence.json`."""

    monitor: str
    images: int
    split: str  # a digest of the labels: runs that share it were scored on the same resamples
    resampled: list[float]  # the monitored metric on each bootstrap resample of the images
    diagnosis: Diagnosis
    shapes: list[dict[str, Any]]  # the anchors' description, with each shape's `true` and `false` detections
    examples: list[Example]
    latency: float | None  # milliseconds
    backbone_latency: NotRequired[float]  # the backbone's part of `latency`
    backbone_stages: NotRequired[int]  # how many of the backbone's feature maps were computed in that time


class _Thumbnail(NamedTuple):
    image_index: int
    image: Image.Image
    scale: float  # its size over the original's


@dataclass
class ArtifactWriter:
    """Writes the evaluation files of runs that were scored on `targets`, whose ids are indices into `records`."""

    records: Sequence[Record]
    targets: Targets
    classes: Sequence[str]
    scoring: str

    def write(
        self,
        folder: Path,
        monitor: str,
        detections: Detections,
        anchors: "Anchors | None" = None,
        latency: tuple[float, float] = (0, 0),
        backbone_stages: int = 0,
    ) -> Evaluation:
        """Writes `evidence.json` and `examples/` into a run's folder, and returns the content of the former.

        Args:
            latency: The milliseconds of the backbone and of the rest of the detector, if they were timed.
        """
        diagnosis, kept, kinds = diagnose(detections, self.targets, self.classes, self.scoring)
        metric = monitor.rpartition("/")[2]
        resampled = bootstrap_scores(metric, detections, self.targets, self.classes, self._weights)
        evaluation = Evaluation(
            monitor=monitor,
            images=len(self.targets),
            split=self._labels_digest,
            resampled=resampled.round(6).tolist(),
            diagnosis=diagnosis,
            shapes=_count_by_shape(anchors, kept, kinds) if anchors else [],
            examples=[self._write_example(folder, number, kept, kinds) for number in range(len(self._examples))],
            latency=round(sum(latency), 2) or None,
            backbone_latency=latency[0],
            backbone_stages=backbone_stages,
        )
        write_text(folder / "evidence.json", json.dumps(evaluation))
        return evaluation

    def pictures(self, detections: Detections, count: int = _NUM_EXAMPLES) -> list[Picture]:
        """Returns up to `count` images with their objects and best detections, for an experiment tracker."""
        pictures = []
        for index, image, scale in self._thumbnails(count):
            objects = self.targets.only(self.targets.image == index)
            truth = Detections(objects.boxes * scale, torch.ones(len(objects.labels)), objects.labels, objects.image)
            best = detections[detections.image == index][: len(truth) + _EXTRA_DETECTIONS]
            best.boxes = best.boxes * scale
            pictures.append(Picture(image, truth, best))
        return pictures

    def _write_example(self, folder: Path, number: int, kept: Detections, kinds: np.ndarray) -> Example:
        index, image, scale = self._examples[number]
        with replacing(folder / "examples" / f"{number}.jpg") as stream:
            image.save(stream, "JPEG", quality=80)

        objects = self.targets.only(self.targets.image == index)
        names = [self.classes[label] for label in objects.labels]
        object_kinds = np.where(objects.difficult | objects.crowd, "ignored", "object")

        rows = (kept.image == index).numpy()
        detections = kept[rows]
        captions = [
            f"{self.classes[label]} {score:.2f}"
            for label, score in zip(detections.labels, detections.scores, strict=True)
        ]
        max_shown = detection_cap(2 * len(objects.labels))
        return Example(
            size=image.size,
            objects=_box_rows(objects.boxes * scale, names, object_kinds),
            detections=_box_rows(detections.boxes * scale, captions, kinds[rows])[:max_shown],
        )

    @cached_property
    def _examples(self) -> list[_Thumbnail]:
        return self._thumbnails(_NUM_EXAMPLES)

    def _thumbnails(self, count: int) -> list[_Thumbnail]:
        """Returns up to `count` images that have objects, evenly spaced over the split."""
        with_objects = self.targets.learnable().image.unique().tolist()
        stride = max(1, len(with_objects) // count)
        thumbnails = []
        for index in with_objects[::stride][:count]:
            if path := self.records[int(self.targets.ids[index])].image:
                image = read_thumbnail(path, _THUMBNAIL_SIDE)
                thumbnails.append(_Thumbnail(index, image, image.width / int(self.targets.sizes[index, 0])))
        return thumbnails

    @cached_property
    def _weights(self) -> np.ndarray:
        return resample_weights(len(self.targets))

    @cached_property
    def _labels_digest(self) -> str:
        targets = self.targets
        hasher = hashlib.sha256(json.dumps([len(targets), list(self.classes)]).encode())
        for column in (targets.boxes.float(), targets.labels, targets.image, targets.difficult, targets.crowd):
            hasher.update(column.numpy().tobytes())
        return hasher.hexdigest()[:16]


def _count_by_shape(anchors: "Anchors", detections: Detections, kinds: np.ndarray) -> list[dict[str, Any]]:
    """Returns a row for each shape of default box, with the numbers of true and false detections that it made."""
    shapes = anchors.shape_of_boxes()[detections.anchor].tolist()
    counts = Counter(zip(shapes, (kinds == "true").tolist(), strict=True))
    return [
        row | {"true": counts[shape, True], "false": counts[shape, False]}
        for shape, row in enumerate(anchors.describe())
    ]


def _box_rows(boxes: Tensor, captions: list[str], kinds: np.ndarray) -> list[list[Any]]:
    corners = boxes.round().int().tolist()
    return [[*box, caption, str(kind)] for box, caption, kind in zip(corners, captions, kinds, strict=True)]
