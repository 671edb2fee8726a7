"""Pure functions that decide which jobs share work."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from ssd_lightning.runs.config import Config, without

T = TypeVar("T")

MEMBER_KEYS = ("anchors", "head", "matcher", "coder", "loss", "ema", "optimizer.lr", "optimizer.weight_decay")


def plan(
    configs: Sequence[Config], largest: int, slots: Callable[[Config], int] = lambda _: 1
) -> list[list[list[int]]]:
    """Groups of trainings, each training a list of the jobs (by their place in `configs`) that differ only in `nms`.

    Args:
        largest: The most trainings in a group.
        slots: How many groups of such a job it takes to keep every device busy. Groups are split until none is idle.
    """
    trainings = _alike(range(len(configs)), lambda job: without(configs[job], "nms"))
    shareable = _alike(trainings, lambda jobs: _shared(configs[jobs[0]]))
    parts = [-(-len(alike) // largest) for alike in shareable]
    at_once = min(map(slots, configs), default=1)
    while sum(parts) % at_once:
        fullest = max(range(len(parts)), key=lambda index: len(shareable[index]) / parts[index])
        if parts[fullest] == len(shareable[fullest]):
            break
        parts[fullest] += 1
    # Dealt out in turn: neighbours in a sweep cost about the same, so the parts do too.
    return [alike[start::count] for alike, count in zip(shareable, parts, strict=True) for start in range(count)]


def _shared(config: Config) -> Config:
    """What trainings must agree on to be a group. Under float16 they would share a loss scale."""
    frozen = config.get("backbone", {}).get("frozen") and config["trainer"]["precision"] != "16-mixed"
    # A user's callback, such as early stopping, acts on the whole group, and so does a limit on time.
    sharing = frozen and "optimizer" in config and not any(map(config["trainer"].get, ("callbacks", "max_time")))
    return without(config, "nms", *(MEMBER_KEYS if sharing else ()))


def _alike(items: Sequence[T], common: Callable[[T], Config]) -> list[list[T]]:
    found = defaultdict(list)
    for item in items:
        found[json.dumps(common(item))].append(item)
    return list(found.values())
