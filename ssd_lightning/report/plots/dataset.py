"""The interactive plots of a data set, for `data.html`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ssd_lightning.data.records import Records
from ssd_lightning.report.plots.plotly_dicts import Plot, make_plot

_BINS = 25
_BOX_SAMPLE = 3000  # about this many boxes are drawn
_MOST_IMAGE_SIZES = 1000


def dataset_plots(splits: Mapping[str, Records], whole: Records) -> dict[str, Plot]:
    """Returns the plots by name: histograms with a line for each split, and scatter plots of all the images."""
    sizes = {name: np.sqrt(_relative_sides(records).prod(axis=0)) for name, records in splits.items()}
    ratios = {name: np.divide(*_sides(records).T) for name, records in splits.items()}
    counts = {name: _boxes_per_image(records) for name, records in splits.items()}

    most_boxes = int(_boxes_per_image(whole).max())
    bin_width = 1 + most_boxes // 30
    count_edges = np.arange(0, most_boxes + bin_width + 1, bin_width) - 0.5
    size_edges = np.linspace(0, 1, _BINS + 1)
    ratio_edges = np.geomspace(0.1, 10, _BINS + 1)
    log_axis = {"type": "log", "tickvals": [0.1, 0.25, 0.5, 1, 2, 4, 10]}
    return {
        "sizes": _histogram(sizes, size_edges, "Box size: √(box area / image area)", "% of boxes"),
        "ratios": _histogram(ratios, ratio_edges, "Box width over height, in pixels", "% of boxes", xaxis=log_axis),
        "crowding": _histogram(counts, count_edges, "Boxes in an image", "% of images"),
        "shapes": _box_shapes(whole),
        "images": _image_sizes(whole),
    }


def _histogram(
    by_split: Mapping[str, np.ndarray], edges: np.ndarray, x_title: str, y_title: str, **layout: Any
) -> Plot:
    """Returns each split's percentage of values in each bin. The outer bins include the values beyond them."""
    traces = []
    for name, values in by_split.items():
        counts, _ = np.histogram(values.clip(edges[0], edges[-1]), edges)
        percentages = (100 * counts / max(1, counts.sum())).round(2).tolist()
        steps = [*percentages, percentages[-1]]  # the last step runs on to the last edge
        traces.append({"name": name, "x": edges.tolist(), "y": steps, "mode": "lines", "line": {"shape": "hv"}})
    return make_plot(traces, x_title, y_title, legend={"x": 1, "xanchor": "right"}, **layout)


def _box_shapes(records: Records) -> Plot:
    stride = max(1, len(records.boxes) // _BOX_SAMPLE)
    widths, heights = _relative_sides(records)[:, ::stride].round(4).tolist()
    trace = {"x": widths, "y": heights, "mode": "markers", "marker": {"size": 4, "opacity": 0.35}, "hoverinfo": "x+y"}
    return make_plot([trace], "Box width, as a fraction of the image's", "Box height, as a fraction of the image's")


def _image_sizes(records: Records) -> Plot:
    """Returns a dot for each of the commonest image sizes, which grows with the number of images."""
    sizes, counts = np.unique(records.sizes, axis=0, return_counts=True)
    commonest = counts.argsort()[-_MOST_IMAGE_SIZES:]
    trace = {
        "x": sizes[commonest, 0].tolist(),
        "y": sizes[commonest, 1].tolist(),
        "mode": "markers",
        "text": counts[commonest].tolist(),
        "marker": {"size": (6 + 24 * np.sqrt(counts[commonest] / counts.max())).tolist()},
    }
    from_zero = {"rangemode": "tozero"}
    return make_plot([trace], "Image width in pixels", "Image height in pixels", xaxis=from_zero, yaxis=from_zero)


def _sides(records: Records) -> np.ndarray:
    """Returns each box's width and height in pixels, as [boxes, 2]."""
    return records.boxes[:, 2:] - records.boxes[:, :2]


def _relative_sides(records: Records) -> np.ndarray:
    """Returns the boxes' widths and heights as fractions of their images', as [2, boxes]."""
    return (_sides(records) / records.sizes[records.image]).T


def _boxes_per_image(records: Records) -> np.ndarray:
    return np.bincount(records.image, minlength=len(records))
