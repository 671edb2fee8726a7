"""Finds a misspelt key before torch is imported, by reading the constructors from their source.

It speaks only where it is sure. Every job is still checked in full, against the imported classes.
"""

from collections.abc import Sequence
from itertools import product

from ssd_lightning.cli.composer import COMMAND_KEYS, Composer, task_overrides
from ssd_lightning.cli.constructors import OURS, settings_in_source
from ssd_lightning.config import Config, merged
from ssd_lightning.errors import UserError
from ssd_lightning.sweep.jobs import unknown_part

_TRAINER = "pytorch_lightning.Trainer"
_CHOSEN_BY_A_CHECKPOINT = ("backbone", "head", "matcher", "coder", "loss", "augment", "optimizer", "schedule", "logger")


def refuse_misspelt(composer: Composer, top: Sequence[str]) -> None:
    """`top` are the command's top-level keys."""
    typed = {text: composer.parse(text) for text in task_overrides(composer.master.hydra)}
    values = {text: each for text, each in typed.items() if text.startswith("++")}
    keys = [each.key_or_group for each in values.values() if each.key_or_group not in COMMAND_KEYS]
    groups = [each for text, each in typed.items() if text not in values]
    if (
        composer.master.hydra.sweeper.get("params")
        or "trust" in keys
        or any("_target_" in text for text in typed)
        or any(each.is_sweep_override() and not each.is_choice_sweep() for each in groups)
    ):
        return  # which classes read the keys is not known yet
    if "checkpoint" in keys:
        keys = [key for key in keys if key.partition(".")[0] not in _CHOSEN_BY_A_CHECKPOINT]
    choices = [
        [f"{each.get_key_element()}={value}" for value in each.sweep_string_iterator()]
        if each.is_sweep_override()
        else [str(each.input_line)]
        for each in groups
    ]
    errors: dict[str, UserError] = {}
    for chosen in product(*choices):
        config = merged({"nms": {"_target_": f"{OURS}model.NMS"}}, composer.unresolved(chosen))
        unknown = {key: found[1] for key in keys if (found := unknown_part(config, top, key, _settings))}
        if not (keys := list(unknown)):  # each is read by some variant
            return
        errors = unknown | errors
    raise errors[keys[0]]


def _settings(node: Config, key: str) -> list[str] | None:
    target = str(node["_target_"])
    return settings_in_source(target) if target == _TRAINER or target.startswith(OURS) else None
