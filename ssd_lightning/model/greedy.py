"""The greedy step of NMS. OpenVINO's kernel is vectorised and stops early: torchvision's takes five times as long."""

import importlib
import sys
from functools import cache
from typing import Any

import numpy as np


def greedy(boxes: np.ndarray, scores: np.ndarray, iou: float, top: int) -> np.ndarray:
    """Which of each image's boxes [B, N, 4] survive, as rows of (image, place). Scores [B, N] of 0 do not enter."""
    beyond = np.nextafter(np.float32(iou), np.float32(2))  # the kernel suppresses at its threshold too
    settings = np.array([min(top, scores.shape[1])], np.int32), np.array([beyond])
    found = _kernel().create_infer_request().infer([boxes, scores[:, None], *settings], share_inputs=True)[0]
    return found[found[:, 0] >= 0][:, [0, 2]]


@cache
def _kernel() -> Any:
    library = openvino()
    ops = importlib.import_module("openvino.opset13")
    shapes = ([-1, -1, 4], np.float32), ([-1, 1, -1], np.float32), ([1], np.int32), ([1], np.float32)
    inputs = [ops.parameter(*shape) for shape in shapes]
    graph = library.Model([ops.non_max_suppression(*inputs, sort_result_descending=False).output(0)], inputs)
    options = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False, "INFERENCE_PRECISION_HINT": "f32"}
    return library.Core().compile_model(graph, "CPU", options)


def openvino() -> Any:
    """Without its model converter, which reports to an analytics service as it is imported."""
    converter = "openvino.tools.ovc"
    hidden = sys.modules.setdefault(converter, None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    finally:
        if hidden:
            del sys.modules[converter]
