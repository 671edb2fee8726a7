"""Scores a study's runs by another metric, from their stored detections."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from ssd_lightning.errors import UserError, suggest
from ssd_lightning.evaluation.bootstrap import score_with_resamples
from ssd_lightning.evaluation.file_names import DETECTIONS_FILE
from ssd_lightning.evaluation.metric_spec import MetricSpec
from ssd_lightning.evaluation.stored import ScoredSplit, read_detections
from ssd_lightning.report.variant import Variant


def rescore(variants: Sequence[Variant], monitor: str, metric: str) -> None:
    """Gives variants that have stored detections their scores and resamples by `metric`, as `monitor`."""
    split_folders = [folder for variant in variants for folder in variant.split_folders]
    splits = {folder: ScoredSplit.read(folder) for folder in set(split_folders)}
    spec = MetricSpec.parse(metric)
    assert spec
    for split in splits.values():
        if spec.class_name and spec.class_name not in split.classes:
            raise UserError(f"monitor={monitor} names no class of the data: {suggest(spec.class_name, split.classes)}")

    def score(run_folder: Path, split_folder: Path) -> tuple[float, list[float]]:
        split = splits[split_folder]
        return score_with_resamples(metric, read_detections(run_folder / DETECTIONS_FILE), split.targets, split.classes)

    run_folders = [run.folder for variant in variants for run in variant.finished]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = pool.map(score, run_folders, split_folders)
        for variant in variants:
            variant.add_metric(monitor, list(islice(results, len(variant.finished))))
