"""The precision, memory format and allocation that suit a machine."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's malloc.h


def best_accelerator() -> str:
    return "cuda" if torch.cuda.device_count() else "mps" if torch.backends.mps.is_available() else "cpu"


def best_precision(accelerator: str) -> str:
    """bfloat16 where the hardware has instructions for it: emulated, it is slower than float32.

    Never float16, whose loss scaler would keep a sweep's variants from training together.
    """
    if accelerator == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if native else "32-true"


def best_memory_format(accelerator: str, precision: str) -> torch.memory_format:
    """channels_last pays on a CPU, and on a GPU's tensor cores."""
    pays = accelerator == "cpu" or (accelerator == "cuda" and precision.endswith("mixed"))
    return torch.channels_last if pays else torch.contiguous_format


def keep_freed_memory(unlimited: bool = False) -> None:
    """glibc gives freed tensors back to the system, which then faults in every page of the next step's anew.

    This keeps up to 1 GB, or all: a training step frees several.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1 if unlimited else 2**30)
        mallopt(_M_MMAP_MAX, 0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
