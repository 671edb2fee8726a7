"""`report.html` and `variants.csv`."""

import base64
from pathlib import Path
from statistics import fmean
from typing import Any

from ssd_lightning.files import write_text
from ssd_lightning.report.conclusion import conclusion
from ssd_lightning.report.metric_names import class_ap
from ssd_lightning.report.plots.interactive import KIND_COLOURS, featured, plots
from ssd_lightning.report.study import Study
from ssd_lightning.report.table import number, rows
from ssd_lightning.report.templates import render
from ssd_lightning.report.variant import Variant
from ssd_lightning.runs.folder import write_csv
from ssd_lightning.runs.loggers import Summary

_MOST_DETAILED = 24  # variants in the tables by class and by shape


def write_report(study: Study, out: Path) -> Summary:
    table, words, sections = rows(study), conclusion(study), plots(study)
    shown = [variant for variant in featured(study) if variant.evidence]
    detailed = [v for v in study.scored if v.evidence and (v.number <= _MOST_DETAILED or v in shown)]
    page = render(
        "report.html",
        title=study.name,
        study=study,
        conclusion=words,
        table=table,
        plots=sections,
        class_tables=_class_tables(detailed),
        image_counts=sorted({each["images"] for variant in study.scored for each in variant.evidence}),
        detailed=detailed,
        origins={variant: _origins(variant) for variant in detailed},
        gallery=_gallery(shown),
        colours=KIND_COLOURS | {"object": "#fff", "ignored": "#bbb"},
        number=number,
        mean=lambda variant, key: fmean(each["diagnosis"][key] for each in variant.evidence),
    )
    write_text(out / "report.html", page)
    write_csv(out / "variants.csv", table)
    every = {name: plot for section in sections.values() for name, plot in section.items()}
    return Summary(out, f"{study.variants[0].runs[0].tracking_id}-summary", words, table, every)


def _class_tables(variants: list[Variant]) -> dict[str, dict[Variant, dict[str, float]]]:
    """Returns each variant's AP by class, in one table for each definition of AP among them."""
    tables: dict[str, dict[Variant, dict[str, float]]] = {}
    for variant in variants:
        for metric, value in variant.metrics.items():
            if ap := class_ap(metric):
                tables.setdefault(ap.definition, {}).setdefault(variant, {})[ap.name] = value
    return tables


def _origins(variant: Variant) -> dict[str, list[dict[str, Any]]]:
    """By grid, its shapes with their mean counts over the seeds."""
    grids: dict[str, list[dict[str, Any]]] = {}
    for same in zip(*(evidence["shapes"] for evidence in variant.evidence), strict=True):
        counts = {kind: fmean(shape[kind] for shape in same) for kind in ("true", "false")}
        grids.setdefault(same[0]["grid"], []).append(same[0] | counts)
    return grids


def _gallery(variants: list[Variant]) -> dict[str, Any]:
    """The example images of the first variant, and what each that was scored on the same images found there."""
    if not variants:
        return {}
    first, folder = variants[0].evidence[0], variants[0].finished[0].folder
    alike = [variant for variant in variants if variant.evidence[0]["split"] == first["split"]]
    alike = [variant for variant in alike if len(variant.evidence[0]["examples"]) == len(first["examples"])]
    files = [folder / "examples" / f"{place}.jpg" for place in range(len(first["examples"]))]
    images = {place: base64.b64encode(file.read_bytes()).decode() for place, file in enumerate(files) if file.exists()}
    return {"variants": alike, "images": images, "examples": first["examples"]} if images else {}
