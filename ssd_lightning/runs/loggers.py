"""The choices of the `logger` group, but for W&B's. Each run has a logger of its own."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ssd_lightning.errors import UserError
from ssd_lightning.runs.folder import Metrics, Run, Status

if TYPE_CHECKING:  # which imports torchmetrics, and reports do without that
    from ssd_lightning.evaluation.examples import Picture


@dataclass
class RunResult:
    """How a run ended. One that did not finish has no metrics or pictures."""

    status: Status
    metrics: Metrics
    pictures: Sequence["Picture"]
    classes: Sequence[str]


@dataclass
class Summary:
    """A sweep's report.

    Attributes:
        id: The same each time that the sweep is summed up.
        plots: Plotly's figures, by name.
        keys: The columns of `rows` in which the variants' settings differ.
    """

    folder: Path
    id: str
    conclusion: Sequence[str]
    rows: Sequence[Mapping[str, Any]]
    plots: Mapping[str, Mapping[str, Any]]
    keys: Sequence[str]
    monitor: str


class Logger:
    """Logs nowhere: every run folder has its `history.csv` and `metrics.json` anyway.

    `update` and `finish` get the whole history, a row for each epoch, so that a logger can catch up after a resume.

    Attributes:
        images: How many pictures of validation images it wants in its run's result.
        stop_requested: The user has asked, through the logger's service, for its run to stop. Any thread may set it.
    """

    images = 0
    stop_requested = False

    def check(self) -> None:
        """Raises a `UserError` if its service refuses the user. Called in the command's process, with no run."""

    def start(self, run: Run) -> None:
        """Is called before the run trains or resumes."""

    def update(self, run: Run, history: Sequence[Metrics]) -> None:
        """Is called after each epoch, once its checkpoint is on the disk."""

    def finish(self, run: Run, history: Sequence[Metrics], result: RunResult) -> None:
        """Is called when the run has ended. Another logger gets `start` and this again when it is scored on test."""

    def close(self) -> None:
        """Is called last. Unless `finish` came first, an error or an interrupt has cut the run short."""

    def conclude(self, summary: Summary) -> None:
        """Is called when the sweep has ended, in the command's own process, on a logger that has no run."""


class TensorBoardLogger(Logger):
    """Writes event files to `tensorboard/` in the run's folder."""

    def __init__(self) -> None:
        if find_spec("tensorboard") is None:
            raise UserError("logger=tensorboard needs TensorBoard: run 'pip install tensorboard'.")
        self._writer: Any = None
        self._written = 0

    def update(self, run: Run, history: Sequence[Metrics]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None:
            for stale in run.folder.glob("tensorboard/events.*"):
                stale.unlink()
            self._writer = SummaryWriter(run.folder / "tensorboard")
        for row in history[self._written :]:
            self._write(row, row["epoch"])
        self._written = len(history)

    def finish(self, run: Run, history: Sequence[Metrics], result: RunResult) -> None:
        self.update(run, history)
        self._write({f"best/{name}": value for name, value in result.metrics.items()}, result.metrics.get("epoch", 0))
        self._writer.close()

    def _write(self, metrics: Mapping[str, float], epoch: float) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, int(epoch))
        self._writer.flush()


def axis_name(key: str) -> str:
    """Returns a swept key's name in the entry `swept` of W&B's config. A panel would take a dot in it for nesting."""
    return key.replace(".", "_")


def sync_command(out: Path) -> str | None:
    """Returns the shell command that uploads the offline W&B runs below `out`, if there are any."""
    patterns = [pattern for pattern in ("wandb/offline-run-*", "*/wandb/offline-run-*") if any(out.glob(pattern))]
    return " ".join(["wandb sync", *(f"{shlex.quote(str(out))}/{each}" for each in patterns)]) if patterns else None
