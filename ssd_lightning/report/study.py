"""A study holds the variants of one or more sweeps, ranked, with a verdict on each."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ssd_lightning.errors import UserError
from ssd_lightning.evaluation.noise import Noise, Replicates
from ssd_lightning.report.conclusion import conclusion_sentences
from ssd_lightning.report.grouping import group_runs, select_runs
from ssd_lightning.report.latency import find_cheapest, latencies
from ssd_lightning.report.metric_names import detection_cap
from ssd_lightning.report.table import ROUNDS_TO_ZERO, table_rows
from ssd_lightning.report.templates import render
from ssd_lightning.report.terminal import ranked_table_text
from ssd_lightning.report.variant import BEST, TIED, WORSE, Variant
from ssd_lightning.runs.differences import VERSION_KEYS
from ssd_lightning.runs.folder import Run

if TYPE_CHECKING:
    import pandas

_TEST_SPLIT = re.compile(r"(?<![A-Za-z])(?i:(mini|val|dev)?test)|(?<=[a-z])Test")


class Study:
    """The results of one or more sweeps: `table()`, `conclusion`, and the variants in `best` and `ranked`.

    Args:
        folders: The folders of sweeps or of single runs.
        runs: The runs to include from each folder. The default is all of them.

    Attributes:
        variants: The variants in launch order.
        ranked: The variants with the best first, or in launch order if `on_test`.
        keys: The config keys in which the variants differ.
        monitor: The name of the metric that ranks them.
        on_test: Whether that metric is of a test split, in which case nothing is ranked.
        noise: The noise of the scores. It is None unless all variants were scored on the same images in the same way.
    """

    def __init__(self, folders: Sequence[Path], runs: Sequence[Sequence[Run]] | None = None) -> None:
        self.folders = [folder.expanduser().resolve() for folder in folders]
        self.name = " + ".join(folder.name for folder in self.folders)
        self.variants, self.keys = group_runs(runs or select_runs(folders, {}))

        evaluations = [evaluation for variant in self.variants for evaluation in variant.evaluations]
        self.monitor: str = evaluations[0]["monitor"] if evaluations else self.variants[0].config.get("monitor", "")
        is_held_out_score = bool(evaluations) or self.monitor.startswith("val/")
        self.on_test = is_held_out_score and any(_scored_on_test(variant) for variant in self.variants)

        self.ranked = self._rank()
        self.noise = self._estimate_margins()
        if self.noise and not self.on_test and not self.all_zero:
            self._give_verdicts(self.noise)
        for variant, latency in latencies(self.variants).items():
            variant.latency = latency

    def table(self) -> "pandas.DataFrame":
        """Returns the rows and columns of `variants.csv`: one row for each variant, with the best first."""
        import pandas

        # An empty cell becomes a missing value, so that it leaves a column of numbers numeric.
        rows = [{name: None if value == "" else value for name, value in row.items()} for row in table_rows(self)]
        return pandas.DataFrame(rows)

    @property
    def conclusion(self) -> str:
        """The sentences with which the report starts, one statement to a line."""
        return "\n".join(conclusion_sentences(self))

    @property
    def best(self) -> Variant:
        """The variant with the highest score, or the first launched of those that share it."""
        if not self.scored:
            raise UserError(f"No variant of {self.name} has a score: see the status column of its table.")
        if self.on_test and len(self.scored) > 1:
            raise UserError(f"{self.name} was scored on test, so it has no best variant: choose on validation data.")
        return self.scored[0]

    def __repr__(self) -> str:
        return f"Study: {self.name}\n\n{ranked_table_text(self)}\n{self.conclusion}"

    def _repr_html_(self) -> str:
        return render("notebook.html", study=self, conclusion=conclusion_sentences(self), table=table_rows(self))

    @property
    def scored(self) -> list[Variant]:
        """The variants that have a score, in the order of `ranked`."""
        return [variant for variant in self.ranked if variant.score is not None]

    @property
    def contenders(self) -> list[Variant]:
        """The best variant, followed by those that are tied with it."""
        return [variant for variant in self.ranked if variant.verdict in (BEST, TIED)]

    @property
    def screened_out(self) -> list[Variant]:
        """The variants that a race eliminated before they had a score."""
        return [variant for variant in self.ranked if variant.eliminated and variant.score is None]

    @cached_property
    def cheapest(self) -> Variant | None:
        """The fastest contender that scores nearly as much as the best, if their latencies can be compared."""
        return find_cheapest(self.contenders, self.monitor)

    @property
    def all_zero(self) -> bool:
        """Whether every score is 0, so that none is better than another."""
        return bool(self.scored) and all(variant.metrics[self.monitor] < ROUNDS_TO_ZERO for variant in self.scored)

    @property
    def trained(self) -> bool:
        """Whether its runs are trainings, rather than evaluations of given detectors or of anchors."""
        return any(variant.trained for variant in self.variants)

    @property
    def version_keys(self) -> list[str]:
        """The keys that number the versions of the code, the data or a checkpoint, where the runs have several."""
        return [key for key in VERSION_KEYS if key in self.keys]

    def default_box_count(self, variant: Variant) -> float | None:
        """Returns how many default boxes a variant's score is based on: the fitted ones, where those are ranked."""
        return variant.metrics.get("fitted/anchors" if self.monitor.startswith("fitted/") else "anchors")

    def values_of(self, key: str) -> list[Any]:
        """Returns a key's values among the variants with a score: sorted if all are numbers, or in launch order."""
        values = list(dict.fromkeys(variant.swept[key] for variant in self.variants if variant.score is not None))
        return values if any(isinstance(value, str) for value in values) else sorted(values)

    def replicates(self, variant: Variant) -> Replicates:
        """Returns a variant's scores for each seed and on each resample of the images."""
        resampled = np.mean([evaluation["resampled"] for evaluation in variant.evaluations], axis=0)
        return Replicates(variant.scores(self.monitor), resampled, variant.training, variant.trained)

    def _rank(self) -> list[Variant]:
        """Gives each variant its score and number, and returns them in that order. Those with no score come last."""
        for variant in self.variants:
            variant.score = variant.metrics.get(self.monitor)
        ranked = list(self.variants)
        # A race's winner comes first, even if an eliminated variant's fewer seeds have a higher mean.
        if not self.on_test:
            ranked.sort(key=lambda variant: (variant.score is None, variant.eliminated, -(variant.score or 0)))
        for number, variant in enumerate(ranked, start=1):
            variant.number = number
        return ranked

    def _estimate_margins(self) -> Noise | None:
        """Gives each variant the margin of its score, and returns the noise that they share if they can be compared."""
        resampled = [
            variant
            for variant in self.scored
            if {evaluation["monitor"] for evaluation in variant.evaluations} == {self.monitor}
        ]
        conditions = {self._scoring_conditions(variant) for variant in resampled}
        shared = None
        if resampled == self.scored and len(conditions) == 1:
            shared = self._noise_of(resampled)
        for variant in resampled:
            noise = shared or self._noise_of([variant])
            variant.margin = noise.margin(self.replicates(variant))
        return shared

    def _give_verdicts(self, noise: Noise) -> None:
        variants = self.scored
        replicates = [self.replicates(variant) for variant in variants]
        variants[0].verdict = BEST
        for index, comparison in noise.verdicts(replicates, best=replicates[0]).items():
            variants[index].comparison = comparison
            variants[index].verdict = WORSE if comparison.is_significant else TIED

    def _scoring_conditions(self, variant: Variant) -> frozenset[tuple[str, int, bool]]:
        """Returns what must be equal for a verdict: the splits, the cap on detections, and joint training or not."""
        has_cap = "/voc" not in self.monitor
        return frozenset(
            (evaluation["split"], detection_cap(run.metrics) if has_cap else 0, variant.joint)
            for run, evaluation in zip(variant.finished, variant.evaluations, strict=True)
        )

    def _noise_of(self, variants: Sequence[Variant]) -> Noise:
        return Noise([self.replicates(variant) for variant in variants], variants[0].scored_images)


def _scored_on_test(variant: Variant) -> bool:
    split = variant.config.get("split", "val")
    return is_test_split(variant.config.get("data.val") if split == "val" else split)


def is_test_split(name: object) -> bool:
    """Returns whether a split is named as a test split, as `test2017` and `minitest` are and `latest` is not."""
    return bool(_TEST_SPLIT.search(str(name)))
