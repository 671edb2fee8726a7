"""`ssd anchors` measures how well default boxes cover the labelled objects, and fits better ones."""

import json
import math
import shlex
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from rich.console import RenderableType

from ssd_lightning.analysis.coverage import evaluate_anchors
from ssd_lightning.analysis.fit import FITTED_OBJECTS, LEAST_RECALL_GAIN, fit
from ssd_lightning.analysis.labels import training_objects
from ssd_lightning.commands.labels import LOADER_KEYS, labels_only, resolve_input_size
from ssd_lightning.config import Config, build, without
from ssd_lightning.data import Catalog
from ssd_lightning.data.records import Records
from ssd_lightning.data.tiling import Tiles, tiling_of
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import write_text
from ssd_lightning.model import Anchors, DefaultBoxes
from ssd_lightning.report.terminal import plain_table
from ssd_lightning.runs.folder import Group, Metrics, Run, read_csv, write_csv
from ssd_lightning.settings import Count, Whole, checked
from ssd_lightning.structures import Targets
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import Matcher

_COLUMN_TITLES = {
    "objects": "objects",
    "mean_best_iou": "best IoU",
    "recall": "recall",
    "positives_per_object": "positives",
    "forced_only": "forced only",
    "unmatched": "unmatched",
}


class _Labels(NamedTuple):
    catalog: Catalog
    samples: Records  # the training images, or their tiles
    train: Targets
    val: Targets


@checked
def _options(fit: bool = False, budget: Count | None = None, augmented: bool = False, seed: Whole = 0) -> Config:
    if budget and not fit:
        raise UserError("is for fitting: add fit=true.", "budget")
    return {"fit": fit, "budget": budget, "augmented": augmented} | ({"seed": seed} if augmented or fit else {})


class EvaluateAnchors(Command):
    required_keys = ("data", "anchors", "matcher")
    optional_keys = ("fit", "budget", "augmented", "augment", "seed", "prune")
    in_process = True

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        options = _options(**{key: config[key] for key in ("fit", "budget", "augmented", "seed") if key in config})
        sections = {"anchors": config["anchors"], "matcher": config["matcher"]}
        if _depends_on_input(config, typed):
            sections["data"] = without(config["data"], *LOADER_KEYS)
        if options["augmented"] or options["fit"]:
            sections["augment"] = config["augment"]
        elif unread := [key for key in typed if key.split(".")[0] in ("augment", "seed")]:
            raise UserError(f"{unread[0]} has no effect on the labels as they are: add augmented=true.")
        monitor = "fitted/mean_best_iou" if options["fit"] else "mean_best_iou"
        return labels_only(config) | sections | options | {"monitor": monitor}

    def check_settings(self, job: Job, machine: Machine) -> None:
        if "size" in job.config["data"]:
            build(job.config["data"], "data")
        DefaultBoxes(_anchors(job.config))
        for key in ("matcher", "augment"):
            build(job.config.get(key), key)

    def check_files(self, job: Job) -> str:
        config = job.config
        labels, matcher = self._labels(config), build(config["matcher"], "matcher")
        resolve_input_size(config, labels.samples)
        first_object = labels.train.only(torch.tensor([0]))
        if self._cached(
            lambda: evaluate_anchors(Anchors(), first_object, 0.5, matcher).matches is None, config["matcher"]
        ):
            self.notes[f"{type(matcher).__name__} needs predictions, so it gets the geometric metrics only."] = None
        return self._cached(lambda: self._fingerprint(labels.catalog, "train", "val"), config["data"])

    def work(self, group: Group) -> None:
        [run] = group.runs
        config = run.config
        labels = self._labels(config)
        anchor_sets = {"given": _anchors(config)}
        if config["fit"]:
            objects = _augmented(labels, config, FITTED_OBJECTS)
            anchor_sets["fitted"] = fit(anchor_sets["given"], objects, config["budget"])
            write_anchors(anchor_sets["fitted"], run.folder / "anchors.yaml")
        metrics = _write_tables(anchor_sets, build(config["matcher"], "matcher"), labels, run.folder)
        if config["fit"]:
            metrics["fitted/changed"] = int(anchor_sets["fitted"] != anchor_sets["given"])
        if group.folder == run.folder:  # a sweep has its report
            from ssd_lightning.report.plots.shapes import plot_shapes

            plot_shapes(labels.train.boxes, list(anchor_sets.values()), run.folder / "shapes.png")
        run.finish(metrics)

    def summary(self, run: Run) -> list[RenderableType]:
        metrics, fitted = run.metrics, run.config["fit"]
        breakdown, shapes = (
            [row for row in read_csv(run.folder / name) if row["anchors"] == "given"]
            for name in ("breakdown.csv", "shapes.csv")
        )
        rows = [
            {"": f"{row['by']} {row['group']}"}
            | {title: row[name] for name, title in _COLUMN_TITLES.items() if name in row}
            for row in breakdown
        ]
        totals = [
            {"": name, "given": value} | ({"fitted": metrics[f"fitted/{name}"]} if fitted else {})
            for name, value in metrics.items()
            if not name.startswith("fitted/")
        ]
        lines: list[RenderableType] = [plain_table(rows), "", plain_table(totals), ""]
        if unused := [row for row in shapes if row.get("positives") == 0]:
            used_grids = {row["grid"] for row in shapes if row["positives"]}
            names = (
                f"shape {row['shape']} of grid {row['grid']}" if row["grid"] in used_grids else f"grid {row['grid']}"
                for row in unused
            )
            lines.append(f"Never matched: {listing(dict.fromkeys(names), 12)}.")
        lines.append(f"Shapes: {run.folder / 'shapes.png'}")
        if fitted and metrics["fitted/changed"]:
            setting = shlex.quote(f"anchors={run.folder / 'anchors.yaml'}")
            over_budget = (run.config["budget"] or math.inf) < metrics["anchors"]
            gain = "keep to the budget" if over_budget else "cover many more objects"
            lines.append(f"The fitted boxes {gain}. To train with them, add {setting}")
        elif fitted:
            lines.append(
                f"Fitting would cover under {LEAST_RECALL_GAIN:.0%} more of the objects, so anchors.yaml keeps the "
                "given boxes."
            )
        return lines

    def _labels(self, config: Config) -> _Labels:
        data = without(config["data"], "size", "keep_aspect")
        labels = self._cached(lambda: _read_labels(data), "labels", data)
        if not config["augmented"]:
            return labels
        key = "augmented", data, config["augment"], config["seed"]
        return self._cached(lambda: labels._replace(train=_augmented(labels, config)), *key)


