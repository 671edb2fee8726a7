"""Random streams that do not depend on what else is running."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_CPU = torch.device("cpu")


@contextmanager
def seeded(*keys: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seeds torch's random numbers from `keys` for the block, and then restores them as if nothing was drawn."""
    seed = seed_from(*keys)
    others = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        if others:
            torch.get_device_module(device).manual_seed(seed)
        yield


def seed_from(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Takes a CUDA device's random numbers from `generator` for the block. A CUDA graph cannot record seeding."""
    default = torch.cuda.default_generators[generator.device.index]
    before = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(before)
