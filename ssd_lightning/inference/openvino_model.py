"""Running an exported detector in OpenVINO, which on a CPU takes about half of ONNX Runtime's time."""

import threading
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ssd_lightning.inference.exported import as_detections
from ssd_lightning.model.greedy import openvino_core
from ssd_lightning.structures import Detections, joined

_MOST_STREAMS = 4  # each holds activations of its own


class OpenVinoModel:
    """Runs an exported detector with the defaults of its NMS options compiled in.

    One image gets all the cores. Those of a batch get a core each, which spares the cores from waiting for each other.
    """

    def __init__(self, model: bytes, size: tuple[int, int], bfloat16: bool) -> None:
        self._model = model
        self._size = size
        self._threads = torch.get_num_threads()
        self._precision = "bf16" if bfloat16 else "f32"
        self._request = self._compiled(streams=1).create_infer_request()
        self._lock = threading.Lock()

    def __call__(self, images: np.ndarray) -> Detections:
        with self._lock:
            if len(images) == 1 or self._threads == 1:
                outputs = [self._request.infer([image[None]]) for image in images]
            else:
                outputs = self._in_parallel(images)
        return joined([as_detections(each) for each in outputs], [1] * len(images))

    def _in_parallel(self, images: np.ndarray) -> list[Any]:
        requests = self._parallel_requests
        while len(requests) < len(images):
            requests.append(requests[0].get_compiled_model().create_infer_request())
        for request, image in zip(requests, images, strict=False):
            request.start_async([image[None]])
        for request in requests[: len(images)]:
            request.wait()
        return [request.results for request in requests[: len(images)]]

    @cached_property
    def _parallel_requests(self) -> list[Any]:
        return [self._compiled(streams=min(self._threads, _MOST_STREAMS)).create_infer_request()]

    def _compiled(self, streams: int) -> Any:
        core = openvino_core()
        graph = core.read_model(self._model)
        graph.reshape({"images": [1, *self._size, 3]})
        options = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": self._threads, "ENABLE_CPU_PINNING": False}
        return core.compile_model(graph, "CPU", options | {"INFERENCE_PRECISION_HINT": self._precision})
