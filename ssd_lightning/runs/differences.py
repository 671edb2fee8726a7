"""How runs differ from each other: in their settings, and in the versions of their code, data and checkpoint."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ssd_lightning.config import Config, leaves, without
from ssd_lightning.runs.folder import Run
from ssd_lightning.runs.provenance import NO_EFFECT, PATHS, Provenance

VERSION_KEYS = ("code_version", "data_version", "checkpoint_version")
_SETS_ANY_KEY = ("experiment", "checkpoint", "from")
_CHOOSES_IMAGES = ("data.", "split", "detections", "checkpoint", "teacher", "unlabelled")
_READS_THE_SAME_DATA = ("data.size", "data.keep_aspect", "data.tile", "data.tile_overlap", "data.batch_size")


def flat_settings(config: Config) -> Config:
    """Returns the settings that can change a result, by dotted key."""
    return dict(leaves(without(config, *NO_EFFECT)))


def comparable_settings(runs: Sequence[Run]) -> list[Config]:
    """Returns each run's flat settings, in a form that is equal only for runs that may be pooled.

    Runs that read the same content from different places get the same paths. If the runs have several versions of the
    code, or of the files at one path, each of them gets that key of `VERSION_KEYS`, which counts from 1.
    """
    settings = [flat_settings(run.config) | (run.reused.new_settings if run.reused else {}) for run in runs]
    for name, keys in PATHS.items():
        _unify_paths(keys, [getattr(run.provenance, name) for run in runs], settings)
    versions = (
        _code_versions(runs),
        _file_versions([_data_source(each) for each in settings], [run.provenance.data for run in runs]),
        _file_versions([each.get("checkpoint") for each in settings], [run.provenance.checkpoint for run in runs]),
    )
    for key, numbers in zip(VERSION_KEYS, versions, strict=True):
        if len(set(numbers)) > 1:
            for each, number in zip(settings, numbers, strict=True):
                each[key] = number
    return settings


def distinguishing_values(runs: Sequence[Run], one_command: bool) -> list[Config]:
    """Returns each run's values of the swept keys, and of every other setting in which the runs differ.

    The name of a config group's choice stands for the settings that come with it. A run lacks a key that it does not
    read. If the runs are those of `one_command`, they differ only through the swept keys.
    """
    settings = comparable_settings(runs)
    groups = {key.partition(".")[0] for each in settings for key in each if "." in key} | {"experiment"}
    keys = _unique(key for run in runs for key in run.swept)
    if one_command:
        return [_values(run, each, keys, groups) for run, each in zip(runs, settings, strict=True)]

    differing = [key for key in _unique(key for each in settings for key in each) if _differs(key, settings)]
    for key in _unique(key for run in runs for key in run.typed or ()):
        if key in groups:
            sets_a_difference = any(_may_set(key, other) for other in differing)
            shown = sets_a_difference and len({json.dumps(run.choices.get(key)) for run in runs}) > 1
        elif all(key in (run.typed or ()) for run in runs):  # one that does not read it was still given the same
            shown = key in differing and _differs(key, [each for each in settings if key in each])
        else:
            shown = key in differing
        if shown and key not in keys:
            keys.append(key)

    rows = [_values(run, each, keys, groups) for run, each in zip(runs, settings, strict=True)]
    for group in groups.intersection(keys) - {"experiment"}:
        _infer_choices(group, rows, settings, keys)
    choosing = [key for key in keys if key in groups or key in _SETS_ANY_KEY or key.endswith("._target_")]
    for key in differing:
        if key not in keys and key not in VERSION_KEYS and not _follows_from(choosing, key, rows, settings):
            for row, each in zip(rows, settings, strict=True):
                if key in each:
                    row[key] = each[key]
    return rows


def _values(run: Run, settings: Config, keys: Sequence[str], groups: set[str]) -> Config:
    known = settings | {group: name for group, name in run.choices.items() if group in groups} | run.swept
    return {key: known[key] for key in keys if key in known}


def _infer_choices(group: str, rows: list[Config], settings: Sequence[Config], keys: Sequence[str]) -> None:
    """Gives a run whose choice of a group is not on record that of another run with the same settings there."""
    nodes = [
        json.dumps({key: value for key, value in each.items() if _may_set(group, key) and key not in keys})
        for each in settings
    ]
    names = {node: row[group] for node, row in zip(nodes, rows, strict=True) if group in row}
    for node, row in zip(nodes, rows, strict=True):
        if group not in row and node in names:
            row[group] = names[node]


def _may_set(choosing_key: str, key: str) -> bool:
    return choosing_key in _SETS_ANY_KEY or key.startswith(f"{choosing_key.removesuffix('._target_')}.")


def _follows_from(choosing: Sequence[str], key: str, rows: Sequence[Config], settings: Sequence[Config]) -> bool:
    """Returns whether the rows already show a choice, such as a config group's, that decides a setting's value."""
    causes = [cause for cause in choosing if _may_set(cause, key) and all(cause in row for row in rows)]
    by_choice = defaultdict(list)
    for row, each in zip(rows, settings, strict=True):
        by_choice[json.dumps([row[cause] for cause in causes])].append(each)
    return not any(_differs(key, alike) for alike in by_choice.values())


def _differs(key: str, settings: Sequence[Config]) -> bool:
    return any(each.get(key) != settings[0].get(key) for each in settings)


def _unify_paths(keys: Sequence[str], contents: Sequence[str], settings: Sequence[Config]) -> None:
    first: dict[str, Config] = {}
    for content, each in zip(contents, settings, strict=True):
        if content:
            each |= first.setdefault(content, {key: each[key] for key in keys if key in each})


def _code_versions(runs: Sequence[Run]) -> list[int]:
    """Runs have the same version if they agree on every module that both use."""
    versions: list[Provenance] = []
    numbers = []
    for run in runs:
        code = Provenance(code=run.reused.code if run.reused else run.provenance.code)
        fitting = (index for index, version in enumerate(versions) if not version.changed_modules(code))
        if (index := next(fitting, len(versions))) == len(versions):
            versions.append(Provenance())
        versions[index].code |= code.code
        numbers.append(index + 1)
    return numbers


def _data_source(settings: Config) -> str:
    """Returns the settings that decide which images a run reads. A checkpoint has a say in what is held out."""
    deciding = {
        key: value
        for key, value in settings.items()
        if key.startswith(_CHOOSES_IMAGES) and key not in _READS_THE_SAME_DATA
    }
    return json.dumps({key: value for key, value in deciding.items() if value is not None}, sort_keys=True)


def _file_versions(sources: Sequence[Any], contents: Sequence[str]) -> list[int]:
    """Numbers the different contents that were read from each source. An unknown content counts as the first."""
    known: dict[Any, list[str]] = defaultdict(list)
    for source, content in zip(sources, contents, strict=True):
        if content and content not in known[source]:
            known[source].append(content)
    return [
        known[source].index(content) + 1 if content else 1 for source, content in zip(sources, contents, strict=True)
    ]


def _unique(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(keys))
