"""Which combinations of the swept values a sweep runs."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ssd_lightning import limits
from ssd_lightning.config import REPLICATE_KEYS
from ssd_lightning.errors import UserError, suggest

Axis = list[tuple[str, ...]]  # the overrides for each of its values: one, or one for each paired key


def combinations(
    overrides: Mapping[str, Sequence[str]], swept: Sequence[str], paired: Any, one_key_at_a_time: bool
) -> list[tuple[str, ...]]:
    """Returns the overrides of each job.

    Args:
        overrides: For each typed key, an override for each of its values.
        swept: The keys that were typed as a sweep, even of one value.
        paired: `hydra.sweeper.paired`, the keys whose values go together.
        one_key_at_a_time: In place of every combination, give a baseline that sets no swept key, and then each value.
    """
    axes: dict[str, Axis] = {key: [(text,) for text in texts] for key, texts in overrides.items()}
    for first, *others in _paired_keys(paired, overrides, swept):
        axes[first] = list(zip(*(overrides[key] for key in (first, *others)), strict=True))
        axes = {key: axis for key, axis in axes.items() if key not in others}
    if one_key_at_a_time:
        ablated = [key for key in swept if key in axes and key not in REPLICATE_KEYS]
        if not ablated:
            raise UserError("An ablation needs values to try: write KEY=A,B, or KEY=choice(A) for a single one.")
        changes: Axis = [(), *(value for key in ablated for value in axes.pop(key))]
        axes = {"": changes} | axes
    if math.prod(map(len, axes.values())) > limits.VARIANTS:
        raise too_many_variants()
    return [tuple(itertools.chain(*values)) for values in itertools.product(*axes.values())]


def too_many_variants() -> UserError:
    return UserError(f"This sweep is past the limit of {limits.VARIANTS:,} variants: give fewer values.")


def _paired_keys(paired: Any, overrides: Mapping[str, Sequence[str]], swept: Sequence[str]) -> list[list[str]]:
    """Returns each set of keys that go together. The setting is one such list, or a list of them."""
    if not paired:
        return []
    sets = paired if isinstance(paired, list) and all(isinstance(keys, list) for keys in paired) else [paired]
    if not all(isinstance(keys, list) and len(keys) > 1 for keys in sets):
        raise UserError("hydra.sweeper.paired should list two or more keys, as in [data.size,optimizer.lr].")
    listed = [key for keys in sets for key in keys]
    for key in listed:
        if key not in swept:
            raise UserError(f"hydra.sweeper.paired names {key}, which is not swept: {suggest(str(key), swept)}")
        if listed.count(key) > 1:
            raise UserError(f"hydra.sweeper.paired names {key} twice: put all the keys that go with it in one list.")
    for keys in sets:
        if len({len(overrides[key]) for key in keys}) > 1:
            counts = " and ".join(f"{key} has {len(overrides[key])}" for key in keys)
            raise UserError(f"Paired keys need as many values each, but {counts}: add or remove values.")
    return sets
