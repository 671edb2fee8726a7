"""An exported detector in ONNX Runtime, in float32: as it is checked and scored."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssd_lightning.config import without
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint, ModelMetadata, damaged
from ssd_lightning.inference.metadata import read_description
from ssd_lightning.model import NMS
from ssd_lightning.structures import Detections


class InRuntime:
    """From bytes, so that a model can name no other file."""

    def __init__(self, model: bytes) -> None:
        import onnxruntime  # a checkpoint on a GPU needs none of it

        onnxruntime.disable_telemetry_events()  # for a program that imported it before this package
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
class Exported(ModelMetadata):
    runtime: InRuntime


def open_detector(file: Path, trust: bool = False) -> Checkpoint | Exported:
    if file.suffix.lower() != ".onnx":
        return Checkpoint.load(file, trust)
    try:
        runtime = InRuntime(file.read_bytes())
        described = read_description(runtime.model, runtime.session.get_modelmeta().custom_metadata_map)
        exported = Exported(**without(described, "format"), runtime=runtime)
    except Exception:  # the runtime's errors share no other base
        raise damaged(file) from None
    exported.vet(file, described.get("format"), trust)
    return exported


def as_detections(outputs: Mapping[str, np.ndarray]) -> Detections:
    return Detections(*(torch.from_numpy(outputs[name]) for name in ("boxes", "scores", "labels", "image")))


def is_standard(nms: object) -> bool:
    """Returns whether it runs the algorithm of `NMS`, which is the only one that the graph holds."""
    return type(nms).__call__ is NMS.__call__


def nms_settings(nms: NMS) -> dict[str, Any]:
    """Returns the settings that an exported graph takes. Raises a `UserError` for a user's own algorithm."""
    if not is_standard(nms):
        raise UserError(
            f"An ONNX file holds only the standard NMS, and {type(nms).__name__} has an algorithm of its own: "
            "use the checkpoint, or add nms._target_=ssd_lightning.model.NMS."
        )
    return {"iou": nms.iou, "score": nms.score, "candidates": nms.candidates, "top": nms.top}


def thresholds(nms: NMS) -> dict[str, np.ndarray]:
    """Returns the graph's inputs for these settings."""
    settings = nms_settings(nms).items()
    return {f"nms_{key}": np.array([value], np.int64 if type(value) is int else np.float32) for key, value in settings}
