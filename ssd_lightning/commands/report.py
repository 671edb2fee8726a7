"""`ssd report` rebuilds a sweep's report, merges several, or asks it a new question."""

from collections.abc import Sequence

from ssd_lightning.commands.arguments import sweeps_and_choices, take_options
from ssd_lightning.errors import UserError
from ssd_lightning.report.page import write_report
from ssd_lightning.report.study import Study
from ssd_lightning.report.terminal import ranked_table
from ssd_lightning.runs.folder import new_out
from ssd_lightning.sweep.display import console
from ssd_lightning.sweep.results import write_results


def run(arguments: Sequence[str]) -> int:
    options, arguments = take_options(arguments, "monitor", "baseline")
    monitor, baseline = options.get("monitor"), options.get("baseline")
    folders, out, only = sweeps_and_choices("report", arguments)
    if baseline and not baseline.isdecimal():
        raise UserError(f"baseline={baseline} is not a row's number: give the one in the column # of the report.")
    study = Study(folders, only=only, monitor=monitor, baseline=int(baseline) if baseline else None)
    own = study.folders[0] if len(folders) == 1 and not (study.afterthought or baseline) else None
    out = (out or own or new_out()).expanduser().resolve()
    if out != own and any((out / name).exists() for name in ("sweep.json", "run.json")):
        raise UserError(f"out={out} is another report's folder: choose a new one.")
    summary = write_report(study, out, for_paper=True)
    if out == own and (out / "sweep.json").exists():
        write_results(out)
    screen = console()
    screen.print(ranked_table(study, screen), "", *summary.conclusion, f"Report: {out / 'report.html'}", sep="\n")
    return 0