def write_anchors(anchors: Anchors, path: Path) -> None:
    """Writes a YAML file that `anchors=PATH` takes."""
    node = json.loads(json.dumps({"_target_": "ssd_lightning.model.Anchors"} | asdict(anchors)))
    write_text(path, yaml.safe_dump(node, sort_keys=False, default_flow_style=None))


def _depends_on_input(config: Config, typed: Collection[str]) -> bool:
    """Returns whether the input's size or tiling matters. With grids on whole images, all boxes are fractions."""
    typed_in_sweep = {"anchors.strides", "data.tile"}.intersection(typed)  # which may be null in this job alone
    return bool(config["anchors"].get("strides") or config["data"].get("tile") or typed_in_sweep)


def _anchors(config: Config) -> Anchors:
    anchors = build(config["anchors"], "anchors")
    return anchors.for_input(config["data"]["size"]) if anchors.strides else anchors


def _read_labels(data: Config) -> _Labels:
    catalog = build(labels_only({"data": data})["data"], "data", need_images=False)
    splits = [catalog.split(split) for split in ("train", "val")]
    train, val = map(training_objects, splits)  # which refuses an image of unknown size
    if tiling := tiling_of(data):
        splits = [Tiles(records, tiling).records for records in splits]
        train, val = map(training_objects, splits)
    if not len(train.labels):
        raise UserError(f"The training split of {catalog.root} has no objects to match anchors with: label some.")
    return _Labels(catalog, splits[0], train, val)


def _augmented(labels: _Labels, config: Config, count: int | None = None) -> Targets:
    """Returns the training objects after augmentation: those of one epoch, or else about `count` of them."""
    from ssd_lightning.analysis.augmented import augmented_objects

    images = len(labels.samples)
    if count:
        images = math.ceil(count * images / len(labels.train.labels))
    augment = build(config["augment"], "augment")
    objects = augmented_objects(labels.samples, list(labels.catalog.categories), augment, config["seed"], images)
    if not len(objects.labels):
        raise UserError("The augmentation leaves no objects to match anchors with: choose another augment.")
    return objects


def _write_tables(anchor_sets: dict[str, Anchors], matcher: Matcher, labels: _Labels, folder: Path) -> Metrics:
    """Writes the coverage by class and size, and by shape of default box. Returns the overall metrics."""
    threshold = getattr(matcher, "threshold", 0.5)
    metrics: Metrics = {}
    breakdown, shapes = [], []
    for name, anchors in anchor_sets.items():
        prefix = "fitted/" if name == "fitted" else ""
        coverage = evaluate_anchors(anchors, labels.train, threshold, matcher)
        metrics |= {prefix + key: value for key, value in coverage.metrics().items()}
        if len(labels.val.labels):
            held_out = evaluate_anchors(anchors, labels.val, threshold).metrics()
            metrics |= {f"{prefix}val/{key}": held_out[key] for key in ("mean_best_iou", "recall")}
        breakdown += [{"anchors": name} | row for row in coverage.breakdown(list(labels.catalog.categories))]
        shapes += [{"anchors": name} | row for row in coverage.shapes()]
    write_csv(folder / "breakdown.csv", breakdown)
    write_csv(folder / "shapes.csv", shapes)
    return metrics
