"""A variant is the runs that differ only in their seed."""

import json
import math
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ssd_lightning.config import Config, label
from ssd_lightning.files import read_json
from ssd_lightning.runs.folder import Metrics, Run, read_csv

if TYPE_CHECKING:
    from ssd_lightning.evaluation.artifacts import Evaluation

_LONGEST_LEGEND = 48  # characters


@dataclass(eq=False)
class Variant:
    """One row of a report.

    Attributes:
        facts: All that decides its results but for the seed, by dotted key.
        seeds: Its runs.
        cells: Its values of the keys that tell it from the others.
        number: Its rank, or where nothing is ranked its place in launch order.
        margin: Half the width of its score's interval.
        behind: How far its score is below the best, and how far it must be for that to count.
        latency: Milliseconds for one image.
    """

    facts: Config
    seeds: dict[int, Run] = field(default_factory=dict)
    cells: dict[str, Any] = field(default_factory=dict)
    number: int = 0
    score: float | None = None
    margin: float | None = None
    behind: tuple[float, float] | None = None
    verdict: str = ""
    latency: float | None = None

    @property
    def name(self) -> str:
        named = " ".join(f"{key}={value}" for key, value in self.cells.items() if value != "")
        return named.removeprefix("from=") or self.runs[0].sweep

    @property
    def short_name(self) -> str:
        """For a plot's legend. It drops whole keys that do not fit, since a value that is cut reads as another."""
        parts = (f"{key.rpartition('.')[2]}={value}" for key, value in self.cells.items() if value != "")
        name = " ".join([f"#{self.number}", *parts]).replace(" from=", " ")
        return textwrap.shorten(name, _LONGEST_LEGEND, placeholder=" …", break_on_hyphens=False)

    @property
    def bar(self) -> float | None:
        """The margin, if it can be drawn."""
        return self.margin if self.margin is not None and math.isfinite(self.margin) else None

    @property
    def runs(self) -> list[Run]:
        return list(self.seeds.values())

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def status(self) -> str:
        counts = Counter(run.status for run in self.runs)
        return next(iter(counts)) if len(counts) == 1 else ", ".join(f"{n} {status}" for status, n in counts.items())

    @property
    def training(self) -> str:
        """Equal for variants that are the same trainings under other NMS settings."""
        return json.dumps({key: value for key, value in self.facts.items() if not key.startswith("nms.")})

    @property
    def trained(self) -> bool:
        """Whether its runs are trainings, whose scores depend on their seeds."""
        return "optimizer._target_" in self.facts

    @cached_property
    def metrics(self) -> Metrics:
        """Means over its finished runs."""
        return _means([run.metrics for run in self.finished])

    def scores(self, figure: str) -> dict[int, float]:
        """By seed."""
        return {seed: run.metrics[figure] for seed, run in self.seeds.items() if run.status == "finished"}

    @cached_property
    def evidence(self) -> list["Evaluation"]:
        paths = [run.folder / "evidence.json" for run in self.finished]
        return [*map(read_json, paths)] if all(path.exists() for path in paths) else []

    @cached_property
    def history(self) -> list[Metrics]:
        paths = [run.folder / "history.csv" for run in self.finished or self.runs]
        rows = [row for path in paths if path.exists() for row in read_csv(path)]
        return [_means([row for row in rows if row["epoch"] == epoch]) for epoch in sorted({r["epoch"] for r in rows})]

    @property
    def before(self) -> float | None:
        scores = [run.before for run in self.runs if run.before is not None]
        return fmean(scores) if scores else None


def facts_of(run: Run, settings: Config) -> Config:
    """Returns what a variant's seeds have in common, from one run's `comparable_settings`.

    A promoted run's checkpoint differs with its seed, so the variant that it came from stands for that.
    """
    promoted = "from" in run.swept
    facts = {key: value for key, value in settings.items() if key != "seed" and not (promoted and key == "checkpoint")}
    origin = {"from": run.swept["from"], "of": str(Path(settings["checkpoint"]).parents[1])} if promoted else {}
    return facts | origin


def beside(cells: Config, figures: Mapping[str, Any]) -> Config:
    """The figures of a row. `anchors` is a count and also a key, so where that is swept the count gives way."""
    return {f"{name}_count" if name in cells else name: value for name, value in figures.items()}


def cell(value: Any) -> Any:
    return value if type(value) in (int, float) else label(value)


def _means(rows: list[Metrics]) -> Metrics:
    values = {
        name: [row[name] for row in rows if name in row] for name in dict.fromkeys(name for row in rows for name in row)
    }
    return {name: each[0] if len(set(each)) == 1 else fmean(each) for name, each in values.items()}
