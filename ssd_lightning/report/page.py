"""Writes a study's `report.html` and `variants.csv`."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from ssd_lightning.files import write_text
from ssd_lightning.report.conclusion import conclusion_sentences
from ssd_lightning.report.galleries import galleries
from ssd_lightning.report.metric_names import class_ap
from ssd_lightning.report.paper import paper_table, write_paper_tables
from ssd_lightning.report.plots.errors import DETECTION_COLOURS
from ssd_lightning.report.plots.interactive import highlighted_variants, study_plots
from ssd_lightning.report.study import Study
from ssd_lightning.report.table import table_rows
from ssd_lightning.report.templates import render
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.folder import write_csv
from ssd_lightning.runs.loggers import Summary

_MOST_DETAILED = 24  # variants in the tables by class and by default box


def write_report(study: Study, out: Path, for_paper: bool = False) -> Summary:
    """Writes `report.html` and `variants.csv` in `out`, and returns their content for an experiment tracker.

    Args:
        for_paper: Write the tables and plots for a paper too. Any that `out` has already are always rewritten.
    """
    if for_paper or (out / "scores.png").exists():
        from ssd_lightning.report.plots.scores import write_scores  # imports matplotlib, which a sweep does without

        write_scores(study, out)
        write_paper_tables(study, out)
    rows = table_rows(study)
    conclusion = conclusion_sentences(study)
    sections = study_plots(study)
    evaluated = [variant for variant in study.scored if variant.evaluations]
    highlighted = [variant for variant in highlighted_variants(study) if variant.evaluations]
    detailed = [variant for variant in evaluated if variant.number <= _MOST_DETAILED or variant in highlighted]
    page = render(
        "report.html",
        title=study.title,
        study=study,
        conclusion=conclusion,
        table=rows,
        plots=sections,
        class_tables=_class_tables(detailed),
        image_counts=sorted({variant.scored_images for variant in evaluated}),
        detailed=detailed,
        detections_by_shape={variant: _detections_by_shape(variant) for variant in detailed},
        galleries=galleries(study, highlighted),
        ablation=paper_table(study) if study.baseline else None,
        colours=DETECTION_COLOURS | {"object": "#fff", "ignored": "#bbb"},
        mean_diagnosis=_mean_diagnosis,
    )
    write_text(out / "report.html", page)
    write_csv(out / "variants.csv", rows)
    plots = {name: plot for section in sections.values() for name, plot in section.items()}
    tracking_id = f"{study.variants[0].runs[0].tracking_id}-summary"
    return Summary(out, tracking_id, conclusion, rows, plots, study.keys, study.monitor)


def _mean_diagnosis(variant: Variant, key: Any) -> float:
    """Returns the mean over a variant's seeds of one number in their error analysis."""
    return fmean(evaluation["diagnosis"][key] for evaluation in variant.evaluations)  # type: ignore[literal-required]


def _class_tables(variants: list[Variant]) -> dict[str, dict[Variant, dict[str, float]]]:
    """Returns each variant's AP by class, in one table for each definition of AP among them."""
    tables: dict[str, dict[Variant, dict[str, float]]] = {}
    for variant in variants:
        for metric, value in variant.metrics.items():
            if ap := class_ap(metric):
                tables.setdefault(ap.definition, {}).setdefault(variant, {})[ap.name] = value
    return tables


def _detections_by_shape(variant: Variant) -> dict[str, list[dict[str, Any]]]:
    """Returns each grid's default box shapes, with their true and false detections as means over the seeds."""
    grids = defaultdict(list)
    for shape_by_seed in zip(*(evaluation["shapes"] for evaluation in variant.evaluations), strict=True):
        counts = {kind: fmean(shape[kind] for shape in shape_by_seed) for kind in ("true", "false")}
        shape = shape_by_seed[0] | counts
        grids[shape["grid"]].append(shape)
    return dict(grids)
