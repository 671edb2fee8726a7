"""An exported detector in ONNX Runtime, in float32: as it is checked and scored."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from ssd_lightning.model import NMS
from ssd_lightning.runs.checkpoint import Card, Checkpoint, damaged
from ssd_lightning.runs.config import without
from ssd_lightning.structures import Detections

METADATA = "ssd_lightning"


class InRuntime:
    """From bytes, so that a model can name no other file."""

    def __init__(self, model: bytes) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        self.model = model
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self.session.get_outputs()]

    def outputs(self, images: np.ndarray, nms: NMS) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self.session.run(None, {"images": images} | thresholds(nms)), strict=True))

    def __call__(self, images: np.ndarray, nms: NMS) -> Detections:
        return as_detections(self.outputs(images, nms))


@dataclass
class Exported(Card):
    runtime: InRuntime


def open_detector(file: Path, trust: bool = False) -> Checkpoint | Exported:
    if file.suffix.lower() != ".onnx":
        return Checkpoint.load(file, trust)
    try:
        runtime = InRuntime(file.read_bytes())
        described = json.loads(runtime.session.get_modelmeta().custom_metadata_map[METADATA])
        exported = Exported(**without(described, "format"), runtime=runtime)
    except Exception:  # the runtime's errors share no other base
        raise damaged(file) from None
    exported.vet(file, described.get("format"), trust)
    return exported


def as_detections(outputs: Mapping[str, np.ndarray]) -> Detections:
    return Detections(*(torch.from_numpy(outputs[name]) for name in ("boxes", "scores", "labels", "image")))


def thresholds(nms: NMS) -> dict[str, np.ndarray]:
    settings = asdict(nms).items()
    return {f"nms_{key}": np.array([value], np.int64 if type(value) is int else np.float32) for key, value in settings}
