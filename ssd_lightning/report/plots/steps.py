"""One picture for each step of a single-shot detector. Boxes are in fractions of the image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from ssd_lightning.boxes import corners, iou
from ssd_lightning.colours import colour
from ssd_lightning.model import NMS, Anchors, DefaultBoxes, Predictions
from ssd_lightning.model.warp import warp
from ssd_lightning.report.plots.panels import panels
from ssd_lightning.structures import Batch, Detections
from ssd_lightning.training import Match

_PANEL, _MOST_OBJECTS, _MOST_DRAWN = 4.2, 9, 12
_MATCHED, _FORCED, _DECODED = "#ffd21f", "#ff5d73", "#2ee6d6"


def default_boxes(image: np.ndarray, spec: Anchors, path: Path) -> None:
    title = f"Each grid, with the default boxes of one cell: {sum(spec.counts):,} boxes in all"
    with panels(path, title, len(spec.grids), _size(image)) as all_axes:
        for level, (axes, (rows, columns)) in enumerate(zip(all_axes, spec.cells, strict=True)):
            _show(axes, image, f"{rows}x{columns} cells, k = {spec.ks[level]}")
            across, down = spec.step(level)
            axes.vlines(np.arange(1, columns) * across, 0, 1, color="white", linewidth=0.5, alpha=0.6)
            axes.hlines(np.arange(1, rows) * down, 0, 1, color="white", linewidth=0.5, alpha=0.6)
            centre = torch.tensor([(columns // 2 + 0.5) * across, (rows // 2 + 0.5) * down])
            for place, shape in enumerate(spec.shapes(level)):
                _box(axes, corners(centre, shape), _rgb(place))


def matches(image: np.ndarray, match: Match, anchors: DefaultBoxes, classes: Sequence[str], path: Path) -> None:
    title = "Objects (white) and their default boxes, with the IoUs. Red ones are matched only by force"
    with panels(path, title + _omissions(match), _objects(match), _size(image)) as all_axes:
        for row, axes in enumerate(all_axes):
            boxes, overlaps = _object_panel(axes, image, match, row, classes, anchors.boxes)
            for place, (box, overlap) in enumerate(zip(boxes.tolist(), overlaps, strict=True)):
                forced = match.forced is not None and match.forced[0, box]
                _box(
                    axes, anchors.boxes[box], _FORCED if forced else _MATCHED, f"{overlap:.2f}" * (place == 0), width=1
                )


def decoded(image: np.ndarray, match: Match, predictions: Predictions, classes: Sequence[str], path: Path) -> None:
    title = "The head moves each matched default box (yellow) to a decoded box (blue), whose IoUs are given"
    with panels(path, title + _omissions(match), _objects(match), _size(image)) as all_axes:
        for row, axes in enumerate(all_axes):
            boxes, _ = _object_panel(axes, image, match, row, classes, predictions.boxes[0])
            for box in boxes:
                _box(axes, predictions.anchors.boxes[box], _MATCHED, width=0.6, linestyle="--")
                _box(axes, predictions.boxes[0, box], _DECODED, width=1)


def suppression(
    image: np.ndarray, predictions: Predictions, nms: NMS, score: float, classes: Sequence[str], path: Path
) -> None:
    after = replace(nms, score=score)
    stages = {"Before NMS": replace(after, iou=1, top=nms.candidates), f"After NMS at IoU {nms.iou:g}": after}
    with panels(path, f"Decoded boxes that score above {score:g}", 2, _size(image, 6)) as all_axes:
        for axes, (name, stage) in zip(all_axes, stages.items(), strict=True):
            found = stage.detect(predictions)
            _show(axes, image, f"{name}: {len(found)}")
            _detections(axes, found, classes, captions=stage is after)


def augmented(batch: Batch, classes: Sequence[str], path: Path) -> None:
    images, targets, title = batch.images, batch.targets.normalized(), "Training images as augmentation leaves them"
    assert images is not None
    if batch.views is not None:
        images, title = warp(images.float(), batch.views).round().byte(), f"{title}. In training, their maps are warped"
    pixels = images.permute(0, 2, 3, 1).numpy()
    with panels(path, title, len(pixels), _size(pixels[0], 3), columns=4) as all_axes:
        for place, axes in enumerate(all_axes):
            _show(axes, pixels[place], "")
            objects = targets.only(targets.image == place)
            for box, label in zip(objects.boxes, objects.labels.tolist(), strict=True):
                _box(axes, box, _rgb(label), classes[label])


def _objects(match: Match) -> int:
    return min(max(1, len(match.targets.labels)), _MOST_OBJECTS)


def _omissions(match: Match) -> str:
    """Returns a second line for the title, where the picture leaves out objects or some of their boxes."""
    objects, parts = len(match.targets.labels), []
    if objects > _MOST_OBJECTS:
        parts.append(f"the first {_MOST_OBJECTS} of {objects:,} objects")
    if any((match.index[0] == row).sum() > _MOST_DRAWN for row in range(min(objects, _MOST_OBJECTS))):
        parts.append(f"the {_MOST_DRAWN} best boxes of each object")
    return f"\nOnly {' and '.join(parts)} are drawn" if parts else ""


def _object_panel(
    axes: Axes, image: np.ndarray, match: Match, row: int, classes: Sequence[str], boxes: Tensor
) -> tuple[Tensor, list[float]]:
    """Draws one object, and gives those of its positives whose `boxes` fit it best, with their IoUs."""
    if not len(match.targets.labels):
        _show(axes, image, "No objects")
        return torch.empty(0), []
    truth, own = match.targets.boxes[row], (match.index[0] == row).nonzero()[:, 0]
    overlaps, order = iou(truth[None], boxes[own]).sort(descending=True)
    listed = " ".join(f"{overlap:.2f}" for overlap in overlaps[:6]) + " …" * (len(own) > 6)
    _show(axes, image, f"{classes[int(match.targets.labels[row])]}, matched {len(own)}: {listed}")
    _box(axes, truth, "white", width=3)
    return own[order[:_MOST_DRAWN]], overlaps[:_MOST_DRAWN].tolist()


def _detections(axes: Axes, found: Detections, classes: Sequence[str], captions: bool) -> None:
    for box, label, score in zip(found.boxes, found.labels.tolist(), found.scores.tolist(), strict=True):
        _box(axes, box, _rgb(label), f"{classes[label]} {score:.2f}" * captions, width=2 if captions else 0.8)


def _show(axes: Axes, image: np.ndarray, title: str) -> None:
    axes.imshow(image, extent=(0, 1, 1, 0), aspect=image.shape[0] / image.shape[1])
    axes.set(xlim=(0, 1), ylim=(1, 0))
    axes.set_title(title, loc="left")
    axes.set_axis_off()


def _box(axes: Axes, box: Tensor, ink: Any, caption: str = "", width: float = 2, **style: Any) -> None:
    x1, y1, x2, y2 = box.tolist()
    axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=ink, linewidth=width, **style))
    if caption:
        plate = {"facecolor": ink, "linewidth": 0, "pad": 1}
        axes.text(max(x1, 0) + 0.004, max(y1, 0) + 0.004, caption, size=8, va="top", bbox=plate, clip_on=True)


def _size(image: np.ndarray, width: float = _PANEL) -> tuple[float, float]:
    shape = image.shape[0] / image.shape[1]
    return (width, width * shape + 0.3) if shape < 1 else (max(3, width / shape), width + 0.3)


def _rgb(label: int) -> tuple[float, ...]:
    return tuple(channel / 255 for channel in colour(label))
