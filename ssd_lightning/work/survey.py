"""`ssd data`: a data set's figures, problems and page."""

from ssd_lightning.config import build
from ssd_lightning.files import write_text
from ssd_lightning.report.data_page import render_data_page
from ssd_lightning.runs.folder import Group, write_csv
from ssd_lightning.work.finish import finish


def survey(group: Group) -> None:
    [run] = group.runs
    catalog = build(run.config["data"], "data")
    splits, notes = catalog.used(), catalog.notes()
    problems = catalog.problems.found
    cases = [{"problem": what, "where": where} for what, found in problems.items() for where in found.values()]
    write_csv(run.folder / "problems.csv", cases, ("problem", "where"))
    write_text(run.folder / "data.html", render_data_page(catalog, notes))
    figures = {"images": len(catalog.whole), "boxes": len(catalog.whole.boxes), "classes": len(catalog.categories)}
    for name, records in splits.items():
        figures |= {f"{name}/images": len(records), f"{name}/boxes": len(records.boxes)}
    finish(run, figures | {"problems": len(cases)})
