"""A job is one variant's config, with what the user typed to get it."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from ssd_lightning import limits
from ssd_lightning.config import Config, label, merged, settings_of, unknown_key, without
from ssd_lightning.errors import UserError
from ssd_lightning.runs.provenance import Provenance

REQUIRED_TRAINING_KEYS = (
    *("data", "augment", "backbone", "head", "anchors", "matcher", "coder", "loss", "optimizer", "schedule"),
    *("ema", "nms", "monitor", "trainer", "logger", "seed", "checkpoint", "trust"),
)
# The config of an earlier version's run lacks these.
OPTIONAL_TRAINING_KEYS = ("cuda_graphs", "joint", "teacher", "unlabelled")
TRAINING_KEYS = (*REQUIRED_TRAINING_KEYS, *OPTIONAL_TRAINING_KEYS)


@dataclass
class Job:
    """One config, and how it came about.

    Attributes:
        swept: The values of the swept keys that it reads.
        typed: The keys that were given a value.
        typed_keys: Those, and the config groups that were given a choice.
        unread: For each typed key that nothing in its config reads, the error that says so.
        choices: The name of the YAML file that was chosen for each config group, where that is known.
        provenance: Its data, checkpoint and code, once it is checked.
        identity: Stands for its settings and its provenance.
        before: If it is promoted, the score of the run that it starts from.
    """

    config: Config
    swept: dict[str, Any] = field(default_factory=dict)
    typed: list[str] = field(default_factory=list)
    typed_keys: list[str] = field(default_factory=list)
    unread: dict[str, UserError] = field(default_factory=dict)
    choices: dict[str, Any] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)
    identity: str = ""
    before: float | None = None

    def drop_unread_keys(self, top_level_keys: Sequence[str]) -> None:
        """Takes the typed keys that nothing reads out of the config, so that equal jobs look equal."""
        config = self.config
        for key in self.typed:
            if found := _unread_part(config, top_level_keys, key):
                part, self.unread[key] = found
                self.config = without(self.config, part)
                self.swept.pop(key, None)

    def for_each_fold(self) -> list["Job"]:
        """Returns a job for each fold of a cross-validation, or else this job alone."""
        data = self.config["data"]
        if type(data.get("folds")) is not int or data["folds"] < 2 or data.get("fold") is not None:
            return [self]
        return [
            replace(
                self,
                config=merged(deepcopy(self.config), {"data": {"fold": fold}}),
                swept=self.swept | {"data.fold": fold},
            )
            for fold in range(min(data["folds"], limits.FOLDS))
        ]

    @property
    def folder_name(self) -> str:
        parts = (f"{key.rpartition('.')[2]}-{_tail(label(value))}" for key, value in self.swept.items())
        readable = "_".join(re.sub(r"[^A-Za-z0-9.-]+", ".", part.replace("[", "")).strip(".") for part in parts)
        return f"{readable[:80].lstrip('.-') or 'run'}_{self.identity}"


def require_read(jobs: Sequence[Job]) -> None:
    """Refuses a typed key that no variant reads. One that only some variants read is fine."""
    for key, error in (entry for job in jobs for entry in job.unread.items()):
        if all(key in job.unread for job in jobs if key in job.typed):
            raise error


def _unread_part(config: Config, top_level_keys: Sequence[str], key: str) -> tuple[str, UserError] | None:
    """Returns the start of `key` that nothing reads, and the error that says so."""
    if key == "anchors.zoom" and config.get("anchors", {}).get("scales") is not None:
        return key, UserError("anchors.zoom has no effect beside anchors.scales: change those, or set them to null.")
    if key == "anchors.grids" and config.get("anchors", {}).get("strides") is not None:
        return key, UserError("anchors.grids has no effect beside anchors.strides: change those, or set them to null.")
    if key == "data.tile_overlap" and config["data"].get("tile") is None:
        return key, UserError("data.tile_overlap has no effect without tiles: add data.tile=PIXELS, or remove it.")
    if (
        key == "optimizer.backbone_rate"
        and "optimizer" in config
        and (config["backbone"].get("frozen") or not (config["backbone"].get("pretrained") or config["checkpoint"]))
    ):
        return key, UserError(f"{key} is for a pretrained backbone that is trained: add backbone.frozen=false.")
    if key == "backbone.freeze_at" and config["backbone"].get("frozen"):
        return key, UserError(f"{key} is for a backbone that is trained: add backbone.frozen=false, or remove it.")
    if key == "joint" and config.get("joint") is True and config["backbone"].get("frozen"):
        return key, UserError("joint=true is for a backbone that is trained: add backbone.frozen=false, or remove it.")
    node: Any = config
    known: Sequence[str] | None = top_level_keys
    prefix = ""
    for name in key.split("."):
        if known is not None and name not in (*known, "_target_"):
            rest = key.removeprefix(prefix + name)
            return prefix + name, unknown_key(key, [prefix + setting + rest for setting in known])
        node = node.get(name) if isinstance(node, dict) else None
        known = settings_of(node, prefix + name) if isinstance(node, dict) and "_target_" in node else None
        prefix += f"{name}."
    return None


def _tail(value: str) -> str:
    """Returns the last part of a path, which says more than its start."""
    return value.removesuffix("/best.ckpt").rstrip("/").rpartition("/")[2][:30]
