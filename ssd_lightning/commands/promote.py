"""`ssd promote` fine-tunes a sweep's best checkpoints, as a sweep of its own."""

from collections.abc import Collection, Sequence
from typing import Any

from ssd_lightning.commands.arguments import split_folders, take_options
from ssd_lightning.commands.finalists import Finalists
from ssd_lightning.commands.train import Train
from ssd_lightning.config import Config, merged, without
from ssd_lightning.errors import UserError
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import builders

# These were tuned on validation images, in experiments/studies/shortcuts.
_DEFAULTS = ("backbone.frozen=false", "optimizer.lr=0.001", "augment=zoom", "data.fraction=1.0")
_TRANSFORMER_RATE, _CONVOLUTIONAL_RATE = 0.01, 0.2  # of a backbone, as multiples of the head's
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
        return cls(finalists), [*_DEFAULTS, *take_options(typed, "top")[1], finalists.override]

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        parent = self.finalists.parent(config).config
        config = super().complete(config, typed)
        kept = [key for key in ("logger", "monitor") if not any(name.split(".")[0] == key for name in typed)]
        config = merged(without(config, *kept), {key: parent[key] for key in kept})
        if parent.get("teacher"):
            config |= {key: parent[key] for key in ("teacher", "unlabelled") if key not in typed}
        if not {"trainer.max_epochs", "trainer.max_steps"} & set(typed):
            length = {key: parent["trainer"].get(key, -1) for key in ("max_epochs", "max_steps")}
            config = merged(config, {"trainer": length})
        if "optimizer.backbone_rate" not in typed:
            rate = self._cached(lambda: _backbone_rate(config), "rate", config["backbone"])
            config = merged(config, {"optimizer": {"backbone_rate": rate}})
        return self.finalists.with_data_paths(config, typed)

    def check_files(self, job: Job) -> str:
        self.finalists.name(job)
        job.before = self.finalists.parent(job.config).metrics.get(job.config["monitor"])
        return super().check_files(job)


def _backbone_rate(config: Config) -> float:
    """Returns the rate for a backbone. The one that suits convolutions would wipe out a transformer's pretraining."""
    backbone, _ = builders.build_backbone(config)
    has_attention = any("Attention" in type(layer).__name__ for layer in backbone.modules())
    return _TRANSFORMER_RATE if has_attention else _CONVOLUTIONAL_RATE
