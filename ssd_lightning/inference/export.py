"""Exporting a checkpoint as one ONNX graph, from pixels to detections."""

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
from ssd_lightning.inference.exported import OnnxRuntimeModel, as_detections, nms_inputs, nms_options
from ssd_lightning.inference.metadata import keep_private_metadata, public_metadata
from ssd_lightning.inference.network import Network
from ssd_lightning.model import NMS, ClassAgnosticNMS, DefaultBoxes
from ssd_lightning.structures import Detections

_OPSET = 17
_TOLERANCE = 2e-3

# The algorithm of `NMS`. Its options are inputs with defaults, so that one file serves for viewing and for scoring.
# Each box is moved by CLASS_SHIFT times its label, which keeps the classes apart unless it is 0.
_NMS = """
nms (float[1] nms_iou, float[1] nms_score, int64[1] nms_candidates, int64[1] nms_top)
    => (float[detections, 4] boxes, float[detections] scores, int64[detections] labels, int64[detections] image)
    <int64[1] one = {1}, int64[1] two = {2}, int64 first = {0}, int64[2] outer = {0, 2},
     int64[1] class_shift = {CLASS_SHIFT}, float zero = {0}, float whole = {1}>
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
    whole_shifts = Mul (best_labels, class_shift)
    shifts = Cast <to = 1> (whole_shifts)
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


def to_onnx(network: Network, metadata: ModelMetadata, nms: NMS) -> bytes:
    """Returns the file to hand to others, and records on this machine what `ssd eval` needs beyond it."""
    model = checked_graph(network, nms)
    nms_class = "ClassAgnosticNMS" if nms.class_agnostic else "NMS"
    nms_config = {"_target_": f"ssd_lightning.model.{nms_class}", **nms_options(nms)}
    onnx.helper.set_model_props(model, public_metadata(metadata, nms_config))
    content = model.SerializeToString()
    keep_private_metadata(content, metadata)
    return content


def checked_graph(network: Network, nms: NMS) -> onnx.ModelProto:
    """Returns the detector's graph, once it has given torch's results at another batch size than it was traced at."""
    default_inputs = nms_inputs(nms)
    try:
        model = _traced(network)
    except Exception as error:
        raise UserError(f"This detector cannot be exported ({describe(error)[:300]}): use its checkpoint.") from None
    tail = onnx.parser.parse_graph(_NMS.replace("CLASS_SHIFT", "0" if nms.class_agnostic else "2"))
    graph = model.graph
    graph.node.extend(tail.node)
    graph.input.extend(tail.input)
    defaults = (onnx.numpy_helper.from_array(value, name) for name, value in default_inputs.items())
    graph.initializer.extend([*tail.initializer, *defaults])
    graph.output.extend(tail.output)
    _check_against_torch(network, OnnxRuntimeModel(model.SerializeToString()), nms)
    del graph.output[:2]
    return model


def _traced(network: Network) -> onnx.ModelProto:
    """Returns the graph up to NMS. Tracing is quick enough to do whenever a detector is loaded."""
    network = copy.deepcopy(network)
    file = io.BytesIO()
    network.head.anchors = _FloatDefaultBoxes(network.head.anchors)
    input_names = ["images"]
    output_names = ["all_boxes", "all_scores"]
    with warnings.catch_warnings(), _PlainResizing():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (torch.zeros(2, *network.backbone.size, 3, dtype=torch.uint8),),
            file,  # type: ignore[arg-type]
            input_names=input_names,
            output_names=output_names,
            dynamic_axes={name: {0: "batch"} for name in input_names + output_names},
            opset_version=_OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _check_against_torch(network: Network, runtime: OnnxRuntimeModel, nms: NMS) -> None:
    """Raises a `UserError` unless the graph gives torch's boxes, scores and detections for some random images."""
    coarse = torch.rand(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    images = (255 * F.interpolate(coarse, network.backbone.size, mode="bilinear")).byte().permute(0, 2, 3, 1)
    nms_class = ClassAgnosticNMS if nms.class_agnostic else NMS
    without_floor = nms_class(nms.iou, 0.0, nms.candidates, nms.top)
    outputs = runtime.outputs(images.numpy(), without_floor)

    raw_outputs = torch.from_numpy(outputs["all_boxes"]), torch.from_numpy(outputs["all_scores"])
    pairs = zip(raw_outputs, network(images), strict=True)
    same_raw_outputs = all(exported.allclose(expected, _TOLERANCE, _TOLERANCE) for exported, expected in pairs)
    if not same_raw_outputs or not _nearly_all_found(without_floor(*raw_outputs), as_detections(outputs)):
        raise UserError("The exported detector does not give torch's results: use its checkpoint.")


def _nearly_all_found(expected: Detections, found: Detections) -> bool:
    """Returns whether `found` has the expected detections. Equal scores may go in either order, so a few may differ."""
    expected_rows, found_rows = (
        torch.column_stack([each.boxes, each.scores, each.labels, each.image]) for each in (expected, found)
    )
    missing = len(expected)
    if len(found):
        missing = int((torch.cdist(expected_rows, found_rows, p=1).amin(1) > 1e-4).sum())
    tied = len(expected) - len(expected.scores.unique())
    return missing <= 2 * tied + 0.02 * len(expected)


class _FloatDefaultBoxes(DefaultBoxes):
    """Holds the default boxes as plain floats, since ONNX cannot read a tensor's bits as another type."""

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
    """Replaces the two ways of resizing that the exporter lacks, by indexing and by products with matrices."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("mode") == "nearest-exact":
            feature_map = args[0]
            for axis, side in enumerate(map(int, kwargs["size"]), start=2):
                cells = ((np.arange(side) + 0.5) * np.float32(int(feature_map.shape[axis]) / side)).astype(int)
                feature_map = feature_map.index_select(axis, torch.from_numpy(cells))
            return feature_map
        if func is F.adaptive_avg_pool2d and np.max(args[1]) > 1:
            down, across = (_pooling(int(old), new) for old, new in zip(args[0].shape[2:], args[1], strict=True))
            return down @ (args[0] @ across.T)
        return func(*args, **kwargs)


def _pooling(old: int, new: int) -> Tensor:
    cell, place = np.arange(new)[:, None], np.arange(old)
    inside = (cell * old // new <= place) & (place * new < (cell + 1) * old)
    return torch.from_numpy((inside / inside.sum(axis=1, keepdims=True)).astype(np.float32))
