"""A job is one variant's config. Keys that nothing in it reads are taken out, so that equal jobs look equal."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ssd_lightning.config import Config, label, settings_of, unknown_key, without
from ssd_lightning.errors import UserError
from ssd_lightning.runs.provenance import Provenance


@dataclass
class Job:
    """One config, and how it came about.

    Attributes:
        swept: The values of the swept keys that it reads.
        typed: For each typed key, None if it is read, or else why not.
        typed_keys: The keys and the config groups that were given a value.
        choices: The name of the YAML file that was chosen for each config group, where that is known.
        provenance: Its data, checkpoint and code, once it is checked.
        identity: Stands for its settings and its provenance.
        before: If it is promoted, the score of the run that it starts from.
    """

    config: Config
    swept: dict[str, Any] = field(default_factory=dict)
    typed: dict[str, UserError | None] = field(default_factory=dict)
    typed_keys: list[str] = field(default_factory=list)
    choices: dict[str, Any] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)
    identity: str = ""
    before: float | None = None

    @classmethod
    def of(cls, config: Config, top: Sequence[str], typed: Sequence[str], swept: Mapping[str, Any]) -> "Job":
        """`top` are the command's top-level keys, and `typed` the keys that were given a value."""
        job = cls(config)
        for key in typed:
            unread, job.typed[key] = _unread(config, top, key) or (None, None)
            if unread:
                job.config = without(job.config, unread)
        job.swept = {key: value for key, value in swept.items() if job.typed.get(key) is None}
        return job

    @property
    def folder_name(self) -> str:
        parts = (f"{key.rpartition('.')[2]}-{_tail(label(value))}" for key, value in self.swept.items())
        readable = "_".join(re.sub(r"[^A-Za-z0-9.-]+", ".", part.replace("[", "")).strip(".") for part in parts)
        return f"{readable[:80].lstrip('.-') or 'run'}_{self.identity}"


def require_read(jobs: Sequence[Job]) -> None:
    """A typed key that only some variants read is fine. One that none reads is a mistake."""
    for key in dict.fromkeys(key for job in jobs for key in job.typed):
        errors = [job.typed[key] for job in jobs if key in job.typed]
        if errors[0] and all(errors):
            raise errors[0]


def _unread(config: Config, top: Sequence[str], key: str) -> tuple[str, UserError] | None:
    """The part of `key` that nothing reads, and the error that says so."""
    if key == "anchors.zoom" and config.get("anchors", {}).get("scales") is not None:
        return key, UserError("anchors.zoom has no effect beside anchors.scales: change those, or set them to null.")
    if (
        key == "optimizer.backbone_rate"
        and "optimizer" in config
        and (config["backbone"].get("frozen") or not (config["backbone"].get("pretrained") or config["checkpoint"]))
    ):
        return key, UserError(f"{key} is for a pretrained backbone that is trained: add backbone.frozen=false.")
    return unknown_part(config, top, key, settings_of)


def unknown_part(
    config: Config, top: Sequence[str], key: str, settings: Callable[[Config, str], Sequence[str] | None]
) -> tuple[str, UserError] | None:
    """The start of `key` that no constructor takes, and the error that says so. `settings` gives a node's keys."""
    node: Any = config
    known: Sequence[str] | None = top
    prefix = ""
    for name in key.split("."):
        if known is not None and name not in (*known, "_target_"):
            rest = key.removeprefix(prefix + name)
            return prefix + name, unknown_key(key, [prefix + setting + rest for setting in known])
        node = node.get(name) if isinstance(node, dict) else None
        known = settings(node, prefix + name) if isinstance(node, dict) and "_target_" in node else None
        prefix += f"{name}."
    return None


def _tail(value: str) -> str:
    """The end of a path says more than its start."""
    return value.removesuffix("/best.ckpt").rstrip("/").rpartition("/")[2][:30]
