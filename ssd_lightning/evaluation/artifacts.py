"""`evidence.json`: what a report needs of a run, so that it needs neither the data nor the weights."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssd_lightning.data import Record
from ssd_lightning.data.images import read_thumbnail
from ssd_lightning.evaluation.bootstrap import resamples, rescored
from ssd_lightning.evaluation.caps import detection_cap
from ssd_lightning.evaluation.diagnosis import Diagnosis, diagnose
from ssd_lightning.files import replacing, write_text
from ssd_lightning.structures import Detections, Targets

if TYPE_CHECKING:
    from ssd_lightning.model import Anchors

_EXAMPLES, _SIDE, _SPARE_DETECTIONS = 6, 480, 5


@dataclass
class Picture:
    """A validation image, with its objects (at a score of 1) and its best detections, in its pixels."""

    image: Image.Image
    objects: Detections
    detections: Detections


class Example(TypedDict):
    """Each box is [x1, y1, x2, y2, caption, kind], in the pixels of its file in `examples/`."""

    size: tuple[int, int]
    objects: list[list[Any]]
    detections: list[list[Any]]


class Evaluation(TypedDict):
    monitor: str
    images: int
    split: str  # a digest of the labels: runs that share it were scored on the same resamples
    resampled: list[float]
    diagnosis: Diagnosis
    shapes: list[dict[str, Any]]  # the anchors' description, with each shape's `true` and `false` detections
    examples: list[Example]
    latency: float | None  # milliseconds
    backbone_latency: NotRequired[float]  # its part of that
    backbone_stages: NotRequired[int]  # how many of the backbone's feature maps were computed in that time


@dataclass
class ArtifactWriter:
    """Writes the evidence of runs that were scored on `targets`, whose ids are places in `records`."""

    records: Sequence[Record]
    targets: Targets
    classes: Sequence[str]
    scoring: str

    def write(
        self,
        folder: Path,
        monitor: str,
        found: Detections,
        anchors: "Anchors | None" = None,
        latency: tuple[float, float] = (0, 0),
        backbone_stages: int = 0,
    ) -> Evaluation:
        """`latency` is the backbone's and the rest's, if they were timed."""
        targets, classes = self.targets, self.classes
        diagnosis, kept, kinds = diagnose(found, targets, classes, self.scoring)
        shapes = anchors.describe() if anchors else []
        if anchors:
            made = Counter(zip(anchors.shape_of_boxes()[kept.anchor].tolist(), (kinds == "true").tolist(), strict=True))
            shapes = [row | {"true": made[n, True], "false": made[n, False]} for n, row in enumerate(shapes)]
        evidence = Evaluation(
            monitor=monitor,
            images=len(targets),
            split=self._digest,
            resampled=rescored(monitor.rpartition("/")[2], found, targets, classes, self._weights).round(6).tolist(),
            diagnosis=diagnosis,
            shapes=shapes,
            examples=[self._example(folder, number, kept, kinds) for number in range(len(self._shown))],
            latency=round(sum(latency), 2) or None,
            backbone_latency=latency[0],
            backbone_stages=backbone_stages,
        )
        write_text(folder / "evidence.json", json.dumps(evidence))
        return evidence

    def pictures(self, found: Detections, count: int = _EXAMPLES) -> list[Picture]:
        """Returns up to `count` images with their objects and best detections, for an experiment tracker."""
        pictures = []
        for place, image, scale in self._thumbnails(count):
            objects = self.targets.only(self.targets.image == place)
            truth = Detections(objects.boxes * scale, torch.ones(len(objects.labels)), objects.labels, objects.image)
            best = found[found.image == place][: len(truth) + _SPARE_DETECTIONS]
            best.boxes = best.boxes * scale
            pictures.append(Picture(image, truth, best))
        return pictures

    def _example(self, folder: Path, number: int, kept: Detections, kinds: np.ndarray) -> Example:
        place, image, scale = self._shown[number]
        with replacing(folder / "examples" / f"{number}.jpg") as stream:
            image.save(stream, "JPEG", quality=80)
        objects, rows = self.targets.only(self.targets.image == place), (kept.image == place).numpy()
        found, names = kept[rows], self.classes

        def listed(boxes: Tensor, captions: list[str], kinds: Any) -> list[list[Any]]:
            corners = (boxes * scale).round().int().tolist()
            return [[*box, text, str(kind)] for box, text, kind in zip(corners, captions, kinds, strict=True)]

        truth = (
            [names[label] for label in objects.labels],
            np.where(objects.difficult | objects.crowd, "ignored", "object"),
        )
        captions = [f"{names[label]} {score:.2f}" for label, score in zip(found.labels, found.scores, strict=True)]
        return Example(
            size=image.size,
            objects=listed(objects.boxes, *truth),
            detections=listed(found.boxes, captions, kinds[rows])[: detection_cap(2 * len(objects.labels))],
        )

    @cached_property
    def _shown(self) -> list[tuple[int, Image.Image, float]]:
        return self._thumbnails(_EXAMPLES)

    def _thumbnails(self, count: int) -> list[tuple[int, Image.Image, float]]:
        """Returns up to `count` images from all over the split, made small: each one's place, pixels and scale."""
        shown, labelled = [], self.targets.learnable().image.unique().tolist()
        for place in labelled[:: max(1, len(labelled) // count)][:count]:
            if path := self.records[int(self.targets.ids[place])].image:
                image = read_thumbnail(path, _SIDE)
                shown.append((place, image, image.width / int(self.targets.sizes[place, 0])))
        return shown

    @cached_property
    def _weights(self) -> np.ndarray:
        return resamples(len(self.targets))

    @cached_property
    def _digest(self) -> str:
        targets = self.targets
        total = hashlib.sha256(json.dumps([len(targets), list(self.classes)]).encode())
        for column in (targets.boxes.float(), targets.labels, targets.image, targets.difficult, targets.crowd):
            total.update(column.numpy().tobytes())
        return total.hexdigest()[:16]
