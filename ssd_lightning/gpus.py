"""Which of the visible GPUs the installed torch can use. Nothing here creates a CUDA context."""

import os
import re
import warnings
from functools import cache
from typing import NamedTuple

import torch

_BUILDS = "https://pytorch.org/get-started/locally/"


class GPUs(NamedTuple):
    """What `check_gpus` found.

    Attributes:
        usable: The indices of the GPUs that can be used. If there are any, 0 is among them.
        problem: Why the others cannot, and what to do about it. Empty if there are no others.
    """

    usable: tuple[int, ...]
    problem: str = ""


@cache
def check_gpus() -> GPUs:
    # This count comes from NVML, which also answers where the driver is too old for CUDA to start.
    if not torch.cuda.device_count():
        return GPUs(())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch would warn of what is reported below
            torch.cuda.init()
    except RuntimeError as error:
        return GPUs((), _why_cuda_cannot_start(str(error)))
    indices = range(torch.cuda.device_count())
    usable = tuple(index for index in indices if _has_kernels(index))
    if len(usable) == len(indices):
        return GPUs(usable)
    index = min(set(indices) - set(usable))
    major, minor = torch.cuda.get_device_capability(index)
    problem = (
        f"torch {torch.__version__} has no kernels for GPU {index} ({torch.cuda.get_device_name(index)}, compute "
        f"capability {major}.{minor}), only for {', '.join(torch.cuda.get_arch_list())}: "
    )
    oldest = min(capability for _, capability in _architectures())
    problem += f"install a build of torch for {'an older' if (major, minor) < oldest else 'a newer'} CUDA ({_BUILDS})"
    problem += ", or hide that GPU with CUDA_VISIBLE_DEVICES." if usable else "."
    # A run in this process computes on the first GPU.
    return GPUs(usable if 0 in usable else (), problem)


def tolerate_broken_driver() -> None:
    """Lets Lightning work on the CPU of a machine on which CUDA cannot start.

    When it is imported, Lightning tells torch to take any GPU that NVML lists as available. It then reads the random
    state of those GPUs, even for a training on the CPU.
    """
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    warnings.filterwarnings("ignore", "CUDA initialization")


def _why_cuda_cannot_start(error: str) -> str:
    if found := re.search(r"too old \(found version (\d+)\)", error):
        major, minor = divmod(int(found[1]) // 10, 100)
        return (
            f"The NVIDIA driver supports CUDA {major}.{minor}, and torch {torch.__version__} needs CUDA "
            f"{torch.version.cuda}: update the driver, or install a build of torch for CUDA {major} ({_BUILDS})."
        )
    return f"CUDA cannot start ({' '.join(error.split())}): check the NVIDIA driver with nvidia-smi."


def _architectures() -> list[tuple[str, tuple[int, int]]]:
    """Returns the kind ("sm" or "compute") and the compute capability of each set of NVIDIA kernels in this torch."""
    names = (re.match(r"(sm|compute)_(\d+)(\d)", name) for name in torch.cuda.get_arch_list())
    return [(name[1], (int(name[2]), int(name[3]))) for name in names if name]


def _has_kernels(index: int) -> bool:
    """Returns whether torch runs on a GPU. Machine code serves its major version, and PTX any later GPU."""
    device, built = torch.cuda.get_device_capability(index), _architectures()
    if not built:  # ROCm names its architectures otherwise
        return True
    return any(device >= capability and (kind == "compute" or device[0] == capability[0]) for kind, capability in built)
