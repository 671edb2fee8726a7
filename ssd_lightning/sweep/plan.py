"""Pure functions that decide which jobs share work."""

import json
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from ssd_lightning.config import JOINT_KEYS, Config, without

T = TypeVar("T")

MEMBER_KEYS = (*JOINT_KEYS, "ema", "optimizer.lr", "optimizer.weight_decay")
_MOST_TRAINED_BACKBONES = 4  # in a group, where each has its own weights, optimizer state and activations


def plan(
    configs: Sequence[Config], largest: int, slots: Callable[[Config], int] = lambda _: 1
) -> list[list[list[int]]]:
    """Returns groups of trainings. A training is the indices of the `configs` that differ only in `nms`.

    Args:
        largest: The most trainings in a group.
        slots: How many groups of such a job it takes to keep every device busy. Groups are split until none is idle.
    """
    trainings = _alike(range(len(configs)), lambda job: without(configs[job], "nms"))
    shareable = _alike(trainings, lambda jobs: _shared(configs[jobs[0]]))
    parts = [math.ceil(len(alike) / _largest(configs[alike[0][0]], largest)) for alike in shareable]
    at_once = min(map(slots, configs), default=1)
    # A joint group is not split for idle devices: each part would train a backbone, and the results would change.
    divisible = [index for index, alike in enumerate(shareable) if not configs[alike[0][0]].get("joint")]
    while divisible and sum(parts) % at_once:
        fullest = max(divisible, key=lambda index: len(shareable[index]) / parts[index])
        if parts[fullest] == len(shareable[fullest]):
            break
        parts[fullest] += 1
    return [
        group
        for alike, count in zip(shareable, parts, strict=True)
        for group in _deal(alike, count, mixed=bool(configs[alike[0][0]].get("joint")))
    ]


def _deal(items: Sequence[T], count: int, mixed: bool) -> list[list[T]]:
    """Deals items out in turn. Neighbours in a sweep cost about the same, so the parts do too.

    If `mixed`, each round has an order of its own. Otherwise a part could get just one value of the last swept key, and
    the luck of a joint backbone would pass for that key's effect.
    """
    parts: list[list[T]] = [[] for _ in range(count)]
    order, shuffler = list(parts), random.Random(0)
    for start in range(0, len(items), count):
        for part, item in zip(order, items[start : start + count], strict=False):
            part.append(item)
        if mixed:
            shuffler.shuffle(order)
    return parts


def _shared(config: Config) -> Config:
    """Returns the settings that trainings must agree on to be a group."""
    if config.get("joint"):
        return without(config, "nms", *JOINT_KEYS)
    trainer = config.get("trainer", {})
    # Trained backbones share only their loader. That is what limits a GPU, but on a CPU it is the smaller part.
    worthwhile = "optimizer" in config and (_is_frozen(config) or trainer.get("accelerator") == "cuda")
    # A loss scale under float16, a limit on time, and any callback but early stopping act on a whole group.
    coupled = trainer.get("precision") == "16-mixed" or trainer.get("max_time") or _has_group_callback(trainer)
    return without(config, "nms", *(MEMBER_KEYS if worthwhile and not coupled else ()))


def _has_group_callback(trainer: Config) -> bool:
    callbacks = trainer.get("callbacks") or []
    return not all(map(_is_early_stopping, callbacks if isinstance(callbacks, list) else [callbacks]))


def _is_early_stopping(callback: object) -> bool:
    """Returns whether this is Lightning's `EarlyStopping`, on a metric that each member of a group logs."""
    if not isinstance(callback, dict):
        return False
    is_lightnings = re.fullmatch(r"pytorch_lightning\.[\w.]*\bEarlyStopping", str(callback.get("_target_")))
    return bool(is_lightnings and re.fullmatch("val/[^/]+", str(callback.get("monitor"))))


def _largest(config: Config, group_size: int) -> int:
    shares_backbone = _is_frozen(config) or config.get("joint")
    return group_size if shares_backbone else min(group_size, _MOST_TRAINED_BACKBONES)


def _is_frozen(config: Config) -> bool:
    return bool(config.get("backbone", {}).get("frozen"))


def _alike(items: Sequence[T], common: Callable[[T], Config]) -> list[list[T]]:
    found = defaultdict(list)
    for item in items:
        found[json.dumps(common(item))].append(item)
    return list(found.values())
