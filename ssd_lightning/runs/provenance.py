"""What a result came from: its settings, data, code and machine."""

import inspect
import platform
import subprocess
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ssd_lightning.config import Config, target_of, targets, without
from ssd_lightning.files import digest, file_digest
from ssd_lightning.runs.source import PACKAGE, code_digests, package_digest

# These settings never change a result.
NO_EFFECT = ("logger", "trust", "cuda_graphs", "data.workers", "data.cache_gb", "data.download", "data.archives")
# These name files, which are identified by their content, wherever they are. By the field of `Provenance` that has it.
PATHS = {
    "data": ("data.root", "data.images", "data.annotations", "detections", "teacher", "unlabelled"),
    "checkpoint": ("checkpoint",),
}
PATH_KEYS = tuple(key for keys in PATHS.values() for key in keys)

_ROOT = Path(__file__).parents[1]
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


@dataclass
class Provenance:
    """All that decides a run's result besides its settings. A field is empty where that is unknown or does not apply.

    Attributes:
        data: A digest of the labels and images that the run reads.
        checkpoint: A digest of the checkpoint that it starts from or scores.
        code: A digest of each module that can change its result, by name.
    """

    data: str = ""
    checkpoint: str = ""
    code: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Config, data: str, work: str) -> "Provenance":
        """Returns a run's provenance. `data` is the data's fingerprint, and `work` names the command's module."""
        named = (target_of({"_target_": name}, key) for key, name in targets(without(config, *NO_EFFECT)))
        modules = [module.__name__ for module in map(inspect.getmodule, named) if module]
        path = config.get("checkpoint")
        checkpoint = _checkpoint_digest(path, Path(path).stat().st_ctime_ns) if path else ""
        return cls(data[:12], checkpoint, code_digests([PACKAGE, work, *modules]))

    def identity(self, config: Config) -> str:
        """Returns a name that two runs share if they have the same settings, data, checkpoint and code."""
        return digest(settings_digest(config), self.data, self.checkpoint, self.code)

    def changed_files(self, other: "Provenance") -> list[str]:
        """Returns those of "data" and "checkpoint" that are known to differ."""
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in PATHS}
        return [name for name, (ours, theirs) in pairs.items() if ours and theirs and ours != theirs]

    def changed_modules(self, other: "Provenance") -> list[str]:
        """Returns the modules that both runs use, in different versions."""
        return [module for module, ours in self.code.items() if other.code.get(module, ours) != ours]


def identity(config: Config, data: str, work: str) -> str:
    """Returns the identity that a run with this config would get now. The arguments are those of `Provenance.of`."""
    return Provenance.of(config, data, work).identity(config)


def settings_digest(config: Config) -> str:
    """Returns a digest of the settings that can change a result, without the paths of files."""
    return digest(_sorted_arguments(without(config, *NO_EFFECT, *PATH_KEYS), True))


def _sorted_arguments(node: Any, is_top: bool = False) -> Any:
    """Sorts constructors' arguments, whose order means nothing. A plain dict keeps its order: it can list steps."""
    if not isinstance(node, dict):
        return node
    names = sorted(node, key=str) if is_top or "_target_" in node else node
    return {name: _sorted_arguments(node[name]) for name in names}


@lru_cache(maxsize=256)
def _checkpoint_digest(path: str, changed_at: int) -> str:
    return file_digest(Path(path))[:12]


@cache
def environment(accelerator: str = "cpu") -> dict[str, Any]:
    """Describes the software and the machine of a run on this accelerator.

    Only a run on CUDA names the GPUs. Asking for a name starts CUDA, which takes memory, and which fails where the
    driver is too old for torch.
    """
    import torch

    gpus = range(torch.cuda.device_count() if accelerator == "cuda" and torch.cuda.is_available() else 0)
    return {
        "commit": _commit(),
        "source": package_digest(),
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in _LIBRARIES},
        "system": platform.platform(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
    }


def _commit() -> str | None:
    """Returns the git commit, if the package runs from a checkout."""
    if not (_ROOT.parent / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=_ROOT, capture_output=True, text=True).stdout.strip() or None
