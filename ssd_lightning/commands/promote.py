"""`ssd promote`: a sweep of trainings that start from another sweep's best checkpoints."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ssd_lightning.commands.train import Train
from ssd_lightning.config import Config, merged, without
from ssd_lightning.errors import UserError
from ssd_lightning.report.study import Study
from ssd_lightning.settings import Count, checked
from ssd_lightning.sweep.jobs import Job

# Gentle, because the head is trained already; on images, because the backbone is.
SETTINGS = (
    *("backbone.frozen=false", "optimizer.lr=0.0003", "optimizer.backbone_rate=0.01"),
    *("augment=ssd", "augment.geometry.zoom_out.limit=1.5", "trainer.max_epochs=5", "data.fraction=1.0"),
)
_SETTLED = (
    *("seed", "checkpoint", "data", "data.root", "data.train", "data.val"),
    *("data.holdout", "data.seed", "data.group_by"),
)


class Promote(Train):
    """Every seed of the `top` variants is trained on. Variants that differ only in `nms` count once."""

    @checked
    def __init__(self, sweep: Path, top: Count = 3) -> None:
        super().__init__()
        study = Study([sweep])
        if study.on_test:
            raise UserError(f"{sweep} was scored on test, so it has no best variants: sweep on validation data.")
        trainings = {variant.training: variant for variant in reversed(study.ranked) if variant.finished}
        best = [variant for variant in study.ranked if trainings.get(variant.training) is variant][:top]
        self.parents = {str(run.best): (variant, run) for variant in best for run in variant.finished}
        if not self.parents or not all(map(Path.exists, map(Path, self.parents))):
            raise UserError(f"{sweep} has no finished trainings with their checkpoints: name a sweep of ssd train.")

    def settings(self, typed: Sequence[str]) -> list[str]:
        """Those of the whole sweep, but for its checkpoints."""
        if settled := {text.lstrip("+").partition("=")[0] for text in typed} & set(_SETTLED):
            raise UserError(f"{min(settled)} is settled by the sweep that is promoted: change it in that sweep.")
        given = [text.lstrip("+").lower() for text in typed]
        unread = ["backbone"] * ("backbone.frozen=true" in given)
        unread += ["augment"] * any(text.startswith("augment=") for text in given)
        return [*(text for text in SETTINGS if not any(word in text for word in unread)), *typed]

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
        seed = {"seed": job.config["seed"]} if len(variant.finished) > 1 else {}
        job.swept = {"from": variant.name} | seed | without(job.swept, "checkpoint")
        job.before = run.metrics.get(job.config["monitor"])
        return super().check_files(job)
