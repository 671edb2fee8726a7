"""`ssd anchors prune=true` finds the default boxes that a trained detector can do without."""

import shlex
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import RenderableType

from ssd_lightning.analysis import prune
from ssd_lightning.analysis.dropped_grids import KeepsPredictions
from ssd_lightning.analysis.subset_scorer import SubsetScorer
from ssd_lightning.commands.advice import as_typed
from ssd_lightning.commands.anchors import write_anchors
from ssd_lightning.commands.evaluate import Eval, module_to_score, scored_data, validate
from ssd_lightning.config import Config, build, label, leaves, ranks
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import Checkpoint, anchors_of
from ssd_lightning.inference.exported import Exported
from ssd_lightning.model import NMS, Anchors, MultiScaleHead, Predictions
from ssd_lightning.model.nms import Candidates
from ssd_lightning.report.plots.pruning import plot_front
from ssd_lightning.report.terminal import plain_table
from ssd_lightning.runs.folder import Group, Metrics, Run, read_csv, write_csv
from ssd_lightning.settings import Fraction, checked
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training.callbacks.progress import ProgressFile
from ssd_lightning.training.monitor import checked_monitor
from ssd_lightning.training.trainer_config import scored_images

_FEWEST_IMAGES = 20  # with objects; each half gets ten


@checked
def _options(prune: bool = False, tolerance: Fraction = 0.005) -> Config:
    if not prune:
        raise UserError("ssd anchors reads a checkpoint only to prune it: add prune=true, or remove checkpoint=.")
    return {"prune": prune, "tolerance": tolerance}


class PruneAnchors(Eval):
    optional_keys = (*Eval.optional_keys, "prune", "tolerance", "monitor")
    in_process = True

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        options = _options(**{key: config[key] for key in ("prune", "tolerance") if key in config})
        if config["checkpoint"] is None or config["detections"] is not None:
            raise UserError("prune=true needs a trained detector: add checkpoint=RUN.")
        if config["split"] != "val":
            raise UserError("Pruning chooses a model, so it reads the validation split: remove split, or set data.val.")
        if isinstance(checkpoint := self._checkpoint(config), Exported):
            raise UserError(f"{config['checkpoint']} is exported, so it cannot be pruned: name its run's best.ckpt.")
        own_monitor = None if "data.root" in typed else checkpoint.config.get("monitor")
        return super().complete(config, typed) | options | {"monitor": config.get("monitor", own_monitor)}

    def check_settings(self, job: Job, machine: Machine) -> None:
        super().check_settings(job, machine)
        if ranks(job.config) > 1:
            raise UserError("Pruning runs on one device: remove trainer.devices.")
        if type(nms := build(job.config["nms"], "nms")).__call__ is not NMS.__call__:
            raise UserError(
                f"Pruning reuses the candidates of NMS, which {type(nms).__name__} replaces: add nms=greedy."
            )

    def check_files(self, job: Job) -> str:
        fingerprint = super().check_files(job)
        config = job.config
        data = scored_data(config, self._checkpoint(config))
        dataset = data.dataset("val")
        scored = dataset.records_of_first(scored_images(config, data.batch_size, len(dataset)))
        config["monitor"] = checked_monitor(config["monitor"], data.catalog.scoring, scored)
        if (images := len(np.unique(scored.image[~(scored.difficult | scored.crowd)]))) < _FEWEST_IMAGES:
            raise UserError(
                f"Pruning needs at least {_FEWEST_IMAGES} validation images with objects, and there are {images}: "
                "name a larger split with data.val."
            )
        return fingerprint

    @staticmethod
    def work(group: Group) -> None:  # type: ignore[override]
        [run] = group.runs
        config, progress = run.config, ProgressFile(group.progress)
        spec = anchors_of(config)
        checkpoint = Checkpoint.load(Path(config["checkpoint"]), config["trust"] is True)
        scorer, head = _forward_pass(run, checkpoint, progress)
        _require_scores(scorer(prune.all_shapes(spec)), config)
        count = partial(progress.count, state="pruning")
        order = prune.removal_order(spec, lambda shapes: scorer(shapes)[0], KeepsPredictions(checkpoint, head), count)
        front = [prune.PruningStep(shapes, *scorer(shapes)) for shapes in order]
        chosen = prune.smallest_within(front, config["tolerance"])

        write_anchors(prune.with_only(spec, chosen.shapes), run.folder / "anchors.yaml")
        write_csv(run.folder / "removals.csv", _single_removals(spec, scorer, chosen.shapes))
        rows = [_front_row(spec, step) for step in front]
        write_csv(run.folder / "front.csv", rows)
        plot_front(rows, front.index(chosen), config["monitor"], run.folder / "front.png")
        pruned = {f"pruned/{name}": value for name, value in _metrics(spec, chosen).items()}
        run.finish(_metrics(spec, front[0]) | pruned)

    def summary(self, run: Run) -> list[RenderableType]:
        metrics, monitor = run.metrics, run.config["monitor"]
        grids = [
            {
                "grid": row["grid"],
                "boxes": row["anchors"],
                "change without them": row["change"],
                "shapes kept": row["kept"],
            }
            for row in read_csv(run.folder / "removals.csv")
            if row["shape"] == "all"
        ]
        titles = {"anchors": "default boxes", "search_score": "search half", "confirmation_score": "confirmation half"}
        totals = [
            {"": title, "whole": metrics[name], "pruned": metrics[f"pruned/{name}"]} for name, title in titles.items()
        ]
        lines: list[RenderableType] = [f"Scores are {monitor}.", "", plain_table(grids, ["grid"]), ""]
        lines += [plain_table(totals), "", f"Accuracy against the number of boxes: {run.folder / 'front.png'}"]
        if not (removed := 1 - metrics["pruned/anchors"] / metrics["anchors"]):
            return [*lines, f"No shape can go within tolerance={run.config['tolerance']}: keep these anchors."]
        return [*lines, f"{removed:.0%} of the boxes can go. To fine-tune without them: {_fine_tuning_command(run)}"]


