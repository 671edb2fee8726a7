"""A study's table: a row for each variant, for the page, the terminal, W&B and `variants.csv` alike."""

from typing import Any

from ssd_lightning.report.study import Study
from ssd_lightning.report.variant import Variant, beside

_BESIDE_THE_MONITOR = (
    *("voc07_map", "map", "map_50"),
    *("mean_best_iou", "class_best_iou", "recall", "positives_per_object", "forced_only", "unmatched", "idle_shapes"),
)


def rows(study: Study) -> list[dict[str, Any]]:
    """Best first. A column that no variant has a value in is left out."""
    promoted = sorted((v for v in study.variants if v.before is not None), key=lambda v: -(v.before or 0))
    full = [_row(study, variant, promoted) for variant in study.ranked]
    names = [
        name
        for name in dict.fromkeys(name for row in full for name in row)
        if any(row.get(name) is not None for row in full)
    ]
    return [{name: row.get(name) for name in names} for row in full]


def _row(study: Study, variant: Variant, promoted: list[Variant]) -> dict[str, Any]:
    figures, (gap, least) = variant.metrics, variant.behind or (None, None)
    others = [name for end in _BESIDE_THE_MONITOR for name in figures if name.rpartition("/")[2] == end]
    if study.monitor.startswith("fitted/"):
        others = [name for name in others if name.startswith("fitted/") or name.endswith("mean_best_iou")]
    return (
        {"#": variant.number}
        | variant.cells
        | {study.monitor: variant.score, "±": variant.margin, "verdict": variant.verdict or None}
        | {"behind by": gap, "noise": least}
        | {"before": variant.before, "# before": promoted.index(variant) + 1 if variant in promoted else None}
        | {name: figures[name] for name in others}
        | beside(variant.cells, {"anchors": study.default_boxes(variant), "parameters": figures.get("parameters")})
        | {"latency ms": variant.latency}
        | {"positives per object": variant.history[-1].get("train/positives_per_object") if variant.history else None}
        | {"seeds": len(variant.finished) if any(len(other.runs) > 1 for other in study.variants) else None}
        | {"reused runs": sum(run.reused is not None for run in variant.runs) or None}
        | {"status": None if variant.status == "finished" else variant.status}
    )


def number(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}" if abs(value) <= 1 else f"{value:,.2f}"
