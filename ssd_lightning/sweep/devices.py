"""What a sweep has to run on."""

import os
from functools import cached_property

import torch

from ssd_lightning.config import Config
from ssd_lightning.errors import UserError
from ssd_lightning.gpus import check_gpus
from ssd_lightning.hardware import best_accelerator, best_precision

_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


class Machine:
    """The devices that are there.

    Attributes:
        accelerator: What `trainer.accelerator=auto` stands for.
        gpus: The names of the usable GPUs, for CUDA_VISIBLE_DEVICES.
        remote: It is a cluster, whose devices cannot be seen from here.
    """

    def __init__(self, accelerator: str, gpus: tuple[str, ...] = (), remote: bool = False) -> None:
        self.accelerator, self.gpus, self.remote = accelerator, gpus, remote

    @staticmethod
    def local() -> "Machine":
        return _ThisMachine()

    def resolve_auto(self, trainer: Config) -> Config:
        """Returns the `trainer` config with the devices and precision in place of "auto", the same for every run."""
        accelerator, devices = trainer.get("accelerator", "auto"), trainer.get("devices", 1)
        if accelerator in ("gpu", "cuda") and not self.remote and not self.gpus:
            require_working_gpu()
        if accelerator == "auto":
            accelerator = self.accelerator
        elif accelerator == "gpu":
            accelerator = "mps" if self.accelerator == "mps" else "cuda"
        if accelerator != "cpu" and accelerator != ("cuda" if self.remote else self.accelerator):
            raise UserError(f"trainer.accelerator={accelerator} is not available here: use auto or cpu.")
        counted = accelerator == "cuda" and not self.remote
        if devices in ("auto", -1):
            devices = len(self.gpus) if counted else 1
        if type(devices) is not int or devices < 1:
            raise UserError(
                f"trainer.devices should be a count, not {devices!r}: choose GPUs with CUDA_VISIBLE_DEVICES."
            )
        if counted and devices > len(self.gpus):
            raise UserError(
                f"trainer.devices={devices} is more than the {len(self.gpus)} GPUs that are visible: lower it."
            )
        nodes = trainer.get("num_nodes", 1)
        if type(nodes) is not int or nodes < 1 or (nodes > 1 and not self.remote):
            raise UserError(f"trainer.num_nodes={nodes} cannot run here: use 1, or add hydra/launcher=slurm.")
        precision = str(trainer.get("precision", "auto"))
        if precision == "auto":
            precision = "bf16-mixed" if accelerator == "cuda" and self.remote else best_precision(accelerator)
        precision = _PRECISIONS.get(precision, precision)
        if precision not in _PRECISIONS.values():
            raise UserError(f"trainer.precision should be auto, 32-true, bf16-mixed or 16-mixed, not {precision}.")
        return trainer | {"accelerator": accelerator, "devices": devices, "precision": precision}


class _ThisMachine(Machine):
    """It looks at the GPUs only when asked about them, so work on the CPU never depends on their driver."""

    def __init__(self) -> None:
        self.remote = False

    @cached_property
    def accelerator(self) -> str:  # type: ignore[override]
        return best_accelerator()

    @cached_property
    def gpus(self) -> tuple[str, ...]:  # type: ignore[override]
        usable = check_gpus().usable
        names = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count())
        return tuple(names[index] for index in usable)


def require_working_gpu() -> None:
    """Raises if this machine has GPUs and torch can use none of them."""
    usable, problem = check_gpus()
    if problem and not usable:
        raise UserError(f"{problem} To use the CPU, set trainer.accelerator=cpu.")


def available_cores() -> int:
    """Returns how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus(setting: str | None, count: int) -> list[str]:
    """Returns each visible GPU's name for a worker's CUDA_VISIBLE_DEVICES, given the user's value of it."""
    return [name.strip() for name in setting.split(",")][:count] if setting else [str(index) for index in range(count)]