def _forward_pass(run: Run, checkpoint: Checkpoint, progress: ProgressFile) -> tuple[SubsetScorer, MultiScaleHead]:
    """Runs the detector on the validation split. Returns a scorer that holds its NMS candidates, and its head."""
    config = run.config
    data = scored_data(config, checkpoint)
    module = module_to_score(config | {"cuda_graphs": False}, checkpoint, data)
    [member] = module.members
    nms = build(config["nms"], "nms")
    member.use_nms([nms])
    batches: list[Candidates] = []

    def keep_candidates(_head: Any, _inputs: Any, predictions: Predictions) -> None:
        batches.append(Candidates(*(each.cpu() for each in nms.select(predictions.boxes, predictions.scores))))

    with member.head.register_forward_hook(keep_candidates):
        validate(run, module, data, [progress])
    [(_, targets)] = member.scored
    metric = config["monitor"].removeprefix("val/")
    return SubsetScorer(batches, member.recipe.anchors, nms, data.dataset("val"), targets, metric), member.head


def _require_scores(halves: tuple[float, float], config: Config) -> None:
    """Refuses to prune where any subset would pass: a half has no such objects, or the detector finds none of them."""
    if not all(score > config["tolerance"] for score in halves):
        raise UserError(
            f"The detector's {config['monitor']} is no higher than the tolerance on half of the validation images, so "
            "they cannot show what a box is worth: train it further, or choose another monitor."
        )


def _fine_tuning_command(run: Run) -> str:
    """Returns a line for a shell, which trains the pruned detector on the data that it was pruned on."""
    config = run.config
    settings = {"checkpoint": config["checkpoint"]} | ({"trust": True} if config["trust"] is True else {})
    settings |= {key: value for key, value in leaves(config) if key.startswith("data.") and key in (run.typed or ())}
    overrides = [f"{key}={as_typed(value)}" for key, value in settings.items()]
    return shlex.join(["ssd", "train", *overrides, f"anchors={run.folder / 'anchors.yaml'}"])


def _single_removals(spec: Anchors, scorer: SubsetScorer, kept: prune.Shapes) -> list[dict[str, Any]]:
    """Returns a row for each grid and each shape, with the change of the score on all the images without it alone."""
    everything = prune.all_shapes(spec)

    def row(removed: prune.Shapes) -> dict[str, Any]:
        change = scorer.on_all_images(everything - removed) - scorer.on_all_images(everything)
        return {"anchors": prune.count_boxes(spec, removed), "change": change, "kept": len(removed & kept)}

    shapes = spec.describe()
    rows = []
    for own in prune.shapes_by_grid(spec):
        rows.append({"grid": shapes[min(own)]["grid"], "shape": "all", "width": None, "height": None} | row(own))
        rows += [shapes[shape] | row(frozenset([shape])) for shape in sorted(own)]
    return rows


def _metrics(spec: Anchors, step: prune.PruningStep) -> Metrics:
    boxes = prune.count_boxes(spec, step.shapes)
    return {"anchors": boxes, "search_score": step.search_score, "confirmation_score": step.confirmation_score}


def _front_row(spec: Anchors, step: prune.PruningStep) -> dict[str, Any]:
    return _metrics(spec, step) | {"k": label([len(step.shapes & own) for own in prune.shapes_by_grid(spec)])}
