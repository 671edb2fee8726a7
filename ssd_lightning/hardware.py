"""The precision, memory format and allocation that suit a machine."""

import ctypes
import logging
import platform
import re
from functools import cache

import torch

from ssd_lightning.gpus import check_gpus

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's malloc.h

# Only torch's caching allocator raises OutOfMemoryError. The libraries beneath it give a RuntimeError.
_OUT_OF_MEMORY = re.compile(
    "can't allocate memory"  # the CPU's allocator
    "|out of memory"  # the CUDA runtime and driver, NCCL, HIP and MPS
    "|_ALLOC(ATION)?_FAILED"  # cuBLAS, cuDNN and cuSOLVER
)


def best_accelerator() -> str:
    """Returns the quickest kind of device that works. If there is a GPU that does not, it logs why."""
    usable, problem = check_gpus()
    if problem:
        _warn_once(f"{problem} Until then, {'that GPU is left out' if usable else 'the CPU is used'}.")
    return "cuda" if usable else "mps" if torch.backends.mps.is_available() else "cpu"


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def best_precision(accelerator: str) -> str:
    """Returns bfloat16 where the hardware has instructions for it. Emulated, it is slower than float32.

    Never float16, whose loss scaler would keep a sweep's variants from training together.
    """
    if accelerator == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if native else "32-true"


def best_memory_format(accelerator: str, precision: str) -> torch.memory_format:
    """Returns channels_last where it is faster: on a CPU, and on a GPU's tensor cores."""
    pays = accelerator == "cpu" or (accelerator == "cuda" and precision.endswith("mixed"))
    return torch.channels_last if pays else torch.contiguous_format


def keep_freed_memory(unlimited: bool = False) -> None:
    """Tells glibc to keep freed memory for the life of the process, which spares each step its page faults.

    This keeps up to 1 GB, or all: a training step frees several.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1 if unlimited else 2**30)
        mallopt(_M_MMAP_MAX, 0)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether the error, or one that caused it, says that the host or a device has run out of memory."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
