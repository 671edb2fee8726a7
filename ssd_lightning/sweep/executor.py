"""What runs a plan's groups."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from ssd_lightning.config import Config
from ssd_lightning.runs.folder import Group
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.worker import Failure, Work


class Executor(ABC):
    """Runs groups somewhere.

    Attributes:
        group_size: The most trainings in a group, which bounds a worker's memory.
    """

    group_size: int
    machine: Machine

    @abstractmethod
    def slots(self, config: Config) -> int:
        """Returns how many groups with this config keep every device busy. A plan splits groups to have as many."""

    def at_once(self, config: Config) -> int:
        """Returns how many groups with this config can run at once."""
        return self.slots(config)

    @abstractmethod
    def run(self, work: Work, groups: Sequence[Group], out: Path) -> None:
        """Returns when no run of these groups is pending any more."""


def retry_or_fail(group: Group, out: Path, failure: Failure) -> list[Group]:
    """Returns the two halves to try in place of a failed group, or else marks its runs as failed."""
    group = Group.read(group.folder)
    trainings = [waiting for runs in group.trainings if (waiting := group.waiting(runs))]
    if not failure.divisible or len(trainings) < 2:
        group.fail(failure.error)
        return []
    halves = [Group.new(out, trainings[start::2]) for start in (0, 1)]
    for half in halves:
        half.save()
    return halves
