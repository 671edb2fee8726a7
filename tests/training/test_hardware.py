"""GPUs are mocked where torch would ask the driver."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ssd_lightning import Detector, UserError, hardware
from ssd_lightning.gpus import check_gpus
from ssd_lightning.hardware import is_out_of_memory
from ssd_lightning.sweep.devices import Machine
from tests.helpers import TINY, table

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver by..."
CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
V100, T4, A100, L4 = ("Tesla V100", 7, 0), ("Tesla T4", 7, 5), ("A100", 8, 0), ("L4", 8, 9)
RTX_5090 = ("RTX 5090", 12, 0)

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a build of torch for CUDA")


@pytest.fixture
def gpus(monkeypatch):
    """Gives this process these GPUs. Returns a list that grows whenever CUDA is started."""

    def install(*devices, error=None, built_for=CUDA_13):
        starts = []

        def start():
            starts.append(True)
            if error:
                raise RuntimeError(error)

        def properties(device=None):
            start()
            name, major, minor = devices[device or 0]
            return SimpleNamespace(name=name, major=major, minor=minor)

        monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as importing Lightning does
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0 if error else len(devices))
        monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: built_for)
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0)
        monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: len(devices))
        monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
        monkeypatch.setattr(torch.cuda, "_lazy_init", start)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        return starts

    def forget():
        check_gpus.cache_clear()
        hardware._warn_once.cache_clear()

    forget()
    yield install
    forget()


@pytest.mark.parametrize(
    ("device", "error", "said"),
    [
        (
            A100,
            OLD_DRIVER,
            r"driver supports CUDA 12\.2, .* update the driver, or install .* torch for CUDA 12",
        ),
        (V100, None, r"no kernels for GPU 0 \(Tesla V100, compute capability 7\.0\).* for an older CUDA"),
        (A100, "CUDA unknown error", r"CUDA cannot start \(CUDA unknown error\)"),
    ],
    ids=["old-driver", "v100", "broken-driver"],
)
def test_a_gpu_that_cannot_work_is_explained_and_the_cpu_is_used(gpus, caplog, device, error, said):
    starts = gpus(device, error=error)
    assert Machine.local().resolve_auto({"accelerator": "cpu"})["accelerator"] == "cpu"
    assert not starts
    assert not caplog.messages
    with pytest.raises(UserError, match=said):
        Machine.local().resolve_auto({"accelerator": "gpu"})
    assert [Machine.local().resolve_auto({})["accelerator"] for _ in range(2)] == ["cpu"] * 2
    assert caplog.messages == [f"{check_gpus().problem} Until then, the CPU is used."]


@pytest.mark.parametrize(
    ("devices", "built_for", "usable"),
    [
        ((T4, A100, L4, RTX_5090), CUDA_13, ("0", "1", "2", "3")),
        ((A100, V100, A100), CUDA_13, ("0", "2")),
        ((V100, A100), CUDA_13, ()),
        ((V100,), "sm_50 sm_70 sm_90a", ("0",)),
        ((RTX_5090,), "sm_50 sm_70 sm_90", ()),
        ((RTX_5090,), "sm_90 compute_90", ("0",)),
        ((("MI300X", 9, 4),), "gfx90a gfx942", ("0",)),
    ],
)
def test_a_sweep_uses_the_gpus_that_torch_has_kernels_for(gpus, devices, built_for, usable):
    gpus(*devices, built_for=built_for)
    assert Machine.local().gpus == usable
    assert bool(check_gpus().problem) == (len(usable) < len(devices))


def test_a_training_and_its_detector_run_on_the_cpu_beside_an_old_driver(gpus, ssd, caplog):
    gpus(A100, error=OLD_DRIVER)
    ssd("train", *TINY, "trainer.accelerator=cpu", "out=o")
    assert len(table("o/history.csv")) == 2
    assert len(Detector("o", score=0, top=3)(np.zeros((64, 64, 3), np.uint8)).boxes) == 3
    assert "update the driver" in caplog.text
    with pytest.raises(UserError, match="update the driver"):
        Detector("o", device="cuda")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("MPS backend out of memory (MPS allocated: 17.9 GiB, other allocations: 1 MiB, max allowed: 18 GiB)", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000000 bytes", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_each_librarys_way_of_running_out_of_memory_is_known(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected
