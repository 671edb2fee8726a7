"""What runs a plan's groups."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from ssd_lightning.runs.config import Config
from ssd_lightning.runs.folder import Group
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.worker import Work


class Executor(ABC):
    """Attributes:
    group_size: The most trainings in a group, which bounds a worker's memory.
    """

    group_size: int
    machine: Machine

    @abstractmethod
    def slots(self, config: Config) -> int:
        """How many groups with this config run at once."""

    @abstractmethod
    def run(self, work: Work, groups: Sequence[Group], out: Path) -> None:
        """Returns when no run of these groups is pending any more."""


def retry_or_fail(group: Group, out: Path, error: str, out_of_memory: bool) -> list[Group]:
    """The halves to try in place of a group that ran out of memory. After any other error, its runs have failed."""
    trainings = [runs for runs in Group.read(group.folder).trainings if any(run.status == "pending" for run in runs)]
    if not out_of_memory or len(trainings) < 2:
        group.fail(f"{error} Memory may have run out: lower data.batch_size." if out_of_memory else error)
        return []
    halves = [Group.new(out, trainings[start::2]) for start in (0, 1)]
    for half in halves:
        half.save()
    return halves
