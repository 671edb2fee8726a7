"""`ssd compare` says how well cheap sweeps rank settings as a costly one does."""

from collections.abc import Sequence
from itertools import chain

from ssd_lightning.commands.arguments import claim_out, sweeps_and_choices
from ssd_lightning.errors import UserError
from ssd_lightning.files import write_json
from ssd_lightning.report.agreement import agreements
from ssd_lightning.report.grouping import select_runs
from ssd_lightning.report.plots.agreement import plot_agreements
from ssd_lightning.report.study import Study
from ssd_lightning.report.terminal import plain_table
from ssd_lightning.runs.folder import new_out, write_csv
from ssd_lightning.sweep.display import console


def run(arguments: Sequence[str]) -> int:
    folders, out, only = sweeps_and_choices("compare", arguments)
    if len(folders) < 2:
        raise UserError("ssd compare needs two sweeps: name the costly one, and then those that should predict it.")
    reference, *others = (
        Study([folder], [runs]) for folder, runs in zip(folders, select_runs(folders, only), strict=True)
    )
    found = list(agreements(reference, others))
    rows = [each.row() for each in found]
    rows = [dict.fromkeys(chain(*rows)) | row for row in rows]
    out = claim_out(out or new_out(), ("comparison.csv", "comparison.png"), "comparisons")
    write_csv(out / "comparison.csv", rows)
    plot_agreements(found, f"{reference.monitor} in {reference.name}", out / "comparison.png")
    metrics = {f"{each.sweep}/{each.metric}": each.correlation for each in found}
    write_json(out / "metrics.json", {"comparisons": len(found)} | metrics)
    meaning = (
        f"Spearman's correlation with {reference.monitor} in {reference.name}, and its 95% interval over settings.",
        "The regret is how far a metric's first choice is behind the best there.",
        "Under a key is the share of pairs that differ in it alone and come out in the same order. Chance is 0.5.",
    )
    console().print(plain_table(rows, ("sweep", "figure")), "", *meaning, f"Plot: {out / 'comparison.png'}", sep="\n")
    return 0
