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
from ssd_lightning.runs.config import Config, is_ours, target_of, targets, without

_PACKAGE = Path(__file__).parents[1]
NO_EFFECT = ("logger", "data.workers", "data.cache_gb", "data.download", "data.archives")  # on a result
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


# At import, so that it stands for the code that is running even if the files change later.
_SOURCE = digest([file_digest(path) for path in sorted(_PACKAGE.rglob("*.py"))])


def identity(config: Config, files: str) -> str:
    """Stands for all that decides a result: the settings, a fingerprint of the `files` that they name, this
    package's source, and the modules of the config's other `_target_`s."""
    config = without(config, *NO_EFFECT)
    found = [target_of({"_target_": name}, key) for key, name in targets(config)]
    modules = {getattr(inspect.getmodule(target), "__file__", None) for target in found if not is_ours(target)}
    return digest(config, files, _SOURCE, sorted(file_digest(Path(module)) for module in modules if module))


@cache
def environment() -> dict[str, Any]:
    return {
        "commit": _commit(),
        "source": _SOURCE,
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in _LIBRARIES},
        "system": platform.platform(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }


def _commit() -> str | None:
    """The checkout's, where the package runs from one."""
    if not (_PACKAGE.parent / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=_PACKAGE, capture_output=True, text=True).stdout.strip() or None
