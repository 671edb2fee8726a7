"""Pure functions that decide which jobs share work, and on which devices it runs."""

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
        slots: How many groups of such a job can run at once. Groups are split until none of those is idle.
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


def visible_gpus(setting: str | None, count: int) -> list[str]:
    """The names by which a worker's own CUDA_VISIBLE_DEVICES can choose among the `count` that the user's leaves."""
    return [name.strip() for name in setting.split(",")][:count] if setting else [str(index) for index in range(count)]


def assign(wanted: Sequence[int], free: Sequence[str]) -> dict[int, list[str]]:
    """Which of the waiting groups start now, and on which devices. `wanted` is how many each needs."""
    free, started = list(free), {}
    for place, count in enumerate(wanted):
        if count <= len(free):
            started[place], free = free[:count], free[count:]
    return started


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
