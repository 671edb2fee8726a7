"""Leaving mixed precision, for the arithmetic that it would spoil."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Returns a context in which autocast is off on the tensor's device."""
    return nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)
