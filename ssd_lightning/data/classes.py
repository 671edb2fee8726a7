"""Choosing the classes to train on, from the class names in the label files."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ssd_lightning.data.checks import Problems
from ssd_lightning.errors import UserError, listing, suggest


@dataclass
class ClassSelection:
    """The arguments of `DetectionDataModule` that merge, keep and drop classes."""

    keep: Sequence[str] | None
    drop: Sequence[str]
    merge: Mapping[str, Sequence[str]]
    case_sensitive: bool

    def apply(self, stated: Mapping[str, int | None], problems: Problems) -> tuple[dict[str, str], dict[str, int]]:
        """Returns the new name of each stated class that stays, and the id of each new class in label order.

        Args:
            stated: The class names in the label files, with their ids if they have any.
        """
        respaced = _unify_spacing(stated)
        changes = [f"{old!r} to {new!r}" for old, new in respaced.items() if old != new]
        problems.add_names("Class names respaced to match another", changes)

        merged_into = {part: merged for merged, parts in self.merge.items() for part in parts}
        _require_known("merge", merged_into, stated)
        renames = {old: merged_into.get(old, merged_into.get(new, new)) for old, new in respaced.items()}

        _require_known("keep", self.keep or (), renames.values())
        _require_known("drop", self.drop, renames.values())
        selected = set(renames.values() if self.keep is None else self.keep) - set(self.drop)
        if not self.case_sensitive:
            _refuse_case_variants(selected)
        renames = {old: new for old, new in renames.items() if new in selected}
        return renames, _assign_ids(stated, renames)


def _unify_spacing(names: Collection[str]) -> dict[str, str]:
    """Returns, for each name, the longest of the names that differ from it only in spaces."""
    longest: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (-len(name), name)):
        longest.setdefault(name.replace(" ", ""), name)
    return {name: longest[name.replace(" ", "")] for name in names}


def _refuse_case_variants(names: Iterable[str]) -> None:
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[name.replace(" ", "").casefold()].append(name)
    for variants in spellings.values():
        if len(variants) > 1:
            *others, kept = map(_as_typed, variants)
            merge = shlex.quote(f"data.merge={{{kept}:[{','.join(others)}]}}")
            raise UserError(
                f"The classes {listing(map(repr, variants))} differ only in case: "
                f"join them with {merge}, or keep them apart with data.case_sensitive=true."
            )


def _as_typed(name: str) -> str:
    """Returns a class name as it is typed in a setting: in quotes, unless it is a word that means nothing else."""
    is_plain = re.fullmatch(r"[^\W\d]\w*", name) and name.lower() not in ("true", "false", "null", "inf", "nan")
    return name if is_plain else json.dumps(name, ensure_ascii=False)


def stated_ids(stated: Mapping[str, int | None]) -> dict[str, int]:
    """Returns each class's id. Classes that the files give none are numbered from 1 in alphabetical order."""
    ids = {name: number for number, name in enumerate(sorted(stated), 1)}
    return ids | {name: id_ for name, id_ in stated.items() if id_ is not None}


def _assign_ids(stated: Mapping[str, int | None], renames: Mapping[str, str]) -> dict[str, int]:
    """Returns the id of each new class, which for a merged class is the lowest id of its parts."""
    old_ids = stated_ids(stated)
    ids: dict[str, int] = {}
    for name in sorted(renames, key=lambda name: old_ids[name]):
        id_ = old_ids[name]
        if id_ in ids.values():  # each label file may number its categories itself, so two classes can share an id
            id_ = max(ids.values()) + 1
        ids.setdefault(renames[name], id_)
    return ids


def _require_known(key: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UserError(f"data.{key} names {name!r}, which is not a class: {suggest(name, dict.fromkeys(known))}")
