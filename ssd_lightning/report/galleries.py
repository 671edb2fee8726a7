"""Chooses the images that a report shows, each with its labels and the detections of some variants."""

import base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ssd_lightning.evaluation.examples import NUM_EXAMPLES, Example, examples, most_errors
from ssd_lightning.evaluation.file_names import DETECTIONS_FILE
from ssd_lightning.evaluation.stored import ScoredSplit, read_detections
from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import Variant


@dataclass
class GalleryImage:
    """An image as a JPEG in base 64, and its boxes for the first run of each of its gallery's variants."""

    name: str
    jpeg: str
    examples: list[Example]


@dataclass
class Gallery:
    id: str
    title: str
    variants: list[Variant]
    images: list[GalleryImage]


def galleries(study: Study, highlighted: Sequence[Variant]) -> list[Gallery]:
    """Returns the first variant's worst images, those on which it differs most from a rival, and some ordinary ones."""
    if not highlighted:
        return []
    found = [*_from_stored_detections(study, highlighted[0]), _ordinary_images(highlighted)]
    return [gallery for gallery in found if gallery.images]


def _from_stored_detections(study: Study, first: Variant) -> Iterator[Gallery]:
    if not first.split_folders:
        return
    split = ScoredSplit.read(first.split_folders[0])
    errors = _errors_by_image(first)
    yield _gallery("worst", f"The images on which #{first.number} makes most errors", [first], split, errors)
    for rival in (study.baseline, *study.scored):
        if rival and rival is not first and [folder.name for folder in rival.split_folders[:1]] == [split.folder.name]:
            title = f"The images on which #{first.number} and #{rival.number} differ most"
            yield _gallery("differing", title, [first, rival], split, abs(errors - _errors_by_image(rival)))
            return


def _gallery(id_: str, title: str, variants: list[Variant], split: ScoredSplit, priority: np.ndarray) -> Gallery:
    indices = split.with_thumbnails(most_errors(priority))[:NUM_EXAMPLES]
    by_variant = []
    for variant in variants:
        detections = read_detections(variant.finished[0].folder / DETECTIONS_FILE)
        by_variant.append(examples(split, detections, variant.evaluations[0]["diagnosis"]["threshold"], indices))
    images = [
        GalleryImage(split.image_names[index], _encoded(split.thumbnail(index)), shown)
        for index, *shown in zip(indices, *by_variant, strict=True)
    ]
    return Gallery(id_, title, variants, images)


def _ordinary_images(variants: Sequence[Variant]) -> Gallery:
    """Returns the first variant's example images, for the variants that have detections for those same images."""
    first = variants[0].evaluations[0]
    variants = [
        variant
        for variant in variants
        if variant.evaluations[0]["split"] == first["split"]
        and len(variant.evaluations[0]["examples"]) == len(first["examples"])
    ]
    images = [
        GalleryImage("", _encoded(file), [variant.evaluations[0]["examples"][number] for variant in variants])
        for number in range(len(first["examples"]))
        if (file := variants[0].finished[0].folder / "examples" / f"{number}.jpg").exists()
    ]
    return Gallery("examples", "Images from all over the split", variants, images)


def _errors_by_image(variant: Variant) -> np.ndarray:
    return np.array(variant.evaluations[0]["diagnosis"]["errors_by_image"])


def _encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
