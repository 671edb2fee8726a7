"""A study holds the variants of one or more sweeps, ranked, with a verdict on each."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ssd_lightning.errors import UserError, listing
from ssd_lightning.evaluation.noise import Noise, Replicates
from ssd_lightning.report.conclusion import conclusion_sentences
from ssd_lightning.report.effects import Difference, Effect, difference, key_effects
from ssd_lightning.report.grouping import group_runs, select_runs
from ssd_lightning.report.latency import find_cheapest, latencies
from ssd_lightning.report.metric_names import detection_cap, full_monitor
from ssd_lightning.report.table import ROUNDS_TO_ZERO, table_rows
from ssd_lightning.report.templates import render
from ssd_lightning.report.terminal import ranked_table_text
from ssd_lightning.report.variant import BEST, TIED, WORSE, Variant
from ssd_lightning.runs.differences import VERSION_KEYS
from ssd_lightning.runs.folder import Run
from ssd_lightning.runs.sweep_folder import baseline_of, final_runs

if TYPE_CHECKING:
    import pandas

_TEST_SPLIT = re.compile(r"(?<![A-Za-z])(?i:(mini|val|dev)?test)|(?<=[a-z])Test")


class Study:
    """The results of one or more sweeps: `table()`, `conclusion`, and the variants in `best` and `ranked`.

    Args:
        folders: The folders of sweeps or of single runs.
        runs: The runs to include from each folder. The default is all of them, or those that `only` chooses.
        only: The values to keep of some keys.
        monitor: A metric to rank by, in place of the one that chose each run's epoch.
        baseline: The number of the variant that the others are compared with. An ablation has its own.

    Attributes:
        variants: The variants in launch order.
        ranked: The variants with the best first, or in launch order if `on_test`.
        keys: The config keys in which the variants differ.
        monitor: The name of the metric that ranks them.
        split: The name of the split in front of it.
        baseline: The variant that `differences` are from, if there is one.
        afterthought: How it was filtered or re-ranked once the scores were known, in words.
        on_test: Whether that metric is of a test split, in which case nothing is ranked.
        noise: The noise of the scores. It is None unless all variants were scored on the same images in the same way.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        runs: Sequence[Sequence[Run]] | None = None,
        *,
        only: Mapping[str, Sequence[str]] | None = None,
        monitor: str | None = None,
        baseline: int | None = None,
    ) -> None:
        self.folders = [folder.expanduser().resolve() for folder in folders]
        self.name = " + ".join(folder.name for folder in self.folders)
        self.variants, self.keys = group_runs(runs or select_runs(folders, only or {}))
        self._replicates: dict[Variant, Replicates] = {}

        evaluations = [evaluation for variant in self.variants for evaluation in variant.evaluations]
        own: str = evaluations[0]["monitor"] if evaluations else self.variants[0].config.get("monitor", "")
        is_held_out_score = bool(evaluations) or own.startswith("val/")
        self.on_test = is_held_out_score and any(_scored_on_test(variant) for variant in self.variants)
        self.split = own.rpartition("/")[0]
        recorded = (name for variant in self.variants for name in variant.metrics)
        self.monitor = full_monitor(monitor, own, recorded) if monitor else own
        self.is_reranked = self.monitor != own
        if monitor:
            self._rescore()
        self.afterthought = _afterthought(only or {}, self.monitor if self.is_reranked else None)

        self.ranked = self._rank()
        self._baseline_run = baseline_of(self.folders[0])
        self.baseline = self._find_baseline(baseline)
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
    def title(self) -> str:
        return f"{self.name}, {self.afterthought}" if self.afterthought else self.name

    @property
    def is_ablation(self) -> bool:
        """Whether its variants were swept one key at a time, from a baseline."""
        return self._baseline_run is not None

    @property
    def metric(self) -> str:
        """The monitor without its split."""
        return self.monitor.removeprefix(f"{self.split}/")

    @cached_property
    def effects(self) -> list[Effect]:
        """What each value of each key does to the score, over that key's first value or the baseline's."""
        return key_effects(self)

    @cached_property
    def differences(self) -> dict[Variant, Difference]:
        """Each other variant's difference from the baseline."""
        if not self.baseline or not self.noise:
            return {}
        others = [variant for variant in self.scored if variant is not self.baseline]
        return {variant: difference(self, {variant: 1, self.baseline: -1}) for variant in others}

    @cached_property
    def final_scores(self) -> dict[str, dict[Variant, Variant]]:
        """By split, the variants that `ssd eval` has scored there, each with the variant that holds those scores."""
        owners = {run.folder: variant for variant in self.variants for run in variant.finished}
        scores = {}
        for split, runs in final_runs(self.folders, owners).items():
            parents = {run.folder: owners[parent] for parent, run in runs.items()}
            study = Study(self.folders, [list(runs.values())], monitor=self.metric)
            if study.scored:
                scores[split] = {parents[variant.runs[0].folder]: variant for variant in study.scored}
        return scores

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
        return f"Study: {self.title}\n\n{ranked_table_text(self)}\n{self.conclusion}"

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
        """Whether its scores depend on training seeds, unlike those of given detectors or of anchors."""
        return any(variant.depends_on_seed for variant in self.variants)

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
        if variant not in self._replicates:
            resampled = np.mean([each["resampled"] for each in variant.evaluations if each["resampled"]], axis=0)
            self._replicates[variant] = Replicates(
                variant.scores(self.monitor),
                resampled,
                variant.training,
                trained=variant.depends_on_seed,
                joint_backbone=variant.joint_backbone,
            )
        return self._replicates[variant]

    def _rescore(self) -> None:
        """Scores the variants that were monitored by another metric again, where they have stored detections."""
        outdated = [
            variant
            for variant in self.variants
            if variant.split_folders and any(each["monitor"] != self.monitor for each in variant.evaluations)
        ]
        if outdated:
            from ssd_lightning.report.rescoring import rescore  # imports torch, which a study otherwise does without

            rescore(outdated, self.monitor, self.metric)

    def _find_baseline(self, number: int | None) -> Variant | None:
        if number is None:
            owners = {run.folder: variant for variant in self.scored for run in variant.runs}
            return owners.get(self._baseline_run) if self._baseline_run else None
        if not (found := [variant for variant in self.scored if variant.number == number]):
            numbers = listing((variant.number for variant in self.scored), 20)
            raise UserError(f"baseline={number} is not the number of a row with a score: choose from {numbers}.")
        return found[0]

    def _rank(self) -> list[Variant]:
        """Gives each variant its score and number, and returns them in that order. Those with no score come last."""
        for variant in self.variants:
            variant.score = variant.metrics.get(self.monitor)
        ranked = list(self.variants)
        if not self.on_test:
            ranked.sort(key=lambda variant: (variant.score is None, -(variant.score or 0)))
            # A race's winner comes first, even if an eliminated variant's fewer seeds have a higher mean.
            winner = next((each for each in ranked if each.score is not None and not each.eliminated), None)
            if winner and not self.is_reranked:
                ranked.sort(key=lambda variant: variant is not winner)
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


def _afterthought(only: Mapping[str, Sequence[str]], monitor: str | None) -> str:
    changes = []
    if only:
        changes.append("filtered to " + " ".join(f"{key}={','.join(values)}" for key, values in only.items()))
    if monitor:
        changes.append(f"re-ranked by {monitor}")
    return " and ".join(changes)


def _scored_on_test(variant: Variant) -> bool:
    split = variant.config.get("split", "val")
    return is_test_split(variant.config.get("data.val") if split == "val" else split)


def is_test_split(name: object) -> bool:
    """Returns whether a split is named as a test split, as `test2017` and `minitest` are and `latest` is not."""
    return bool(_TEST_SPLIT.search(str(name)))
