"""What files lie below a folder, and which split a path speaks of."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ssd_lightning import limits
from ssd_lightning.data.images import IMAGE_SUFFIXES
from ssd_lightning.errors import UserError

WHOLE_SET = "all"  # the one split of a data set that has none
_SPLIT = re.compile(
    r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?:set|data)?(\d{4})?(?![a-z])"
)


def walk(top: Path) -> Iterator[str]:
    """The files below it, in order. Links are followed, but not in circles.

    Hidden files, such as the `._` ones that a Mac leaves, and the folders of our own results are passed over.
    """
    count, waiting = 0, [(str(top), {os.path.realpath(top)})]
    while waiting:
        folder, above = waiting.pop()
        try:
            entries = {
                entry.name: entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX"))
            }
        except OSError as error:
            if len(above) > 1:  # such as lost+found
                continue
            raise UserError(f"{folder} cannot be opened ({error.strerror}): check its permissions.") from None
        if len(above) > 1 and {"run.json", "sweep.json"} & entries.keys():
            continue
        if "detections.json" in entries:
            entries.pop("annotated", None)
        if (count := count + len(entries)) > limits.FILES:
            raise UserError(f"{top} holds more than the limit of {limits.FILES:,} files: name a folder inside it.")
        folders = []
        for name in sorted(entries):
            if not (entry := entries[name]).is_dir():
                yield entry.path
            elif (real := os.path.realpath(entry)) not in above:
                folders.append((entry.path, above | {real}))
        waiting += reversed(folders)


def by_kind(top: Path) -> dict[str, list[str]]:
    """The files below it by their extension in lower case, with all the images under "image"."""
    found = defaultdict(list)
    for path in walk(top):
        suffix = path[path.rfind(".") :].lower()
        found["image" if suffix in IMAGE_SUFFIXES else suffix].append(path)
    return found


def folder_of(path: str) -> str:
    """Paths are plain text here: a `Path` for each of COCO's images would take seconds."""
    return path[: path.rfind(os.sep)]


def split_of(path: str, root: Path, exactly: bool = False) -> str | None:
    """The split that a path below `root` names: train, val, test or trainval, and any year.

    A JSON file's name comes first, then a folder that is named for nothing else, and then any; the deepest of each.
    """
    parts = Path(path.removeprefix(str(root))).parts[::-1]
    file = [split_named(part) for part in parts[:1] if part.lower().endswith(".json")]
    loose = [] if exactly else [split_named(part) for part in parts]
    return next(filter(None, [*file, *(split_named(part, exactly=True) for part in parts), *loose]), None)


def split_named(name: str, exactly: bool = False) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("train val", "trainval")
    found = _SPLIT.fullmatch(words) if exactly else _SPLIT.search(words)
    return re.sub("ing|id.*", "", found[1]) + (found[2] or "") if found else None
