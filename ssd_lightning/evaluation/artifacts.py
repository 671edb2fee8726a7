"""Writes what a report needs of a run, so that it can do without the data and the weights."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np

from ssd_lightning.data.records import Records
from ssd_lightning.evaluation.bootstrap import score_with_resamples
from ssd_lightning.evaluation.coco import error_costs
from ssd_lightning.evaluation.diagnosis import Diagnosis, diagnose
from ssd_lightning.evaluation.examples import (
    NUM_EXAMPLES,
    Example,
    Picture,
    examples,
    most_errors,
    pictures,
    spread_images,
)
from ssd_lightning.evaluation.file_names import DETECTIONS_FILE, SPLITS_FOLDER
from ssd_lightning.evaluation.stored import ScoredSplit, save_detections
from ssd_lightning.files import digest, replacing, write_text
from ssd_lightning.structures import Detections, Targets

if TYPE_CHECKING:
    from ssd_lightning.model import Anchors

_MOST_COMPARED_IMAGES = 500  # of which a sweep keeps small copies, to show where two variants differ


class Evaluation(TypedDict):
    """The content of `evidence.json`."""

    monitor: str
    images: int
    split: str  # a digest of the labels: runs that share it were scored on the same resamples
    resampled: list[float]  # the monitored metric on each bootstrap resample of the images
    diagnosis: Diagnosis
    shapes: list[dict[str, Any]]  # the anchors' description, with each shape's `true` and `false` detections
    examples: list[Example]  # of the images in `examples/`
    latency: float | None  # milliseconds
    backbone_latency: NotRequired[float]  # the backbone's part of `latency`
    backbone_stages: NotRequired[int]  # how many of the backbone's feature maps were computed in that time
    grid_stages: NotRequired[list[int]]  # the backbone's feature map that feeds each grid, counted from 1
    error_costs: NotRequired[dict[str, float]]  # what AP50 would gain without each kind of error
    scored_split: NotRequired[str]  # the name of its `ScoredSplit`


@dataclass
class ArtifactWriter:
    """Writes the evaluation files of runs that were scored on `targets`, whose ids are indices into `records`.

    Attributes:
        out: The folder of the runs' sweep, or of a single run.
    """

    out: Path
    records: Records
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
        grid_stages: Sequence[int] = (),
    ) -> Evaluation:
        """Writes a run's `evidence.json`, detections and example images, and returns the content of the first.

        Args:
            latency: The milliseconds of the backbone and of the rest of the detector, if they were timed.
        """
        diagnosis, kept, kinds = diagnose(detections, self.targets, self.classes, self.scoring)
        metric = monitor.rpartition("/")[2]
        _, resampled = score_with_resamples(metric, detections, self.targets, self.classes)

        example_images = spread_images(self.targets, NUM_EXAMPLES)
        compared = range(0, len(self.targets), -(-len(self.targets) // _MOST_COMPARED_IMAGES))
        worst = most_errors(diagnosis["errors_by_image"])[:NUM_EXAMPLES]
        self._save_split([*example_images, *worst, *(compared if folder != self.out else ())])
        save_detections(folder / DETECTIONS_FILE, detections, self.targets)
        example_images = self._split.with_thumbnails(example_images)
        for number, index in enumerate(example_images):
            with replacing(folder / "examples" / f"{number}.jpg") as file:
                file.write(self._split.thumbnail(index).read_bytes())

        evaluation = Evaluation(
            monitor=monitor,
            images=len(self.targets),
            split=self._labels_digest,
            resampled=np.nan_to_num(resampled).tolist(),
            diagnosis=diagnosis,
            shapes=_count_by_shape(anchors, kept, kinds) if anchors else [],
            examples=examples(self._split, detections, diagnosis["threshold"], example_images),
            latency=round(sum(latency), 2) or None,
            backbone_latency=latency[0],
            backbone_stages=max(grid_stages, default=0),
            grid_stages=list(grid_stages),
            error_costs=error_costs(detections, self.targets, self.classes),
            scored_split=self._split.folder.name,
        )
        write_text(folder / "evidence.json", json.dumps(evaluation))
        return evaluation

    def pictures(self, detections: Detections, count: int) -> list[Picture]:
        """Returns up to `count` images with their objects and best detections, for an experiment tracker."""
        self._save_split(spread_images(self.targets, count))
        return pictures(self._split, detections, count)

    def _save_split(self, images: Iterable[int]) -> None:
        """Saves the labels, and small copies of those of these images that have a file."""
        missing = [index for index in images if not self._split.thumbnail(index).exists()]
        files = {index: self.records[int(self.targets.ids[index])].image for index in missing}
        self._split.save({index: file for index, file in files.items() if file})

    @cached_property
    def _split(self) -> ScoredSplit:
        rows = self.targets.ids.numpy()
        name = digest(self._labels_digest, self.targets.area.tolist(), self.records.content_hashes[rows].tolist())
        image_names = [image_id.decode(errors="replace") for image_id in self.records.ids[rows]]
        return ScoredSplit(self.out / SPLITS_FOLDER / name, self.targets, image_names, list(self.classes), self.scoring)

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
