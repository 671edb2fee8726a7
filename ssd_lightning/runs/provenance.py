"""What code and machine a result came from."""

import inspect
import platform
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ssd_lightning.files import digest, file_digest
from ssd_lightning.runs.config import Config, is_ours, target_of, targets

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (
    "ssd-lightning",
    "torch",
    "torchvision",
    "pytorch-lightning",
    "timm",
    "albumentations",
    "hotcoco",
    "numpy",
)


def code_digest(config: Config) -> str:
    """Of this package's source, and of the files that define the config's other `_target_`s."""
    found = [target_of({"_target_": name}, key) for key, name in targets(config).items()]
    files = {getattr(inspect.getmodule(target), "__file__", None) for target in found if not is_ours(target)}
    return digest(_own_digest(), sorted(file_digest(Path(file)) for file in files if file))


def environment() -> dict[str, Any]:
    return {
        "commit": _commit(),
        "source": _own_digest(),
        "python": platform.python_version(),
        "libraries": _versions(),
        "system": platform.platform(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


@cache
def _own_digest() -> str:
    return digest([file_digest(path) for path in sorted(_PACKAGE.rglob("*.py"))])


@cache
def _commit() -> str | None:
    """The checkout's, where the package runs from one."""
    if not (_PACKAGE.parent / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=_PACKAGE, capture_output=True, text=True).stdout.strip() or None
