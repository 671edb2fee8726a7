"""`ssd promote` fine-tunes a sweep's best checkpoints, as a sweep of its own."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ssd_lightning.commands.arguments import split_folders
from ssd_lightning.commands.train import Train
from ssd_lightning.composition.overrides import quoted
from ssd_lightning.config import Config, merged, without
from ssd_lightning.errors import UserError
from ssd_lightning.report.study import Study
from ssd_lightning.settings import Count, checked
from ssd_lightning.sweep.jobs import Job

# Gentle, because the head is trained already; on images, because the backbone is.
_DEFAULTS = (
    *("backbone.frozen=false", "optimizer.lr=0.0003", "optimizer.backbone_rate=0.01"),
    *("augment=ssd", "augment.geometry.zoom_out.limit=1.5", "trainer.max_epochs=5", "data.fraction=1.0"),
)
_INHERITED = (
    *("seed", "checkpoint", "data", "data.root", "data.train", "data.val"),
    *("data.holdout", "data.seed", "data.group_by", "data.folds", "data.fold"),
)


class Promote(Train):
    """Every seed of the `top` variants is trained on. Variants that differ only in `nms` count once."""

    @checked
    def __init__(self, sweep: Path, top: Count) -> None:
        super().__init__()
        study = Study([sweep])
        if study.on_test:
            raise UserError(f"{sweep} was scored on test, so it has no best variants: sweep on validation data.")
        trainings = {variant.training: variant for variant in reversed(study.ranked) if variant.finished}
        best = [variant for variant in study.ranked if trainings.get(variant.training) is variant][:top]
        self.parents = {str(run.best): (variant, run) for variant in best for run in variant.finished}
        if not self.parents or not all(map(Path.exists, map(Path, self.parents))):
            raise UserError(f"{sweep} has no finished trainings with their checkpoints: name a sweep of ssd train.")

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> tuple["Promote", list[str]]:
        """Returns the command, and the overrides of the sweep over `checkpoint` that it stands for."""
        folders, typed = split_folders("promote", arguments)
        if len(folders) > 1:
            raise UserError(f"ssd promote takes one sweep, and {folders[1]} is a second: write settings as KEY=VALUE.")
        values: dict[str, Any] = dict(text.lstrip("+").partition("=")[::2] for text in typed)
        if inherited := set(values) & set(_INHERITED):
            raise UserError(f"{min(inherited)} comes from the sweep that is promoted: change it in that sweep.")
        command = cls(folders[0], values.get("top", 3))
        defaults = list(_DEFAULTS)
        if values.get("backbone.frozen", "").lower() == "true":
            defaults = [text for text in defaults if "backbone" not in text]
        if "augment" in values:
            defaults = [text for text in defaults if not text.startswith("augment")]
        checkpoints = ",".join(map(quoted, command.parents))
        return command, [
            *defaults,
            *(text for text in typed if not text.startswith("top=")),
            f"checkpoint={checkpoints}",
        ]

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        parent = self.parents[config["checkpoint"]][1].config
        config = super().complete(config, typed)
        kept = [key for key in ("logger", "monitor") if not any(name.split(".")[0] == key for name in typed)]
        config = merged(without(config, *kept), {key: parent[key] for key in kept})
        # The data may have moved since the checkpoint was written, and the run's config says where to.
        paths = [key for key in ("root", "images", "annotations") if key in parent["data"]]
        return merged(config, {"data": {key: parent["data"][key] for key in paths if f"data.{key}" not in typed}})

    def check_files(self, job: Job) -> str:
        variant, run = self.parents[job.config["checkpoint"]]
        replicate = {"seed": job.config["seed"]} if len(variant.finished_seeds) > 1 else {}
        if (fold := job.config["data"].get("fold")) is not None:
            replicate["data.fold"] = fold
        job.swept = {"from": variant.name} | replicate | without(job.swept, "checkpoint")
        job.before = run.metrics.get(job.config["monitor"])
        return super().check_files(job)
