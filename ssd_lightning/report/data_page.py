"""Describes a data set in one page, `data.html`."""

import base64
import io
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ssd_lightning.colours import colour
from ssd_lightning.data import Catalog
from ssd_lightning.data.images import read_thumbnail
from ssd_lightning.data.records import Record, Records
from ssd_lightning.report.plots.dataset import dataset_plots
from ssd_lightning.report.templates import render

_SAMPLES = 12
_THUMBNAIL_SIDE = 400  # pixels
_MOST_FILES = 200  # listed for each kind of problem


def render_data_page(catalog: Catalog, notes: Sequence[str], advice: str, command: str) -> str:
    """Returns the HTML of the page. It starts with the `notes`, and with the `advice` to train by this `command`."""
    splits = catalog.used()
    whole = catalog.whole
    colours = {label: "rgb({} {} {})".format(*colour(label)) for label in range(len(whole.classes))}
    return render(
        "data.html",
        title=catalog.root.name,
        notes=notes,
        advice=advice,
        command=command,
        whole=whole,
        splits={name: _counts(records) for name, records in splits.items()},
        classes=_boxes_by_class(splits, whole.classes),
        ids=catalog.categories,
        problems=_problems(catalog),
        most_files=_MOST_FILES,
        plots=dataset_plots(splits, whole),
        samples=[_sample(whole[index], whole.classes) for index in _sample_indices(whole)],
        colours=colours | {"ignored": "#bbb"},
    )


def _counts(records: Records) -> dict[str, int]:
    return {
        "Images": len(records),
        "Boxes": len(records.boxes),
        "Difficult": int(records.difficult.sum()),
        "Crowd": int(records.crowd.sum()),
        "Images with no box": len(records) - len(np.unique(records.image)),
    }


def _boxes_by_class(splits: Mapping[str, Records], classes: Sequence[str]) -> dict[str, dict[str, int]]:
    """Returns the number of boxes by class name and by split."""
    counts = {split: np.bincount(records.labels, minlength=len(classes)).tolist() for split, records in splits.items()}
    return {name: {split: counts[split][label] for split in splits} for label, name in enumerate(classes)}


def _problems(catalog: Catalog) -> dict[str, list[tuple[str, int]]]:
    """Returns, for each kind of problem, the files that have it and how many times."""
    root = str(catalog.root) + os.sep
    return {
        problem: [(file.removeprefix(root), count) for file, count in Counter(cases.values()).items()]
        for problem, cases in catalog.problems.found.items()
    }


def _sample_indices(records: Records) -> list[int]:
    """Returns the images to show: one for each of the rarest classes, and then random ones."""
    rng = np.random.default_rng(0)
    counts = np.bincount(records.labels)
    rarest = [label for label in counts.argsort(kind="stable") if counts[label]][: _SAMPLES // 2]
    indices = [rng.choice(records.image[records.labels == label]) for label in rarest]
    indices.extend(rng.permutation(len(records))[:_SAMPLES])
    return [int(index) for index in dict.fromkeys(indices)][:_SAMPLES]


def _sample(record: Record, classes: Sequence[str]) -> dict[str, Any]:
    """Returns a thumbnail and its boxes, in the form that the `annotated_image` macro takes."""
    assert record.image and record.size
    thumbnail = read_thumbnail(record.image, _THUMBNAIL_SIDE)
    jpeg = io.BytesIO()
    thumbnail.save(jpeg, "JPEG", quality=80)
    corners = (record.boxes * thumbnail.width / record.size[0]).round(1).tolist()
    boxes = [
        [*box, name, "ignored" if ignored else classes.index(name)]
        for box, name, ignored in zip(corners, record.names, record.difficult | record.crowd, strict=True)
    ]
    return {
        "name": record.image.name,
        "size": thumbnail.size,
        "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
        "boxes": boxes,
    }
