"""The variants of one or more sweeps, ranked, and which of them can be told from the best."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from ssd_lightning.config import Config, label, leaves, unknown_key
from ssd_lightning.errors import UserError, suggest
from ssd_lightning.evaluation.noise import Noise, Replicates
from ssd_lightning.files import read_json
from ssd_lightning.report.metric_names import cap_of
from ssd_lightning.report.variant import Variant, cell, facts_of
from ssd_lightning.runs.differences import VERSION_KEYS, comparable_settings
from ssd_lightning.runs.folder import Run
from ssd_lightning.runs.sweep_folder import read_runs

BEST, TIED, WORSE = "best", "tied", "worse"
_OF_THE_BACKBONE = ("backbone.", "data.size", "trainer.precision", "trainer.accelerator", "code_version")
_TEST_SPLIT = re.compile(r"(?<![A-Za-z])(?i:(mini|val|dev)?test)|(?<=[a-z])Test")
_SAME_SPEED = 1.1  # latencies nearer than this differ between two timings
NEAR_THE_BEST = 0.03  # of the best score: a tie alone may hide a large gap, where the noise is large
ZERO = 0.0005  # a lower score is printed as 0.000


class Study:
    """What a report is about.

    Attributes:
        variants: In launch order.
        keys: Those that tell them apart.
        monitor: The figure that ranks them.
        on_test: It is of a test split, so nothing is ranked.
        ranked: Best first; in launch order if `on_test`.
        noise: None if the variants were not all scored on the same images.
    """

    def __init__(self, folders: Sequence[Path], runs: Sequence[Sequence[Run]] | None = None) -> None:
        """`runs` are those of each folder that count. Unset: all."""
        self.folders = [folder.expanduser().resolve() for folder in folders]
        self.name = " + ".join(folder.name for folder in self.folders)
        sweeps = runs or choose(folders, {})
        settings = _settings_by_folder(sweeps)
        found: dict[str, Variant] = {}
        by_sweep: list[list[Variant]] = []
        for sweep in sweeps:
            by_sweep.append([])
            for run in sweep:
                facts, seed = facts_of(run, settings[run.folder]), settings[run.folder].get("seed", 0)
                # The same seed again is no replicate, so it gets a row of its own.
                for more in ({}, {"sweep": run.sweep}, {"run": run.folder.name}):
                    variant = found.setdefault(json.dumps(facts | more, sort_keys=True), Variant(facts | more))
                    twin = variant.seeds.get(seed)
                    if not twin or twin.status != "finished" or twin.identity == run.identity:
                        break
                if seed not in variant.seeds or run.status == "finished":
                    variant.seeds[seed] = run
                by_sweep[-1].append(variant)
        self.variants = list(found.values())
        self.keys = self._name_variants(by_sweep)
        finished = [variant for variant in self.variants if variant.finished]
        scored = [variant.evidence[0]["monitor"] for variant in finished if variant.evidence]
        self.monitor: str = scored[0] if scored else self.variants[0].facts.get("monitor", "")
        self.on_test = bool(scored or self.monitor.startswith("val/")) and any(
            _on_test(variant.facts) for variant in self.variants
        )
        for variant in finished:
            variant.score = variant.metrics.get(self.monitor)
        self.ranked = sorted(self.variants, key=lambda v: 0 if self.on_test else 1 if v.score is None else -v.score)
        for number, variant in enumerate(self.ranked, start=1):
            variant.number = number
        self.noise: Noise | None = None
        self._judge()
        self._time()

    @property
    def scored(self) -> list[Variant]:
        return [variant for variant in self.ranked if variant.score is not None]

    @property
    def contenders(self) -> list[Variant]:
        """The best, and those that cannot be told from it."""
        return [variant for variant in self.ranked if variant.verdict in (BEST, TIED)]

    @property
    def cheapest(self) -> Variant | None:
        """Returns the fastest contender that scores nearly as much as the best, which may be the best itself.

        Among those about as fast and no slower than the best, it has the fewest parameters and then default boxes.
        There is none unless the contenders were all timed on the same hardware.
        """
        latencies = {variant: variant.latency for variant in self.contenders if variant.latency}
        if not latencies or len(latencies) < len(self.contenders) or len(set(map(_hardware, latencies))) > 1:
            return None
        best = self.contenders[0]
        least_score = (1 - NEAR_THE_BEST) * best.metrics[self.monitor]
        close = [variant for variant in latencies if variant.metrics[self.monitor] >= least_score]
        limit = min(latencies[best], _SAME_SPEED * min(latencies[variant] for variant in close))
        fast = [variant for variant in close if latencies[variant] <= limit]
        return min(fast, key=lambda variant: (variant.metrics["parameters"], variant.metrics["anchors"]))

    @property
    def all_zero(self) -> bool:
        """Whether every score is 0, so that none is the best."""
        return bool(self.scored) and all(variant.metrics[self.monitor] < ZERO for variant in self.scored)

    @property
    def trained(self) -> bool:
        """Whether its rows are trainings, and not evaluations of given detectors or judgements of anchors."""
        return any(variant.trained for variant in self.variants)

    @property
    def has_versions(self) -> bool:
        """Whether its runs come from several versions of the code, the data or a checkpoint."""
        return any(key in self.keys for key in VERSION_KEYS)

    def default_boxes(self, variant: Variant) -> float | None:
        """Returns the number of the default boxes that its score is of: the fitted ones, where those are ranked."""
        return variant.metrics.get("fitted/anchors" if self.monitor.startswith("fitted/") else "anchors")

    def levels(self, key: str) -> list[Any]:
        """A key's values among the variants that have a score: numbers in order, and others as they were launched."""
        levels = list(dict.fromkeys(variant.cells[key] for variant in self.variants if variant.score is not None))
        return levels if any(isinstance(level, str) for level in levels) else sorted(levels)

    def _name_variants(self, by_sweep: list[list[Variant]]) -> list[str]:
        """By the swept keys, those that a whole sweep set otherwise than the rest, and any more that it takes."""
        runs = [run for variant in self.variants for run in variant.runs]
        keys = [key for key in dict.fromkeys(key for run in runs for key in run.swept) if key != "seed"]
        keys += [key for key in VERSION_KEYS if key in self.variants[0].facts]
        fixed = [
            {key: value for key, value in variants[0].facts.items() if key not in varying}
            for variants in by_sweep
            for varying in [_differing(variant.facts for variant in variants)]
        ]
        keys += [key for key in _differing(fixed) if all(key in each for each in fixed) and key not in keys]

        def name() -> list[list[Variant]]:
            alike = defaultdict(list)
            for variant in self.variants:
                known = variant.facts | {key: value for run in variant.runs for key, value in run.swept.items()}
                variant.cells = {key: cell(known.get(key, "")) for key in keys}
                alike[json.dumps(variant.cells)].append(variant)
            return list(alike.values())

        keys += dict.fromkeys(
            key for variants in name() for key in _differing(v.facts for v in variants) if key not in keys
        )
        name()
        return keys

    def _time(self) -> None:
        """Each group times its backbone anew. Variants with the same stages and hardware share the best time."""
        alike = defaultdict(list)
        for variant in self.variants:
            if timed := [each for each in variant.evidence if each["latency"]]:
                backbone = {key: value for key, value in variant.facts.items() if key.startswith(_OF_THE_BACKBONE)}
                parts = [(each.get("backbone_latency", 0), each["latency"] or 0) for each in timed]
                key = [backbone, timed[0].get("backbone_stages", 0), _hardware(variant), bool(parts[0][0])]
                alike[json.dumps(key, sort_keys=True)].append((variant, parts))
        for variants in alike.values():
            best = min(backbone for _, parts in variants for backbone, _ in parts)
            for variant, parts in variants:
                variant.latency = best + fmean(whole - backbone for backbone, whole in parts)

    def _judge(self) -> None:
        def replicates(variant: Variant) -> Replicates:
            resampled = np.mean([each["resampled"] for each in variant.evidence], axis=0)
            return Replicates(variant.scores(self.monitor), resampled, variant.training, variant.trained)

        def grounds(variant: Variant) -> set[tuple[str, str, int]]:
            runs = zip(variant.finished, variant.evidence, strict=False)
            return {(each["split"], each["monitor"], self._cap(run)) for run, each in runs}

        usable = {v: replicates(v) for v in self.scored if {monitor for _, monitor, _ in grounds(v)} == {self.monitor}}
        if not usable:
            return
        if len({ground for variant in self.scored for ground in grounds(variant)}) > 1 or len(usable) < len(
            self.scored
        ):
            for variant, own in usable.items():
                variant.margin = Noise([own], variant.evidence[0]["images"]).margin(own)
            return
        best = self.scored[0]
        self.noise = noise = Noise(list(usable.values()), best.evidence[0]["images"])
        has_winner = not self.on_test and not self.all_zero
        for variant, own in usable.items():
            variant.margin = noise.margin(own)
            if has_winner and variant is not best:
                variant.behind = gap, least = usable[best].mean - own.mean, noise.least_difference(usable[best], own)
                variant.verdict = WORSE if gap > least else TIED
        best.verdict = BEST if has_winner else ""

    def _cap(self, run: Run) -> int:
        """Returns the cap on detections behind its score. VOC's metrics have none."""
        return 0 if "/voc" in self.monitor else cap_of(run.metrics)


