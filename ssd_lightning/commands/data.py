"""`ssd data` checks a data set, writes its counts, its problems and a page that shows it, and says how to train."""

from collections.abc import Collection

from rich.console import RenderableType

from ssd_lightning.analysis.advice import Advice, advise
from ssd_lightning.commands.advice import training_command
from ssd_lightning.commands.labels import labels_only, require_objects
from ssd_lightning.config import Config, build
from ssd_lightning.files import digest, write_text
from ssd_lightning.report.data_page import render_data_page
from ssd_lightning.runs.folder import Group, Run, write_csv
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.jobs import Job

_ADVICE_FILE = "advice.txt"


class CheckData(Command):
    required_keys, optional_keys = ("data",), ()
    in_process = True

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        return labels_only(config)

    def check_files(self, job: Job) -> str:
        catalog = build(job.config["data"], "data")
        fingerprint = self._fingerprint(catalog, *catalog.used())
        require_objects(catalog)
        return digest(fingerprint, list(self.notes))

    def work(self, group: Group) -> None:
        [run] = group.runs
        catalog = build(run.config["data"], "data")
        splits, notes = catalog.used(), catalog.notes()
        problems = catalog.problems.found
        cases = [{"problem": what, "where": where} for what, found in problems.items() for where in found.values()]
        write_csv(run.folder / "problems.csv", cases, ("problem", "where"))
        advice = advise(catalog.split("train"))
        reason, command = _reason(advice), training_command(run.config["data"], advice)
        write_text(run.folder / _ADVICE_FILE, f"{reason}\n{command}\n")
        write_text(run.folder / "data.html", render_data_page(catalog, notes, reason, command))
        metrics = {"images": len(catalog.whole), "boxes": len(catalog.whole.boxes), "classes": len(catalog.categories)}
        for name, records in splits.items():
            metrics |= {f"{name}/images": len(records), f"{name}/boxes": len(records.boxes)}
        run.finish(metrics | {"problems": len(cases)})

    def summary(self, run: Run) -> list[RenderableType]:
        file = run.folder / _ADVICE_FILE  # which an earlier version's run lacks
        advice = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
        return [*super().summary(run), *advice, f"Page: {run.folder / 'data.html'}"]


def _reason(advice: Advice) -> str:
    """Returns the sentences that lead up to the advised command."""
    found = f"{advice.too_small_by_default:.0%} of the training objects are too small for the default anchors."
    if not advice.settings:
        return f"{found} The default recipe suits this data set:"
    if "data.tile" in advice.settings:
        change = "on tiles"
    else:
        change = "in the images' own shape" if "data.keep_aspect" in advice.settings else "at a larger size"
    return f"{found} Train {change}, where {advice.too_small:.0%} are:"
