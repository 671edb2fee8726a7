"""`data.html`: a data set in one page."""

import base64
import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ssd_lightning.colours import colour
from ssd_lightning.data import Catalog
from ssd_lightning.data.images import read_thumbnail
from ssd_lightning.data.records import Records
from ssd_lightning.report.plots.chart import LEGEND, Plot, chart
from ssd_lightning.report.templates import render

_SAMPLES, _SIDE, _MOST_FILES = 12, 400, 200


def survey_page(catalog: Catalog, notes: Sequence[str]) -> str:
    splits, whole, inside = catalog.used(), catalog.whole, str(catalog.root) + os.sep
    counts = {name: np.bincount(each.labels, minlength=len(whole.classes)).tolist() for name, each in splits.items()}
    problems = {
        what: [(where.removeprefix(inside), count) for where, count in Counter(cases.values()).items()]
        for what, cases in catalog.problems.found.items()
    }
    return render(
        "data.html",
        title=catalog.root.name,
        notes=notes,
        whole=whole,
        splits={name: _figures(records) for name, records in splits.items()},
        classes={name: {split: counts[split][label] for split in splits} for label, name in enumerate(whole.classes)},
        ids=catalog.categories,
        problems=problems,
        most_files=_MOST_FILES,
        plots=_plots(splits, whole),
        samples=list(_samples(whole)),
        colours={label: "rgb({} {} {})".format(*colour(label)) for label in range(len(whole.classes))}
        | {"ignored": "#bbb"},
    )


def _figures(records: Records) -> dict[str, int]:
    flagged = {"Difficult": int(records.difficult.sum()), "Crowd": int(records.crowd.sum())}
    bare = len(records) - len(np.unique(records.image))
    return {"Images": len(records), "Boxes": len(records.boxes)} | flagged | {"Images with no box": bare}


def _plots(splits: dict[str, Records], whole: Records) -> dict[str, Plot]:
    def sides(records: Records) -> np.ndarray:
        return ((records.boxes[:, 2:] - records.boxes[:, :2]) / records.sizes[records.image]).T

    def shares(values: Any, edges: np.ndarray, title: str, unit: str, **axis: Any) -> Plot:
        traces = []
        for name, records in splits.items():
            counts = np.histogram(values(records).clip(edges[0], edges[-1]), edges)[0]
            share = (100 * np.append(counts, counts[-1]) / max(1, counts.sum())).round(2).tolist()
            traces.append({"name": name, "x": edges.tolist(), "y": share, "mode": "lines", "line": {"shape": "hv"}})
        return chart(traces, title, f"% of {unit}", xaxis=axis, **LEGEND | {"legend": {"x": 1, "xanchor": "right"}})

    def per_image(records: Records) -> np.ndarray:
        return np.bincount(records.image, minlength=len(records))

    def ratios(records: Records) -> np.ndarray:
        return np.divide(*(records.boxes[:, 2:] - records.boxes[:, :2]).T)

    widths, heights = sides(whole)[:, :: max(1, len(whole.boxes) // 3000)].round(4).tolist()
    dots = {"x": widths, "y": heights, "mode": "markers", "marker": {"size": 4, "opacity": 0.35}, "hoverinfo": "x+y"}
    sizes, counts = np.unique(whole.sizes, axis=0, return_counts=True)
    common = counts.argsort()[-1000:]
    frames = {"x": sizes[common, 0].tolist(), "y": sizes[common, 1].tolist(), "mode": "markers"}
    frames |= {
        "text": counts[common].tolist(),
        "marker": {"size": (6 + 24 * np.sqrt(counts[common] / counts.max())).tolist()},
    }
    most = int(per_image(whole).max())
    return {
        "sizes": shares(
            lambda r: np.sqrt(sides(r).prod(axis=0)),
            np.linspace(0, 1, 26),
            "Box size: √(box area / image area)",
            "boxes",
        ),
        "ratios": shares(
            ratios,
            np.geomspace(0.1, 10, 26),
            "Box width over height, in pixels",
            "boxes",
            type="log",
            tickvals=[0.1, 0.25, 0.5, 1, 2, 4, 10],
        ),
        "crowding": shares(
            per_image, np.arange(0, most + 2 + most // 30, 1 + most // 30) - 0.5, "Boxes in an image", "images"
        ),
        "shapes": chart([dots], "Box width, as a fraction of the image's", "Box height, as a fraction of the image's"),
        "images": chart(
            [frames],
            "Image width in pixels",
            "Image height in pixels",
            xaxis={"rangemode": "tozero"},
            yaxis={"rangemode": "tozero"},
        ),
    }


def _samples(records: Records) -> Iterator[dict[str, Any]]:
    """One of each class, the rarest first, and then any."""
    rng, counts = np.random.default_rng(0), np.bincount(records.labels)
    rarest = [label for label in counts.argsort(kind="stable") if counts[label]][: _SAMPLES // 2]
    places = [rng.choice(records.image[records.labels == label]) for label in rarest]
    for place in list(dict.fromkeys([*places, *rng.permutation(len(records))[:_SAMPLES]]))[:_SAMPLES]:
        record, jpeg = records[int(place)], io.BytesIO()
        assert record.image and record.size
        image = read_thumbnail(record.image, _SIDE)
        image.save(jpeg, "JPEG", quality=80)
        corners, ignored = (
            (record.boxes * image.width / record.size[0]).round(1).tolist(),
            record.difficult | record.crowd,
        )
        boxes = [
            [*box, name, "ignored" if dashed else records.classes.index(name)]
            for box, name, dashed in zip(corners, record.names, ignored, strict=True)
        ]
        yield {
            "name": record.image.name,
            "size": image.size,
            "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
            "boxes": boxes,
        }
