"""Selects the runs of a study, groups them into variants, and finds the keys in which the variants differ."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from ssd_lightning.config import REPLICATE_KEYS, Config, label, leaves, unknown_key, without
from ssd_lightning.errors import UserError, suggest
from ssd_lightning.report.variant import Variant, table_value
from ssd_lightning.runs.differences import VERSION_KEYS, comparable_settings
from ssd_lightning.runs.folder import Run
from ssd_lightning.runs.sweep_folder import read_runs


def select_runs(folders: Sequence[Path], only: Mapping[str, Sequence[str]]) -> list[list[Run]]:
    """Returns each folder's runs, without those that give a key of `only` a value that is not listed there."""
    sweeps = [read_runs(folder.expanduser().resolve()) for folder in folders]
    if not only:
        return sweeps

    values = {}
    comparable = _comparable_configs(sweeps)
    for run in chain(*sweeps):
        versions = {key: value for key, value in comparable[run.folder].items() if key in VERSION_KEYS}
        flat = dict(leaves(run.config)) | versions | run.swept
        values[run.folder] = {key: label(value) for key, value in flat.items()}

    for key, wanted in only.items():
        _check_selection(key, wanted, list(chain(*sweeps)), values)
        left_out = {folder for folder, own in values.items() if key in own and own[key] not in wanted}
        sweeps = [[run for run in runs if run.folder not in left_out] for runs in sweeps]
    for folder, runs in zip(folders, sweeps, strict=True):
        if not runs:
            raise UserError(f"No run of {folder} has those values: leave that folder out.")
    return sweeps


def group_runs(sweeps: Sequence[Sequence[Run]]) -> tuple[list[Variant], list[str]]:
    """Returns the variants of these sweeps' runs in launch order, and the keys in which the variants differ."""
    configs = _comparable_configs(sweeps)
    found: dict[str, Variant] = {}
    by_sweep = [[_add_run(run, configs[run.folder], found) for run in runs] for runs in sweeps]
    variants = list(found.values())
    keys = _distinguishing_keys(variants, by_sweep)
    for variant in variants:
        variant.swept = _values_of(variant, keys)
    return variants, keys


def _check_selection(key: str, wanted: Sequence[str], runs: Sequence[Run], values: Mapping[Path, Config]) -> None:
    """Raises a UserError unless runs can be selected by this key, and each wanted value occurs among them."""
    known_keys = dict.fromkeys(name for run in runs for name in values[run.folder])
    if key not in known_keys:
        raise unknown_key(key, ["out", *known_keys])
    known_values = dict.fromkeys(values[run.folder][key] for run in runs if key in values[run.folder])
    for value in wanted:
        if value not in known_values:
            raise UserError(f"No run has {key}={value}: {suggest(value, known_values)}")
    for run in runs:
        # A stored config holds a group's content, and not the name of the choice.
        if key not in run.swept and isinstance(run.config.get(key), dict):
            raise UserError(
                f"{run.sweep} does not sweep {key}: leave it out, or choose by a key such as {key}._target_."
            )


def _comparable_configs(sweeps: Sequence[Sequence[Run]]) -> dict[Path, Config]:
    """Returns the flat config of the run in each folder, in a form that is equal only where runs may be pooled."""
    runs = list(chain(*sweeps))
    return {run.folder: config for run, config in zip(runs, comparable_settings(runs), strict=True)}


def _add_run(run: Run, config: Config, variants: dict[str, Variant]) -> Variant:
    """Adds a run to its variant, which is added to `variants` if it is new, and returns that variant."""
    key = config.get("seed", 0), config.get("data.fold") or 0
    shared = without(config, *REPLICATE_KEYS)
    if "from" in run.swept:
        # A finalist's checkpoint differs with its seed, so the variant and sweep that it came from stand for it.
        parent_sweep = Path(shared.pop("checkpoint")).parents[1]
        shared |= {"from": run.swept["from"], "of": str(parent_sweep)}

    # A second run with the same seed is not a replicate. It gets a row of its own, named by its sweep or its folder.
    for extra in ({}, {"sweep": run.sweep}, {"run": run.folder.name}):
        variant = variants.setdefault(json.dumps(shared | extra, sort_keys=True), Variant(shared | extra))
        earlier = variant.runs_by_key.get(key)
        if not earlier or earlier.status != "finished" or earlier.identity == run.identity:
            break
    if key not in variant.runs_by_key or run.status == "finished":
        variant.runs_by_key[key] = run
    return variant


def _distinguishing_keys(variants: Sequence[Variant], by_sweep: Sequence[Sequence[Variant]]) -> list[str]:
    """Returns the swept keys, those that differ between whole sweeps, and any more that make each name unique."""
    keys = [key for variant in variants for run in variant.runs for key in run.swept if key not in REPLICATE_KEYS]
    keys += [key for key in VERSION_KEYS if key in variants[0].config]

    constants = [_common_values([variant.config for variant in sweep]) for sweep in by_sweep]
    keys += [key for key in _differing_keys(constants) if all(key in config for config in constants)]
    keys = list(dict.fromkeys(keys))

    by_name = defaultdict(list)
    for variant in variants:
        by_name[json.dumps(_values_of(variant, keys))].append(variant.config)
    for configs in by_name.values():
        keys += _differing_keys(configs)
    return list(dict.fromkeys(keys))


def _values_of(variant: Variant, keys: Sequence[str]) -> Config:
    values = variant.config | {key: value for run in variant.runs for key, value in run.swept.items()}
    return {key: table_value(values.get(key, "")) for key in keys}


def _common_values(configs: Sequence[Config]) -> Config:
    differing = _differing_keys(configs)
    return {key: value for key, value in configs[0].items() if key not in differing}


def _differing_keys(configs: Sequence[Config]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
