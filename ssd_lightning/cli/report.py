"""`ssd report` rebuilds a sweep's report, or merges several."""

from collections.abc import Sequence
from pathlib import Path

from ssd_lightning.cli.arguments import console, new_out, split_folders
from ssd_lightning.errors import UserError
from ssd_lightning.report.page import write_report
from ssd_lightning.report.study import Study
from ssd_lightning.report.terminal import ranked_table


def run(arguments: Sequence[str]) -> int:
    folders, settings = split_folders("report", arguments)
    if unknown := [text for text in settings if not text.startswith("out=")]:
        raise UserError(f"{unknown[0]} is not a setting of ssd report: its only one is out=DIR.")
    study = Study(folders)
    out = Path(settings[-1][4:] if settings else folders[0] if len(folders) == 1 else new_out()).expanduser().resolve()
    if study.folders != [out] and any((out / name).exists() for name in ("sweep.json", "run.json")):
        raise UserError(f"out={out} is another report's folder: choose a new one.")
    summary = write_report(study, out)
    console().print(ranked_table(study), "", *summary.conclusion, f"Report: {out / 'report.html'}", sep="\n")
    return 0
