"""`ssd anchors`"""

from collections.abc import Collection

import torch
from rich.console import RenderableType

from ssd_lightning.analysis.coverage import evaluate_anchors
from ssd_lightning.commands.labels import labels_only
from ssd_lightning.config import Config, build
from ssd_lightning.errors import UserError, listing
from ssd_lightning.model import Anchors, DefaultBoxes
from ssd_lightning.report.terminal import plain_table
from ssd_lightning.runs.folder import Run, read_csv
from ssd_lightning.settings import Count, Whole, checked
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.work.anchors import forget_labels, judge_group, labels_of

_TITLES = {
    **{"objects": "objects", "mean_best_iou": "best IoU", "recall": "recall"},
    **{"positives_per_object": "positives", "forced_only": "forced only", "unmatched": "unmatched"},
}


@checked
def _options(fit: bool = False, budget: Count | None = None, augmented: bool = False, seed: Whole = 0) -> Config:
    if budget and not fit:
        raise UserError("is for fitting: add fit=true.", "budget")
    return {"fit": fit, "budget": budget, "augmented": augmented} | ({"seed": seed} if augmented else {})


class Judge(Command):
    work = staticmethod(judge_group)
    light = True

    def __init__(self) -> None:
        super().__init__()
        forget_labels()

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        options = _options(**{key: config[key] for key in ("fit", "budget", "augmented", "seed") if key in config})
        if not options["augmented"] and (idle := [key for key in typed if key.split(".")[0] in ("augment", "seed")]):
            raise UserError(f"{idle[0]} has no effect on the labels as they are: add augmented=true.")
        parts = {key: config[key] for key in ("anchors", "matcher", *["augment"] * options["augmented"])}
        return labels_only(config) | parts | options | {"monitor": "fitted/" * options["fit"] + "mean_best_iou"}

    def check_settings(self, job: Job, machine: Machine) -> None:
        DefaultBoxes(build(job.config["anchors"], "anchors"))
        for key in ("matcher", "augment"):
            build(job.config.get(key), key)

    def check_files(self, job: Job) -> str:
        config = job.config
        first, matcher = labels_of(config).train.only(torch.tensor([0])), build(config["matcher"], "matcher")
        if self._once(lambda: evaluate_anchors(Anchors(), first, 0.5, matcher).matches is None, config["matcher"]):
            self.notes[f"{type(matcher).__name__} needs predictions, so it gets the geometric figures only."] = None
        return self._once(lambda: self._read(labels_of(job.config).catalog, "train", "val"), job.config["data"])

    def shown(self, run: Run) -> list[RenderableType]:
        figures, fitted = run.metrics, run.config["fit"]
        groups, shapes = (read_csv(run.folder / f"{name}.csv") for name in ("breakdown", "shapes"))
        columns = {"given": ""} | ({"fitted": "fitted/"} if fitted else {})
        names = [name for name in figures if not name.startswith("fitted/")]
        totals = [{"": name} | {title: figures[start + name] for title, start in columns.items()} for name in names]
        rows = [
            {"": f"{row['by']} {row['group']}"} | {title: row[name] for name, title in _TITLES.items() if name in row}
            for row in groups
            if row["anchors"] == "given"
        ]
        said: list[RenderableType] = [plain_table(rows), "", plain_table(totals), ""]
        if idle := [row for row in shapes if row["anchors"] == "given" and row.get("positives") == 0]:
            live = {row["grid"] for row in shapes if row["anchors"] == "given" and row["positives"]}
            words = (f"shape {row['shape']} of " * (row["grid"] in live) + f"grid {row['grid']}" for row in idle)
            said.append(f"Never matched: {listing(dict.fromkeys(words), 12)}.")
        said.append(f"Shapes: {run.folder / 'shapes.png'}")
        if fitted:
            said.append(
                f"A better fit may score worse, so train both: -m anchors=default,{run.folder / 'anchors.yaml'}"
            )
        return said