def choose(folders: Sequence[Path], only: Mapping[str, Sequence[str]]) -> list[list[Run]]:
    """Each folder's runs, but for those that give a key of `only` a value that is not listed there."""
    sweeps = [read_runs(folder.expanduser().resolve()) for folder in folders]
    configs = {run.folder: run.config for run in chain(*sweeps)} if only else {}  # each is read from its file
    for folder, own in _settings_by_folder(sweeps).items() if only else ():
        configs[folder] |= {key: own[key] for key in VERSION_KEYS if key in own}
    for key, wanted in only.items():
        settings = [[dict(leaves(configs[run.folder])) | run.swept for run in runs] for runs in sweeps]
        known = dict.fromkeys(name for each in chain(*settings) for name in each)
        if key not in known:
            raise unknown_key(key, ["out", *known])
        values = dict.fromkeys(label(each[key]) for each in chain(*settings) if key in each)
        if absent := [value for value in wanted if value not in values]:
            raise UserError(f"No run has {key}={absent[0]}: {suggest(absent[0], values)}")
        for run in chain(*sweeps):
            if key not in run.swept and isinstance(configs[run.folder].get(key), dict):  # it names no choices
                raise UserError(
                    f"{run.sweep} does not sweep {key}: leave it out, or choose by a key such as {key}._target_."
                )
        sweeps = [
            [run for run, each in zip(runs, own, strict=True) if key not in each or label(each[key]) in wanted]
            for runs, own in zip(sweeps, settings, strict=True)
        ]
    if [] in sweeps:
        raise UserError(f"No run of {folders[sweeps.index([])]} has those values: leave it out.")
    return sweeps


def _settings_by_folder(sweeps: Sequence[Sequence[Run]]) -> dict[Path, Config]:
    runs = [*chain(*sweeps)]
    return {run.folder: settings for run, settings in zip(runs, comparable_settings(runs), strict=True)}


def _environment(run: Run) -> Config:
    return read_json(path) if (path := run.folder / "environment.json").exists() else {}


def _hardware(variant: Variant) -> str:
    environments = [_environment(run) for run in variant.finished]
    return json.dumps(sorted({json.dumps([each.get("cpu"), each.get("gpus", [])[:1]]) for each in environments}))


def _differing(configs: Iterable[Config]) -> list[str]:
    configs = list(configs)
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def _on_test(facts: Config) -> bool:
    """Returns whether a scored split is named as a test split, as `test2017` and `minitest` are and `latest` is not."""
    split = facts.get("split", "val")
    return bool(_TEST_SPLIT.search(str(facts.get("data.val") if split == "val" else split)))
