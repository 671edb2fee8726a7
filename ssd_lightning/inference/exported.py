"""Opening an exported detector, and running it in ONNX Runtime in float32, where it is checked and scored."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssd_lightning.config import build, without
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint, ModelMetadata, damaged_error
from ssd_lightning.inference.metadata import read_description
from ssd_lightning.model import NMS
from ssd_lightning.structures import Detections


class OnnxRuntimeModel:
    """Runs an exported detector in ONNX Runtime. It takes the model as bytes, so that it can name no other file."""

    def __init__(self, model: bytes) -> None:
        import onnxruntime  # a checkpoint on a GPU needs none of it

        onnxruntime.disable_telemetry_events()  # for a program that imported it before this package
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        self.model = model
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self.session.get_outputs()]

    def outputs(self, images: np.ndarray, nms: NMS) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self.session.run(None, {"images": images} | nms_inputs(nms)), strict=True))

    def __call__(self, images: np.ndarray, nms: NMS) -> Detections:
        return as_detections(self.outputs(images, nms))


@dataclass
class Exported(ModelMetadata):
    """An opened ONNX file."""

    runtime: OnnxRuntimeModel

    def check_nms(self, nms: NMS) -> None:
        """Raises a `UserError` unless the file's graph runs the algorithm of this NMS."""
        nms_options(nms)
        if nms.class_agnostic != build(self.config["nms"], "nms").class_agnostic:
            choice = "agnostic" if nms.class_agnostic else "greedy"
            raise UserError(
                f"This ONNX file was exported with another NMS: use its checkpoint, or export that with nms={choice}."
            )


def open_detector(file: Path, trust: bool = False) -> Checkpoint | Exported:
    """Opens a checkpoint or an ONNX file, by its suffix."""
    if file.suffix.lower() != ".onnx":
        return Checkpoint.load(file, trust)
    try:
        runtime = OnnxRuntimeModel(file.read_bytes())
        described = read_description(runtime.model, runtime.session.get_modelmeta().custom_metadata_map)
        exported = Exported(**without(described, "format"), runtime=runtime)
    except Exception:  # the runtime's errors share no other base
        raise damaged_error(file) from None
    exported.validate(file, described.get("format"), trust)
    return exported


def as_detections(outputs: Mapping[str, np.ndarray]) -> Detections:
    """Returns the outputs of an exported graph as `Detections`."""
    return Detections(*(torch.from_numpy(outputs[name]) for name in ("boxes", "scores", "labels", "image")))


def nms_options(nms: NMS) -> dict[str, Any]:
    """Returns the options of NMS that an exported graph takes. Raises a `UserError` if it is not greedy NMS."""
    if not is_exportable(nms):
        raise UserError(
            f"An ONNX file holds only the standard NMS, and {type(nms).__name__} has an algorithm of its own: "
            "use the checkpoint, or add nms=greedy."
        )
    return {"iou": nms.iou, "score": nms.score, "candidates": nms.candidates, "top": nms.top}


def is_exportable(nms: object) -> bool:
    """Returns whether it runs greedy NMS, which is the only algorithm that the graph holds."""
    return isinstance(nms, NMS) and nms.is_standard


def nms_inputs(nms: NMS) -> dict[str, np.ndarray]:
    """Returns the graph's inputs for the options of this NMS."""
    options = nms_options(nms).items()
    return {f"nms_{key}": np.array([value], np.int64 if type(value) is int else np.float32) for key, value in options}


def with_nms_defaults(model: bytes, nms: NMS) -> bytes:
    """Returns the graph with the options of this NMS as the defaults of its inputs."""
    import onnx

    proto = onnx.load_from_string(model)
    defaults = nms_inputs(nms)
    for tensor in proto.graph.initializer:
        if tensor.name in defaults:
            tensor.CopyFrom(onnx.numpy_helper.from_array(defaults[tensor.name], tensor.name))
    return proto.SerializeToString()
