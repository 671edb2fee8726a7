"""These tests need a CUDA GPU, and no network or data. `SSD_TEST_DEVICE=cpu` rehearses those that can do without."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    name = os.environ.get("SSD_TEST_DEVICE", "cuda")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return name


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("needs a CUDA GPU")
    return device
