"""From the class names in the files to the classes that are trained."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ssd_lightning.data.checks import Problems
from ssd_lightning.errors import UserError, listing, suggest


def tidy(name: object) -> str:
    """Without stray spaces, and with its accents in one Unicode form."""
    return unicodedata.normalize("NFC", " ".join(str("" if name is None else name).replace("\u200b", "").split()))


@dataclass
class Choice:
    """The arguments are `DetectionDataModule`'s."""

    keep: Sequence[str] | None
    drop: Sequence[str]
    merge: Mapping[str, Sequence[str]]
    case_sensitive: bool

    def apply(self, stated: Mapping[str, int | None], problems: Problems) -> tuple[dict[str, str], dict[str, int]]:
        """What each stated name that stays becomes, and the id of each class, in the order of the labels.

        Classes without ids are numbered from 1 in alphabetical order. A merged class has the first id of its parts.
        """
        spaced: dict[str, str] = {}
        for name in sorted(stated, key=lambda name: (-len(name), name)):
            spaced.setdefault(name.replace(" ", ""), name)
        names = {name: spaced[name.replace(" ", "")] for name in stated}
        problems.name("Class names respaced to match another", [f"{a!r} to {b!r}" for a, b in names.items() if a != b])
        into = {part: whole for whole, parts in self.merge.items() for part in parts}
        _require("merge", into, stated)
        names = {name: into.get(name, into.get(same, same)) for name, same in names.items()}
        _require("keep", self.keep or (), names.values())
        _require("drop", self.drop, names.values())
        wanted = set(names.values() if self.keep is None else self.keep) - set(self.drop)
        names = {name: new for name, new in names.items() if new in wanted}

        alike = defaultdict(list)
        for name in sorted(wanted):
            alike[name.replace(" ", "").casefold()].append(name)
        for first, *others in alike.values():
            if others and not self.case_sensitive:
                merge = f"'data.merge={{{others[-1]}:[{','.join([first, *others[:-1]])}]}}'"
                remedy = f"join them with {merge}, or keep them apart with data.case_sensitive=true"
                raise UserError(f"The classes {listing(map(repr, [first, *others]))} differ only in case: {remedy}.")

        numbered = {name: place for place, name in enumerate(sorted(stated), 1)}
        numbered |= {name: number for name, number in stated.items() if number is not None}
        ids: dict[str, int] = {}
        for name in sorted(names, key=lambda name: numbered[name]):
            number = numbered[name]
            # Each COCO file numbers its categories itself, so two classes may have one id.
            ids.setdefault(names[name], 1 + max(ids.values()) if number in ids.values() else number)
        return names, ids


def _require(key: str, named: Iterable[str], known: Collection[str]) -> None:
    for name in named:
        if name not in known:
            raise UserError(f"data.{key} names {name!r}, which is not a class: {suggest(name, dict.fromkeys(known))}")
