"""The greedy step of NMS, by the quickest kernel for each device."""

import importlib
import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssd_lightning.errors import describe


def greedy(boxes: Tensor, scores: Tensor, iou: float, top: int) -> Tensor:
    """Returns the indices of each image's surviving boxes, [B, top], best first and padded with -1.

    Args:
        boxes: [B, N, 4], float32.
        scores: [B, N], descending. Boxes with a score of 0 do not enter.
    """
    return _with_openvino(boxes, scores, iou, top) if boxes.is_cpu else _on_a_gpu(boxes, scores, iou, top)


def _with_openvino(boxes: Tensor, scores: Tensor, iou: float, top: int) -> Tensor:
    """Runs OpenVINO's kernel, which is vectorised and stops early. torchvision's takes five times as long."""
    beyond = np.nextafter(np.float32(iou), np.float32(2))  # the kernel suppresses at its threshold too
    inputs = [boxes.numpy(), scores.numpy()[:, None], np.array([top], np.int32), np.array([beyond])]
    found = _openvino_kernel().create_infer_request().infer(inputs, share_inputs=True)[0]
    image, _, index = found[found[:, 0] >= 0].T
    kept = np.full((len(boxes), top), -1)
    kept[image, np.arange(len(image)) - np.searchsorted(image, image)] = index
    return torch.from_numpy(kept)


@torch.library.custom_op("ssd_lightning::greedy", mutates_args=())
def _on_a_gpu(boxes: Tensor, scores: Tensor, iou: float, top: int) -> Tensor:
    kernel = cuda_kernel(boxes.device) if boxes.is_cuda else with_torchvision
    return kernel(boxes, scores, iou, top)


@_on_a_gpu.register_fake
def _(boxes: Tensor, scores: Tensor, iou: float, top: int) -> Tensor:
    return boxes.new_empty(len(boxes), top, dtype=torch.long)


def with_torchvision(boxes: Tensor, scores: Tensor, iou: float, top: int) -> Tensor:
    """Runs torchvision's kernel, which works on any GPU but waits for it once for each image."""
    from torchvision.ops import nms

    kept = boxes.new_full((len(boxes), top), -1, dtype=torch.long)
    for image, count in enumerate((scores > 0).sum(dim=1).tolist()):
        survivors = nms(boxes[image, :count], scores[image, :count], iou)[:top]
        kept[image, : len(survivors)] = survivors
    return kept


@cache
def cuda_kernel(device: torch.device) -> Callable[[Tensor, Tensor, float, int], Tensor]:
    """Returns the Triton kernel if it works here, or else torchvision's. It needs a C compiler and Python's headers."""
    generator = torch.Generator().manual_seed(0)
    corners = torch.randint(32, (2, 300, 2), generator=generator).float().to(device)
    trial = torch.cat([corners, corners + 8], dim=2), torch.linspace(1, 0, 300, device=device).repeat(2, 1), 0.45, 100
    try:
        from ssd_lightning.model.greedy_triton import with_triton

        if with_triton(*trial).equal(with_torchvision(*trial)):
            return with_triton
        problem = "it disagrees with torchvision's"
    except Exception as error:  # Triton's errors share no other base
        problem = describe(error)[:200]
    warnings.warn(f"NMS is slower, because its Triton kernel does not work here ({problem}).", stacklevel=1)
    return with_torchvision


@cache
def _openvino_kernel() -> Any:
    core = openvino_core()
    ops = importlib.import_module("openvino.opset13")
    shapes = ([-1, -1, 4], np.float32), ([-1, 1, -1], np.float32), ([1], np.int32), ([1], np.float32)
    inputs = [ops.parameter(*shape) for shape in shapes]
    graph = openvino().Model([ops.non_max_suppression(*inputs, sort_result_descending=False).output(0)], inputs)
    options = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False, "INFERENCE_PRECISION_HINT": "f32"}
    return core.compile_model(graph, "CPU", options)


@cache
def openvino_core() -> Any:
    """Returns the process's one OpenVINO core, which is never freed.

    Each core installs a stack for signal handlers, and restores the previous one when it is freed. Two cores that are
    freed in the order of their creation leave a stack that is gone, and the next signal kills the process.
    """
    return openvino().Core()


def openvino() -> Any:
    """Imports OpenVINO without its model converter, which reports to an analytics service as it is imported."""
    converter = "openvino.tools.ovc"
    hidden = sys.modules.setdefault(converter, None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    finally:
        if hidden:
            del sys.modules[converter]
