"""`ssd anchors`: judging a config's default boxes on its labels, and fitting better ones."""

import json
from dataclasses import asdict
from functools import lru_cache
from typing import NamedTuple

import yaml

from ssd_lightning.analysis.coverage import evaluate_anchors
from ssd_lightning.analysis.fit import fit
from ssd_lightning.analysis.labels import training_objects
from ssd_lightning.config import Config, build
from ssd_lightning.data import Catalog
from ssd_lightning.errors import UserError
from ssd_lightning.files import write_text
from ssd_lightning.runs.folder import Group, write_csv
from ssd_lightning.structures import Targets
from ssd_lightning.work.finish import finish


class Labels(NamedTuple):
    catalog: Catalog
    train: Targets
    val: Targets


def judge_group(group: Group) -> None:
    [run] = group.runs
    config = run.config
    labels, spec, matcher = labels_of(config), build(config["anchors"], "anchors"), build(config["matcher"], "matcher")
    threshold, specs = getattr(matcher, "threshold", 0.5), {"": spec}
    if config["fit"]:
        specs["fitted/"] = fitted = fit(spec, labels.train.boxes, config["budget"])
        node = json.loads(json.dumps({"_target_": "ssd_lightning.model.Anchors"} | asdict(fitted)))
        write_text(run.folder / "anchors.yaml", yaml.safe_dump(node, sort_keys=False, default_flow_style=None))
    figures: dict[str, float] = {}
    groups, shapes = [], []
    for prefix, each in specs.items():
        judgement, which = evaluate_anchors(each, labels.train, threshold, matcher), {"anchors": prefix[:-1] or "given"}
        figures |= {prefix + name: value for name, value in judgement.metrics().items()}
        if len(labels.val.labels):
            held_out = evaluate_anchors(each, labels.val, threshold).metrics()
            figures |= {f"{prefix}val/{name}": held_out[name] for name in ("mean_best_iou", "recall")}
        groups += [which | row for row in judgement.breakdown(list(labels.catalog.categories))]
        shapes += [which | row for row in judgement.shapes()]
    write_csv(run.folder / "breakdown.csv", groups)
    write_csv(run.folder / "shapes.csv", shapes)
    if group.folder == run.folder:  # a sweep has its report
        from ssd_lightning.report.plots.shapes import plot_shapes

        plot_shapes(labels.train.boxes, list(specs.values()), run.folder / "shapes.png")
    finish(run, figures)


def labels_of(config: Config) -> Labels:
    return _labels(json.dumps([config["data"], config.get("augment"), config.get("seed")]))


def forget_labels() -> None:
    """They are read once for all the jobs of a command, and may change before the next."""
    _labels.cache_clear()


@lru_cache(maxsize=8)
def _labels(settings: str) -> Labels:
    data, augment, seed = json.loads(settings)
    catalog = build(data, "data", need_images=False)
    train, val = (training_objects(catalog.split(split)) for split in ("train", "val"))
    if augment:
        from ssd_lightning.analysis.augmented import augmented_objects

        train = augmented_objects(catalog.split("train"), list(catalog.categories), build(augment, "augment"), seed)
    if not len(train.labels):
        raise UserError(f"The training split of {catalog.root} has no objects to judge anchors by: label some.")
    return Labels(catalog, train, val)
