"""A variant is the set of runs that differ only in their seed and fold."""

import json
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ssd_lightning.config import JOINT_KEYS, Config, label, short_keys
from ssd_lightning.errors import UserError, listing
from ssd_lightning.evaluation.file_names import DETECTIONS_FILE, LABELS_FILE, SPLITS_FOLDER
from ssd_lightning.files import read_json
from ssd_lightning.runs.folder import UNTRAINED_BY_A_RACE, Metrics, Run, read_csv

if TYPE_CHECKING:
    from ssd_lightning.evaluation.artifacts import Evaluation
    from ssd_lightning.evaluation.noise import Comparison
    from ssd_lightning.inference.detector import Detector

BEST, TIED, WORSE = "best", "tied", "worse"
_LONGEST_LEGEND = 48  # characters


@dataclass(eq=False, repr=False)
class Variant:
    """The runs that differ only in their seed and fold, which are one row of a study's table.

    Attributes:
        config: Everything that decides its results except the seed and the fold, by dotted key.
        runs_by_key: Its run for each seed and fold. The fold is 0 without cross-validation.
        swept: Its values of the keys in which the study's variants differ. A key that it does not read has "".
        number: Its rank from 1, or its place in launch order where nothing is ranked.
        score: The study's monitored metric, as a mean over the finished runs.
        margin: Half the width of the score's 95% interval.
        comparison: How it compares with the best.
        verdict: "best", "tied", "worse", or "" where the variants cannot be compared.
        latency: Milliseconds for one image.
    """

    config: Config
    runs_by_key: dict[tuple[int, int], Run] = field(default_factory=dict)
    swept: dict[str, Any] = field(default_factory=dict)
    number: int = 0
    score: float | None = None
    margin: float | None = None
    comparison: "Comparison | None" = None
    verdict: str = ""
    latency: float | None = None

    def __repr__(self) -> str:
        result = self.status if self.score is None else f"score {self.score:.3f}"
        verdict = f", {self.verdict}" if self.verdict else ""
        return f"<Variant #{self.number} ({self.name}): {result}{verdict}>"

    def detector(self, seed: int | None = None, **options: Any) -> "Detector":
        """Returns the `Detector` that one of its runs trained.

        Args:
            seed: Which run to load. The default is the first that finished. Of several folds, it is the first.
            options: Arguments of `Detector`, such as `device` or `score`.
        """
        from ssd_lightning.inference.detector import Detector

        if not self.trained:
            raise UserError(
                f"{self.name} was not trained in this sweep, so it has no checkpoint: use a training sweep."
            )
        if seed is None:
            run = (self.finished or self.runs)[0]
        elif seed in self.seeds:
            run = self.seeds[seed][0]
        else:
            raise UserError(f"{self.name} has no run with seed={seed!r}: choose from {listing(self.seeds, 20)}.")
        if run.status != "finished":
            raise UserError(f"The run in {run.folder} did not finish (status: {run.status}): choose one that did.")
        if not run.best.is_file():
            raise UserError(f"The checkpoint {run.best} is missing: restore it, or train this variant again.")
        return Detector(run.best, **options)

    @property
    def run_folders(self) -> dict[int, Path]:
        """The folder of its run for each seed. Of several folds, it is the first."""
        return {seed: folds[0].folder for seed, folds in self.seeds.items()}

    @property
    def name(self) -> str:
        """Its swept values as they would be typed, or the sweep's name if there are none."""
        overrides = " ".join(f"{key}={value}" for key, value in self.swept.items() if value != "")
        return overrides.removeprefix("from=") or self.runs[0].sweep

    @property
    def short_name(self) -> str:
        """Its name in a legend. Keys that do not fit are dropped whole, since a cut value would read as another."""
        keys = short_keys(self.swept)
        overrides = (f"{keys[key]}={value}" for key, value in self.swept.items() if value != "")
        name = " ".join([f"#{self.number}", *overrides]).replace(" from=", " ")
        return textwrap.shorten(name, _LONGEST_LEGEND, placeholder=" …", break_on_hyphens=False)

    def changes_from(self, baseline: "Variant") -> dict[str, Any]:
        """Returns its swept values that differ from the baseline's, without the keys that it does not read."""
        return {key: value for key, value in self.swept.items() if value not in ("", baseline.swept[key])}

    @property
    def error_bar(self) -> float | None:
        """The margin, if it is finite and so can be drawn."""
        return self.margin if self.margin is not None and math.isfinite(self.margin) else None

    @property
    def runs(self) -> list[Run]:
        return list(self.runs_by_key.values())

    @property
    def seeds(self) -> dict[int, list[Run]]:
        """Its runs for each seed: one, or one for each fold."""
        by_seed = defaultdict(list)
        for (seed, _), run in self.runs_by_key.items():
            by_seed[seed].append(run)
        return dict(by_seed)

    @property
    def finished_seeds(self) -> dict[int, list[Run]]:
        """The runs of the seeds that have finished every fold. Only those count towards its scores."""
        folds = len({fold for _, fold in self.runs_by_key})
        return {
            seed: runs for seed, runs in self.seeds.items() if sum(run.status == "finished" for run in runs) == folds
        }

    @property
    def finished(self) -> list[Run]:
        return [run for runs in self.finished_seeds.values() for run in runs]

    @property
    def eliminated(self) -> bool:
        return any(run.status == "eliminated" for run in self.runs)

    @property
    def race_note(self) -> str:
        """Why a race left some of its runs untrained."""
        return next((run.error for run in self.runs if run.status in UNTRAINED_BY_A_RACE), "")

    @property
    def status(self) -> str:
        """The status of its runs, with counts if they differ."""
        counts = Counter(run.status for run in self.runs)
        if len(counts) == 1:
            return self.runs[0].status
        return ", ".join(f"{count} {status}" for status, count in counts.items())

    @property
    def training(self) -> str:
        """A key that is equal for variants that differ only in `nms`, and so share their trainings."""
        return json.dumps({key: value for key, value in self.config.items() if not key.startswith("nms.")})

    @property
    def trained(self) -> bool:
        """Whether its runs are trainings, whose scores depend on their seeds."""
        return "optimizer._target_" in self.config

    @property
    def depends_on_seed(self) -> bool:
        """Whether it stands for a way of training, as a sweep's finalist does too, and not for one set of weights."""
        return self.trained or "from" in self.config

    @property
    def joint(self) -> bool:
        """Whether it was trained on one backbone with other variants."""
        return self.metrics.get("joint_heads", 1) > 1

    @property
    def joint_backbone(self) -> str | None:
        """A key that is equal for variants that may have been trained on one backbone, if it was trained jointly."""
        shared = {key: value for key, value in self.config.items() if key.split(".")[0] not in (*JOINT_KEYS, "nms")}
        return json.dumps(shared) if self.joint else None

    @cached_property
    def metrics(self) -> Metrics:
        """The mean of each metric over its finished runs."""
        return _mean_metrics(self.metrics_by_run.values())

    @cached_property
    def metrics_by_run(self) -> dict[Path, Metrics]:
        """The metrics of each finished run, by its folder."""
        return {run.folder: run.metrics for run in self.finished}

    def add_metric(self, name: str, results: Sequence[tuple[float, list[float]]]) -> None:
        """Makes another metric the monitored one, given each finished run's score and its scores on the resamples.

        A score of NaN stands for a fold with none of the metric's objects, which is left out.
        """
        runs = zip(self.metrics_by_run.values(), self.evaluations, results, strict=True)
        for metrics, evaluation, (score, resampled) in runs:
            evaluation.update({"monitor": name, "resampled": [] if math.isnan(score) else resampled})
            if evaluation["resampled"]:
                metrics[name] = score
        self.metrics = _mean_metrics(self.metrics_by_run.values())

    @cached_property
    def split_folders(self) -> list[Path]:
        """The `ScoredSplit` of each finished run. The list is empty unless all have it and their stored detections."""
        folders = []
        for run, evaluation in zip(self.finished, self.evaluations, strict=False):
            if "scored_split" in evaluation and (run.folder / DETECTIONS_FILE).exists():
                places = (out / SPLITS_FOLDER / evaluation["scored_split"] for out in (run.folder, run.folder.parent))
                folders += [place for place in places if (place / LABELS_FILE).exists()][:1]
        return folders if len(folders) == len(self.finished) else []

    def scores(self, metric: str) -> dict[int, float]:
        """Returns a metric's value for each seed that finished, as a mean over the folds that have it."""
        return {
            seed: _mean_metrics(self.metrics_by_run[run.folder] for run in runs)[metric]
            for seed, runs in self.finished_seeds.items()
        }

    @cached_property
    def evaluations(self) -> list["Evaluation"]:
        """The `evidence.json` of each finished run. The list is empty if any of those files is missing."""
        paths = [run.folder / "evidence.json" for run in self.finished]
        return [read_json(path) for path in paths] if all(path.exists() for path in paths) else []

    @property
    def scored_images(self) -> int:
        """How many images it was scored on, over all its folds."""
        return sum({evaluation["split"]: evaluation["images"] for evaluation in self.evaluations}.values())

    @cached_property
    def history(self) -> list[Metrics]:
        """The metrics of each epoch, as means over its runs."""
        by_epoch = defaultdict(list)
        for run in self.finished or self.runs:
            if (path := run.folder / "history.csv").exists():
                for row in read_csv(path):
                    by_epoch[row["epoch"]].append(row)
        return [_mean_metrics(by_epoch[epoch]) for epoch in sorted(by_epoch)]

    @property
    def score_before(self) -> float | None:
        """The mean score of the runs that it was promoted from, if it was promoted and is ranked as they were."""
        if self.evaluations and self.evaluations[0]["monitor"] != self.config.get("monitor"):
            return None
        scores = [run.before for run in self.runs if run.before is not None]
        return fmean(scores) if scores else None


def table_value(value: Any) -> Any:
    """Returns a config value for a table: a number as it is, and anything else as it would be typed."""
    return value if type(value) in (int, float) else label(value)


def metric_columns(swept: Config, metrics: Mapping[str, Any]) -> Config:
    """Returns metrics by column name. One that is named like a swept key, as `anchors` can be, gets "_count"."""
    return {f"{name}_count" if name in swept else name: value for name, value in metrics.items()}


def _mean_metrics(rows: Iterable[Metrics]) -> Metrics:
    """Returns each metric's mean. A value that all rows share keeps its type, so that counts stay integers."""
    by_name = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            by_name[name].append(value)
    return {name: values[0] if len(set(values)) == 1 else fmean(values) for name, values in by_name.items()}
