"""Draws each step of a single-shot detector on an image. Boxes are in fractions of the image."""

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
from ssd_lightning.report.plots.png import panels
from ssd_lightning.structures import Batch, Detections
from ssd_lightning.training import Match

_PANEL_WIDTH = 4.2  # inches
_MOST_OBJECTS = 9
_MOST_DRAWN = 12  # boxes for each object
_MOST_LISTED = 6  # IoUs in a panel's title
_MATCHED_COLOUR = "#ffd21f"
_FORCED_COLOUR = "#ff5d73"
_DECODED_COLOUR = "#2ee6d6"


def default_boxes(image: np.ndarray, spec: Anchors, path: Path) -> None:
    """Draws each grid of cells, with the default boxes of its central cell."""
    title = f"Each grid, with the default boxes of one cell: {sum(spec.counts):,} boxes in all"
    with panels(path, title, len(spec.grids), _panel_size(image)) as all_axes:
        for level, (axes, (rows, columns)) in enumerate(zip(all_axes, spec.cells, strict=True)):
            _show_image(axes, image, f"{rows}x{columns} cells, k = {spec.ks[level]}")
            step_x, step_y = spec.step(level)
            axes.vlines(np.arange(1, columns) * step_x, 0, 1, color="white", linewidth=0.5, alpha=0.6)
            axes.hlines(np.arange(1, rows) * step_y, 0, 1, color="white", linewidth=0.5, alpha=0.6)
            centre = torch.tensor([(columns // 2 + 0.5) * step_x, (rows // 2 + 0.5) * step_y])
            for number, shape in enumerate(spec.shapes(level)):
                _draw_box(axes, corners(centre, shape), _class_colour(number))


def matches(image: np.ndarray, match: Match, anchors: DefaultBoxes, classes: Sequence[str], path: Path) -> None:
    """Draws each object with the default boxes that are matched to it."""
    title = "Objects (white) and their matched default boxes, with the IoUs. Red boxes are forced matches"
    with panels(path, title + _omissions(match), _panel_count(match), _panel_size(image)) as all_axes:
        for row, axes in enumerate(all_axes):
            boxes, overlaps = _draw_object(axes, image, match, row, classes, anchors.boxes)
            for rank, (box, overlap) in enumerate(zip(boxes.tolist(), overlaps, strict=True)):
                forced = match.forced is not None and match.forced[0, box]
                caption = f"{overlap:.2f}" if rank == 0 else ""
                _draw_box(axes, anchors.boxes[box], _FORCED_COLOUR if forced else _MATCHED_COLOUR, caption, width=1)


def decoded(image: np.ndarray, match: Match, predictions: Predictions, classes: Sequence[str], path: Path) -> None:
    """Draws each object with its matched default boxes, and the boxes that the head predicts from them."""
    title = "The head moves each matched default box (yellow) to a decoded box (blue), whose IoUs are given"
    with panels(path, title + _omissions(match), _panel_count(match), _panel_size(image)) as all_axes:
        for row, axes in enumerate(all_axes):
            boxes, _ = _draw_object(axes, image, match, row, classes, predictions.boxes[0])
            for box in boxes:
                _draw_box(axes, predictions.anchors.boxes[box], _MATCHED_COLOUR, width=0.6, linestyle="--")
                _draw_box(axes, predictions.boxes[0, box], _DECODED_COLOUR, width=1)


def suppression(
    image: np.ndarray, predictions: Predictions, nms: NMS, score: float, classes: Sequence[str], path: Path
) -> None:
    """Draws the detections above `score`, before and after NMS."""
    after = replace(nms, score=score)
    stages = {"Before NMS": NMS(1, score, nms.candidates, top=nms.candidates), f"After NMS at IoU {nms.iou:g}": after}
    with panels(path, f"Decoded boxes that score above {score:g}", 2, _panel_size(image, 6)) as all_axes:
        for axes, (name, stage) in zip(all_axes, stages.items(), strict=True):
            detections = stage.detect(predictions)
            _show_image(axes, image, f"{name}: {len(detections)}")
            _draw_detections(axes, detections, classes, captions=stage is after)


def augmented(batch: Batch, classes: Sequence[str], path: Path) -> None:
    """Draws the images of a training batch with their boxes."""
    images = batch.images
    targets = batch.targets.normalized()
    title = "Training images after augmentation"
    assert images is not None
    if batch.views is not None:
        images = warp(images.float(), batch.views).round().byte()
        title += ". Training warps their feature maps in the same way"
    pixels = images.permute(0, 2, 3, 1).numpy()
    with panels(path, title, len(pixels), _panel_size(pixels[0], 3), columns=4) as all_axes:
        for index, axes in enumerate(all_axes):
            _show_image(axes, pixels[index], "")
            objects = targets.only(targets.image == index)
            for box, label in zip(objects.boxes, objects.labels.tolist(), strict=True):
                _draw_box(axes, box, _class_colour(label), classes[label])


def _panel_count(match: Match) -> int:
    return min(max(1, len(match.targets.labels)), _MOST_OBJECTS)


def _omissions(match: Match) -> str:
    """Returns a second line for the title, where the picture leaves out objects or some of their boxes."""
    objects = len(match.targets.labels)
    parts = []
    if objects > _MOST_OBJECTS:
        parts.append(f"the first {_MOST_OBJECTS} of {objects:,} objects")
    if any((match.index[0] == row).sum() > _MOST_DRAWN for row in range(min(objects, _MOST_OBJECTS))):
        parts.append(f"the {_MOST_DRAWN} best boxes of each object")
    return f"\nOnly {' and '.join(parts)} are drawn" if parts else ""


def _draw_object(
    axes: Axes, image: np.ndarray, match: Match, row: int, classes: Sequence[str], boxes: Tensor
) -> tuple[Tensor, list[float]]:
    """Draws one object, and returns the indices and IoUs of the matched `boxes` that fit it best."""
    if not len(match.targets.labels):
        _show_image(axes, image, "No objects")
        return torch.empty(0), []
    target = match.targets.boxes[row]
    matched_idxs = (match.index[0] == row).nonzero()[:, 0]
    overlaps, order = iou(target[None], boxes[matched_idxs]).sort(descending=True)
    listed = " ".join(f"{overlap:.2f}" for overlap in overlaps[:_MOST_LISTED])
    if len(matched_idxs) > _MOST_LISTED:
        listed += " …"
    _show_image(axes, image, f"{classes[int(match.targets.labels[row])]}, matched {len(matched_idxs)}: {listed}")
    _draw_box(axes, target, "white", width=3)
    return matched_idxs[order[:_MOST_DRAWN]], overlaps[:_MOST_DRAWN].tolist()


def _draw_detections(axes: Axes, detections: Detections, classes: Sequence[str], captions: bool) -> None:
    for box, label, score in zip(detections.boxes, detections.labels.tolist(), detections.scores.tolist(), strict=True):
        if captions:
            _draw_box(axes, box, _class_colour(label), f"{classes[label]} {score:.2f}")
        else:
            _draw_box(axes, box, _class_colour(label), width=0.8)


def _show_image(axes: Axes, image: np.ndarray, title: str) -> None:
    axes.imshow(image, extent=(0, 1, 1, 0), aspect=image.shape[0] / image.shape[1])
    axes.set(xlim=(0, 1), ylim=(1, 0))
    axes.set_title(title, loc="left")
    axes.set_axis_off()


def _draw_box(axes: Axes, box: Tensor, box_colour: Any, caption: str = "", width: float = 2, **style: Any) -> None:
    x1, y1, x2, y2 = box.tolist()
    axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=box_colour, linewidth=width, **style))
    if caption:
        background = {"facecolor": box_colour, "linewidth": 0, "pad": 1}
        axes.text(max(x1, 0) + 0.004, max(y1, 0) + 0.004, caption, size=8, va="top", bbox=background, clip_on=True)


def _panel_size(image: np.ndarray, width: float = _PANEL_WIDTH) -> tuple[float, float]:
    """Returns the width and height in inches of a panel that shows this image under a title."""
    aspect = image.shape[0] / image.shape[1]
    if aspect < 1:
        return width, width * aspect + 0.3
    return max(3, width / aspect), width + 0.3


def _class_colour(label: int) -> tuple[float, ...]:
    return tuple(channel / 255 for channel in colour(label))
