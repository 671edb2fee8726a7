"""A study's table, with a row for each variant. The page, the terminal, W&B and `variants.csv` all show it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ssd_lightning.report.variant import Variant, metric_columns

if TYPE_CHECKING:
    from ssd_lightning.report.study import Study

ROUNDS_TO_ZERO = 0.0005  # a lower score is printed as 0.000 in the conclusion
_DETECTION_METRICS = ("voc07_map", "map", "map_50")
_ANCHOR_METRICS = (
    "mean_best_iou",
    "class_best_iou",
    "recall",
    "positives_per_object",
    "forced_only",
    "unmatched",
    "idle_shapes",
)


def table_rows(study: Study) -> list[dict[str, Any]]:
    """Returns a row for each variant, with the best first. A column in which no variant has a value is left out."""
    promoted = ranking_before_promotion(study.variants)
    has_seeds = any(len(variant.seeds) > 1 for variant in study.variants)
    all_finished = all(variant.status == "finished" for variant in study.variants)
    rows = []
    for variant in study.ranked:
        last_epoch = variant.history[-1] if variant.history else {}
        sizes = {"anchors": study.default_box_count(variant), "parameters": variant.metrics.get("parameters")}
        comparison = None if study.baseline else variant.comparison
        row = {
            "#": variant.number,
            **variant.swept,
            study.monitor: variant.score,
            "±": variant.margin,
            "verdict": variant.verdict or None,
            "behind by": comparison and comparison.gap,
            "noise": comparison and comparison.least_difference,
            "behind by at most": comparison and comparison.largest_gap,
            **_from_baseline(study, variant),
            **_final_scores(study, variant),
            "before": variant.score_before,
            "# before": promoted.index(variant) + 1 if variant in promoted else None,
            **_other_metrics(variant, study.monitor),
            **metric_columns(variant.swept, sizes),
            "latency ms": variant.latency,
            "positives per object": last_epoch.get("train/positives_per_object"),
            "seeds": len(variant.finished_seeds) if has_seeds else None,
            "reused runs": sum(run.reused is not None for run in variant.runs) or None,
            "status": None if all_finished else variant.status,
            "race": variant.race_note or None,
        }
        rows.append(row)

    all_columns = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in all_columns if any(row.get(name) is not None for row in rows)]
    return [{name: row.get(name) for name in columns} for row in rows]


def ranking_before_promotion(variants: Sequence[Variant]) -> list[Variant]:
    """Returns the promoted variants among these, best first by the scores that they had before."""
    promoted = [variant for variant in variants if variant.score_before is not None]
    return sorted(promoted, key=lambda variant: -(variant.score_before or 0))


def format_number(value: Any) -> str:
    """Returns the text of a table's cell. A string stays as it is, and None is empty."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if abs(value) <= 1 else f"{value:,.2f}"


def _from_baseline(study: Study, variant: Variant) -> dict[str, float | None]:
    if change := study.differences.get(variant):
        return {"difference": change.size, "difference ±": change.margin}
    return {"difference": 0.0 if variant is study.baseline and study.differences else None, "difference ±": None}


def _final_scores(study: Study, variant: Variant) -> dict[str, float | None]:
    columns: dict[str, float | None] = {}
    for split, scored in study.final_scores.items():
        final = scored.get(variant)
        columns[f"{split}/{study.metric}"] = final.score if final else None
        columns[f"{split} ±"] = final.margin if final else None
    return columns


def _other_metrics(variant: Variant, monitor: str) -> dict[str, float]:
    """Returns the metrics that are shown beside the monitored one, under whichever prefixes the variant has them."""
    names = []
    for wanted in (*_DETECTION_METRICS, *_ANCHOR_METRICS):
        names += [name for name in variant.metrics if name.rpartition("/")[2] == wanted]
    if monitor.startswith("fitted/"):
        names = [name for name in names if name.startswith("fitted/") or name.endswith("mean_best_iou")]
    return {name: variant.metrics[name] for name in names}
