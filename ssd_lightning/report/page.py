"""`report.html` and `variants.csv`."""

import base64
from pathlib import Path
from statistics import fmean
from typing import Any

from ssd_lightning.files import write_text
from ssd_lightning.pages import render
from ssd_lightning.report.plots import KIND_COLOURS, featured, plots
from ssd_lightning.report.study import Study
from ssd_lightning.report.table import class_of, number, rows
from ssd_lightning.report.variant import Variant
from ssd_lightning.report.words import conclusion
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
        classes=_classes(detailed),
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


def _classes(variants: list[Variant]) -> dict[str, list[float | None]]:
    """Each class's AP in each variant."""
    found: list[dict[str, float]] = [{} for _ in variants]
    for aps, variant in zip(found, variants, strict=True):
        for name, value in variant.metrics.items():
            if (class_ := class_of(name)) is not None:
                aps[class_] = value
    return {name: [aps.get(name) for aps in found] for name in dict.fromkeys(name for aps in found for name in aps)}


def _origins(variant: Variant) -> dict[str, list[dict[str, Any]]]:
    """By grid, its shapes with their mean counts over the seeds."""
    grids: dict[str, list[dict[str, Any]]] = {}
    for same in zip(*(evidence["shapes"] for evidence in variant.evidence), strict=True):
        counts = {kind: round(fmean(shape[kind] for shape in same)) for kind in ("true", "false")}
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
