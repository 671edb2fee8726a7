"""A checkpoint as one ONNX graph, from pixels to detections."""

import copy
import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ssd_lightning.errors import UserError, describe
from ssd_lightning.inference.checkpoint import ModelMetadata
from ssd_lightning.inference.exported import InRuntime, nms_settings, thresholds
from ssd_lightning.inference.metadata import keep_private_metadata, public_metadata
from ssd_lightning.inference.network import Network
from ssd_lightning.model import NMS, DefaultBoxes

_OPSET, _TOLERANCE = 17, 2e-3

# What `NMS` does. Its settings are inputs that have defaults, so that one file serves for viewing and for scoring.
_NMS = """
nms (float[1] nms_iou, float[1] nms_score, int64[1] nms_candidates, int64[1] nms_top)
    => (float[detections, 4] boxes, float[detections] scores, int64[detections] labels, int64[detections] image)
    <int64[1] one = {1}, int64[1] two = {2}, int64 first = {0}, int64[2] outer = {0, 2},
     float zero = {0}, float whole = {1}>
{
    classes = Shape <start = 2> (all_scores)
    pairs = Flatten (all_scores)
    passes = Greater (pairs, nms_score)
    passing = Cast <to = 1> (passes)
    counts = ReduceSum <keepdims = 0> (passing, one)
    most = ReduceMax (counts)
    whole_most = Cast <to = 7> (most)
    capped = Min (whole_most, nms_candidates)
    count = Max (capped, one)
    best_scores, best = TopK (pairs, count)
    best_labels = Mod (best, classes)
    anchors = Div (best, classes)
    anchor_rows = Unsqueeze (anchors, two)
    unclipped = GatherND <batch_dims = 1> (all_boxes, anchor_rows)
    best_boxes = Clip (unclipped, zero, whole)
    doubled = Mul (best_labels, two)
    shifts = Cast <to = 1> (doubled)
    shift_rows = Unsqueeze (shifts, two)
    apart = Add (best_boxes, shift_rows)
    one_class = Unsqueeze (best_scores, one)
    survivors = NonMaxSuppression (apart, one_class, nms_top, nms_iou, nms_score)
    kept = Gather <axis = 1> (survivors, outer)
    image = Gather <axis = 1> (survivors, first)
    boxes = GatherND (best_boxes, kept)
    scores = GatherND (best_scores, kept)
    labels = GatherND (best_labels, kept)
}
"""


def to_onnx(network: Network, card: ModelMetadata, nms: NMS) -> bytes:
    """Returns the file to hand to others, and records on this machine what `ssd eval` needs beyond it."""
    model = checked_graph(network, nms)
    onnx.helper.set_model_props(model, public_metadata(card, nms_settings(nms)))
    content = model.SerializeToString()
    keep_private_metadata(content, card)
    return content


def checked_graph(network: Network, nms: NMS) -> onnx.ModelProto:
    """Returns the detector's graph, once it has given torch's results at another batch size than it was traced at."""
    nms_inputs = thresholds(nms)
    try:
        model = _traced(network)
    except Exception as error:
        raise UserError(f"This detector cannot be exported ({describe(error)[:300]}): use its checkpoint.") from None
    tail = onnx.parser.parse_graph(_NMS)
    graph = model.graph
    graph.node.extend(tail.node)
    graph.input.extend(tail.input)
    defaults = (onnx.numpy_helper.from_array(value, name) for name, value in nms_inputs.items())
    graph.initializer.extend([*tail.initializer, *defaults])
    graph.output.extend(tail.output)
    _compare(network, InRuntime(model.SerializeToString()), nms)
    del graph.output[:2]
    return model


def _traced(network: Network) -> onnx.ModelProto:
    """By tracing, which is quick enough to do whenever a detector is loaded."""
    network, file = copy.deepcopy(network), io.BytesIO()
    network.head.anchors = _Constants(network.head.anchors)
    names = ["images"], ["all_boxes", "all_scores"]
    with warnings.catch_warnings(), _PlainResizing():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (torch.zeros(2, *network.backbone.size, 3, dtype=torch.uint8),),
            file,  # type: ignore[arg-type]
            input_names=names[0],
            output_names=names[1],
            dynamic_axes={name: {0: "batch"} for each in names for name in each},
            opset_version=_OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _compare(network: Network, runtime: InRuntime, nms: NMS) -> None:
    coarse = torch.rand(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    images = (255 * F.interpolate(coarse, network.backbone.size, mode="bilinear")).byte().permute(0, 2, 3, 1)
    everything = NMS(nms.iou, 0.0, nms.candidates, nms.top)
    outputs = {name: torch.from_numpy(value) for name, value in runtime.outputs(images.numpy(), everything).items()}
    raw = outputs["all_boxes"], outputs["all_scores"]
    same = all(ours.allclose(theirs, _TOLERANCE, _TOLERANCE) for ours, theirs in zip(raw, network(images), strict=True))
    # Equal scores may be taken in either order, so a few detections may differ.
    expected = everything(*raw)
    rows = torch.column_stack([expected.boxes, expected.scores, expected.labels, expected.image])
    twins = torch.column_stack([outputs[name] for name in ("boxes", "scores", "labels", "image")])
    tied = len(rows) - len(expected.scores.unique())
    lost = int((torch.cdist(rows, twins, p=1).amin(1) > 1e-4).sum()) if len(twins) else len(rows)
    if not same or lost > 2 * tied + 0.02 * len(rows):
        raise UserError("The exported detector does not give torch's results: use its checkpoint.")


class _Constants(DefaultBoxes):
    """ONNX cannot read a tensor's bits as another type."""

    def __init__(self, anchors: DefaultBoxes) -> None:
        super().__init__(anchors.spec)
        self._boxes, self._cell = anchors.boxes.clone(), anchors.cell.clone()

    @property
    def boxes(self) -> Tensor:
        return self._boxes

    @property
    def cell(self) -> Tensor:
        return self._cell


class _PlainResizing(TorchFunctionMode):
    """The two ways of resizing that the exporter lacks, as a choice of cells and as products with matrices."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("mode") == "nearest-exact":
            map_ = args[0]
            for axis, side in enumerate(map(int, kwargs["size"]), start=2):
                cells = ((np.arange(side) + 0.5) * np.float32(int(map_.shape[axis]) / side)).astype(int)
                map_ = map_.index_select(axis, torch.from_numpy(cells))
            return map_
        if func is F.adaptive_avg_pool2d and np.max(args[1]) > 1:
            down, across = (_pooling(int(old), new) for old, new in zip(args[0].shape[2:], args[1], strict=True))
            return down @ (args[0] @ across.T)
        return func(*args, **kwargs)


def _pooling(old: int, new: int) -> Tensor:
    cell, place = np.arange(new)[:, None], np.arange(old)
    inside = (cell * old // new <= place) & (place * new < (cell + 1) * old)
    return torch.from_numpy((inside / inside.sum(axis=1, keepdims=True)).astype(np.float32))
