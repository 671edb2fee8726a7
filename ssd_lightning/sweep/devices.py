"""What a sweep has to run on."""

import os
from dataclasses import dataclass

import torch

from ssd_lightning.errors import UserError
from ssd_lightning.runs.config import Config
from ssd_lightning.sweep.plan import visible_gpus
from ssd_lightning.training.hardware import best_accelerator, best_precision

_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


@dataclass(frozen=True)
class Machine:
    """The devices that are there.

    Attributes:
        accelerator: What `trainer.accelerator=auto` stands for.
        gpus: Their names for CUDA_VISIBLE_DEVICES.
        remote: It is a cluster, whose devices cannot be seen from here.
    """

    accelerator: str
    gpus: tuple[str, ...] = ()
    remote: bool = False

    @classmethod
    def local(cls) -> "Machine":
        gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count())
        return cls(best_accelerator(), tuple(gpus))

    def settle(self, trainer: Config) -> Config:
        """The `trainer` settings with no "auto" left, so that all the runs of a sweep get the same."""
        accelerator, devices = trainer.get("accelerator", "auto"), trainer.get("devices", 1)
        if accelerator == "auto":
            accelerator = self.accelerator
        elif accelerator == "gpu":
            accelerator = "mps" if self.accelerator == "mps" else "cuda"
        if accelerator not in ("cpu", "cuda" if self.remote else self.accelerator):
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
