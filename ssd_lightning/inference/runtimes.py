"""Chooses what runs a detector. Each runtime's libraries are imported only if it is chosen, to start quickly."""

import warnings
from collections.abc import Callable

import numpy as np
import torch

from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint
from ssd_lightning.inference.exported import Exported, is_exportable, nms_options, with_nms_defaults
from ssd_lightning.inference.graph_cache import cached_graph
from ssd_lightning.inference.openvino_model import OpenVinoModel
from ssd_lightning.model import NMS
from ssd_lightning.settings import pair
from ssd_lightning.structures import Detections

Runtime = Callable[[np.ndarray], Detections]


def quickest_runtime(opened: Checkpoint | Exported, nms: NMS, device: torch.device, bfloat16: bool) -> Runtime:
    """Returns the quickest runtime for a detector. On a CPU that is OpenVINO, which has only greedy NMS."""
    size = pair(opened.config["data"]["size"])
    if isinstance(opened, Exported):
        opened.check_nms(nms)
        return OpenVinoModel(with_nms_defaults(opened.runtime.model, nms), size, bfloat16)
    if device.type == "cpu" and is_exportable(nms):
        try:
            return OpenVinoModel(_graph(opened, nms), size, bfloat16)
        except _NotExportable as error:
            warnings.warn(f"It runs in torch, which is slower. {error}", stacklevel=3)
        except RuntimeError as error:
            warnings.warn(f"It runs in torch, which is slower, since OpenVINO fails on it: {error}", stacklevel=3)
    from ssd_lightning.inference.network import Network, TorchModel

    return TorchModel(Network(opened), nms, device, bfloat16)


class _NotExportable(Exception):
    """The network can be built, but not exported."""


def _graph(checkpoint: Checkpoint, nms: NMS) -> bytes:
    """Returns the checkpoint's ONNX graph, with the options of this NMS as its defaults."""

    def export() -> bytes:
        from ssd_lightning.inference.export import checked_graph
        from ssd_lightning.inference.network import Network

        network = Network(checkpoint)
        try:
            return checked_graph(network, nms).SerializeToString()
        except UserError as error:
            raise _NotExportable(error) from None

    if checkpoint.foreign_code():  # which may have changed since it was last exported
        return export()
    # Other options need no new export. The same ones spare the import of ONNX too, which is a fifth of the start-up.
    key = checkpoint.network_digest(), nms.class_agnostic
    return cached_graph((key, nms_options(nms)), lambda: with_nms_defaults(cached_graph(key, export), nms))
