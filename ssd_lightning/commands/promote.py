"""`ssd promote` fine-tunes a sweep's best checkpoints, as a sweep of its own."""

from collections.abc import Collection, Sequence
from typing import Any

from ssd_lightning.commands.arguments import split_folders, take_options
from ssd_lightning.commands.finalists import Finalists
from ssd_lightning.commands.train import Train
from ssd_lightning.config import Config, merged, without
from ssd_lightning.errors import UserError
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

    def __init__(self, finalists: Finalists) -> None:
        super().__init__()
        self.finalists = finalists

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> tuple["Promote", list[str]]:
        """Returns the command, and the overrides of the sweep over `checkpoint` that it stands for."""
        folders, typed = split_folders("promote", arguments)
        if len(folders) > 1:
            raise UserError(f"ssd promote takes one sweep, and {folders[1]} is a second: write settings as KEY=VALUE.")
        values: dict[str, Any] = dict(text.lstrip("+").partition("=")[::2] for text in typed)
        if inherited := set(values) & set(_INHERITED):
            raise UserError(f"{min(inherited)} comes from the sweep that is promoted: change it in that sweep.")
        finalists = Finalists(folders[0], values.get("top", 3), distinct_weights=True)
        defaults = list(_DEFAULTS)
        if values.get("backbone.frozen", "").lower() == "true":
            defaults = [text for text in defaults if "backbone" not in text]
        if "augment" in values:
            defaults = [text for text in defaults if not text.startswith("augment")]
        return cls(finalists), [*defaults, *take_options(typed, "top")[1], finalists.override]

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        parent = self.finalists.parent(config).config
        config = super().complete(config, typed)
        kept = [key for key in ("logger", "monitor") if not any(name.split(".")[0] == key for name in typed)]
        config = merged(without(config, *kept), {key: parent[key] for key in kept})
        return self.finalists.with_data_paths(config, typed)

    def check_files(self, job: Job) -> str:
        self.finalists.name(job)
        job.before = self.finalists.parent(job.config).metrics.get(job.config["monitor"])
        return super().check_files(job)
