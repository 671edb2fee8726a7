"""An exported detector in OpenVINO, which on a CPU takes about half of ONNX Runtime's time."""

import threading
from typing import Any

import numpy as np
import onnx
import torch

from ssd_lightning.inference.exported import as_detections, thresholds
from ssd_lightning.model import NMS
from ssd_lightning.model.greedy import openvino
from ssd_lightning.structures import Detections


class Compiled:
    """For one image at a time, and for these NMS settings."""

    def __init__(self, model: bytes, nms: NMS, size: tuple[int, int], half: bool) -> None:
        proto, settings = onnx.load_from_string(model), thresholds(nms)
        for tensor in proto.graph.initializer:
            if tensor.name in settings:
                tensor.CopyFrom(onnx.numpy_helper.from_array(settings[tensor.name], tensor.name))
        core = openvino().Core()
        graph = core.read_model(proto.SerializeToString())
        graph.reshape({"images": [1, *size, 3]})
        options: dict[str, Any] = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        options |= {"INFERENCE_PRECISION_HINT": "bf16" if half else "f32"}
        self._request, self._turn = core.compile_model(graph, "CPU", options).create_infer_request(), threading.Lock()

    def __call__(self, images: np.ndarray) -> Detections:
        with self._turn:
            return as_detections(self._request.infer([images]))
