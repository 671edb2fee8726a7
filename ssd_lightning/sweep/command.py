"""What a sweep asks of a command that makes run folders."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from rich.console import RenderableType

from ssd_lightning.config import Config, targets
from ssd_lightning.data import Catalog
from ssd_lightning.errors import UserError
from ssd_lightning.report.terminal import metrics_table
from ssd_lightning.runs.folder import Run
from ssd_lightning.runs.provenance import NO_EFFECT, Provenance
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import OPTIONAL_TRAINING_KEYS, REQUIRED_TRAINING_KEYS, Job

T = TypeVar("T")


class Command(ABC):
    """Checks jobs, and names the work that does them.

    Attributes:
        required_keys, optional_keys: The top-level keys of its config.
        work: What a worker does with one of its groups. Unless the command is `in_process`, it is a module's function.
        in_process: Its work is done in the command's own process.
        notes: What the user should know about the data.
    """

    required_keys: ClassVar[tuple[str, ...]] = REQUIRED_TRAINING_KEYS
    optional_keys: ClassVar[tuple[str, ...]] = OPTIONAL_TRAINING_KEYS
    work: ClassVar[Callable[..., None]]
    in_process: ClassVar[bool] = False

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self._done: dict[str, Any] = {}

    @abstractmethod
    def complete(self, config: Config, typed: Collection[str]) -> Config:
        """Returns the whole config, from what Hydra composed. `typed` are the keys and groups that the user set."""

    def check_settings(self, job: Job, machine: Machine) -> None:  # noqa: B027
        """Makes the quick checks, and fills in what the config leaves to the hardware."""

    @abstractmethod
    def check_files(self, job: Job) -> str:
        """Makes the slow checks, which read data and weights. Returns a fingerprint of the data's content."""

    def check(self, jobs: list[Job], machine: Machine) -> None:
        for job in jobs:
            if idle := set(NO_EFFECT) & set(job.swept):
                raise UserError(f"{min(idle)} never changes a result, so it cannot be swept: give it one value.")
            if local := [name for _, name in targets(job.config) if name.startswith("__main__.")]:
                raise UserError(f"Workers cannot import {local[0]} from a script or notebook: move it to its own file.")
            for key in ("root", "images", "annotations"):
                if isinstance(path := job.config["data"].get(key), str | int | float):
                    job.config["data"][key] = absolute(path)
            self.check_settings(job, machine)
        for job in jobs:
            job.provenance = self._provenance(job.config, self.check_files(job))
            job.identity = job.provenance.identity(job.config)

    def summary(self, run: Run) -> list[RenderableType]:
        """Returns what to print of a single run's results."""
        return [metrics_table(run)]

    def conclude(self) -> list[str]:
        """Does what is left once all its runs have ended and been reported on. Returns lines to print."""
        return []

    def _provenance(self, config: Config, data: str) -> Provenance:
        key = "provenance", data, config.get("checkpoint"), list(targets(config))
        return self._cached(lambda: Provenance.of(config, data, self.work.__module__), *key)

    def _cached(self, make: Callable[[], T], *key: Any) -> T:
        """Returns `make()`, called once for each key. Most jobs of a sweep have the same data, backbone and trainer."""
        name = json.dumps(key)
        if name not in self._done:
            self._done[name] = make()
        return self._done[name]

    def _fingerprint(self, catalog: Catalog, *splits: str) -> str:
        """Returns the fingerprint of these splits, and keeps the catalog's notes for the user."""
        fingerprint = catalog.fingerprint(*splits)
        self.notes |= dict.fromkeys(catalog.notes())
        return fingerprint


def absolute(path: object) -> str:
    return os.path.realpath(Path(str(path)).expanduser())
