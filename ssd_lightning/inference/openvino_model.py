"""Running an exported detector in OpenVINO, which on a CPU takes about half of ONNX Runtime's time."""

import threading
from typing import Any

import numpy as np
import onnx
import torch

from ssd_lightning.inference.exported import as_detections, nms_inputs
from ssd_lightning.model import NMS
from ssd_lightning.model.greedy import openvino
from ssd_lightning.structures import Detections


class OpenVinoModel:
    """Runs an exported detector on one image at a time, with the options of `nms` compiled in."""

    def __init__(self, model: bytes, nms: NMS, size: tuple[int, int], bfloat16: bool) -> None:
        proto = onnx.load_from_string(model)
        constants = nms_inputs(nms)
        for tensor in proto.graph.initializer:
            if tensor.name in constants:
                tensor.CopyFrom(onnx.numpy_helper.from_array(constants[tensor.name], tensor.name))
        core = openvino().Core()
        graph = core.read_model(proto.SerializeToString())
        graph.reshape({"images": [1, *size, 3]})
        options: dict[str, Any] = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        options |= {"INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32"}
        self._request = core.compile_model(graph, "CPU", options).create_infer_request()
        self._lock = threading.Lock()

    def __call__(self, images: np.ndarray) -> Detections:
        with self._lock:
            return as_detections(self._request.infer([images]))
