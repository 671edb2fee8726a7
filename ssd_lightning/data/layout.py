"""Listing the files below a folder, and recognising the names of splits in their paths."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ssd_lightning import limits
from ssd_lightning.data.images import IMAGE_SUFFIXES
from ssd_lightning.errors import UserError

WHOLE_SET = "all"  # the name of the only split of a data set that is not divided
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?P<split>trainval|train(?:ing)?|val(?:id(?:ation|ate)?)?|test(?:ing)?)"
    r"(?:set|data)?(?P<year>\d{4})?(?![a-z])"
)


def walk(top: Path) -> Iterator[str]:
    """Yields the files below a folder in sorted order. Links are followed, but not in circles.

    It skips hidden files, such as the `._` ones that a Mac leaves, and the output folders of our own commands.
    """
    count = 0
    stack = [(str(top), {os.path.realpath(top)})]
    while stack:
        folder, ancestors = stack.pop()
        is_top = len(ancestors) == 1
        try:
            entries = {
                entry.name: entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX"))
            }
        except OSError as error:
            if not is_top:  # such as lost+found
                continue
            raise UserError(f"{folder} cannot be opened ({error.strerror}): check its permissions.") from None
        if not is_top and {"run.json", "sweep.json"} & entries.keys():
            continue
        if "detections.json" in entries:  # the output of `ssd predict`
            entries.pop("annotated", None)
        count += len(entries)
        if count > limits.FILES:
            raise UserError(f"{top} holds more than the limit of {limits.FILES:,} files: name a folder inside it.")
        subfolders = []
        for name in sorted(entries):
            entry = entries[name]
            if not entry.is_dir():
                yield entry.path
            elif (real_path := os.path.realpath(entry)) not in ancestors:
                subfolders.append((entry.path, ancestors | {real_path}))
        stack += reversed(subfolders)


def files_by_suffix(top: Path) -> defaultdict[str, list[str]]:
    """Returns the files below a folder by their lower-case extension, with all the images under "image"."""
    files = defaultdict(list)
    for path in walk(top):
        suffix = path[path.rfind(".") :].lower()
        files["image" if suffix in IMAGE_SUFFIXES else suffix].append(path)
    return files


def folder_of(path: str) -> str:
    """Returns a file's folder. Paths are strings here, since a `Path` for each of COCO's images would take seconds."""
    return path[: path.rfind(os.sep)]


def stem_of(path: str) -> str:
    """Returns a file's name without its folder and its extension."""
    name = path[path.rfind(os.sep) + 1 :]
    return name.rpartition(".")[0] or name


def system_name(text: str) -> str:
    """Returns a file name that labels state as the system would list it. An ASCII locale lists UTF-8's raw bytes."""
    return text if text.isascii() else os.fsdecode(encode_name(text))


def encode_name(text: str) -> bytes:
    """Returns a name in the file system's encoding, or in UTF-8 if that encoding lacks some of its letters."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def split_in_path(path: str, root: Path, exactly: bool = False) -> str | None:
    """Returns the split that a path below `root` names, such as `train` or `val2017`, or None.

    A JSON file's own name decides first. Next comes the deepest folder whose whole name is a split's and then,
    unless `exactly` is set, the deepest folder whose name contains one.
    """
    parts = Path(path.removeprefix(str(root))).parts[::-1]
    splits = [split_in_name(part) for part in parts[:1] if part.lower().endswith(".json")]
    splits += [split_in_name(part, exactly=True) for part in parts]
    if not exactly:
        splits += [split_in_name(part) for part in parts]
    return next(filter(None, splits), None)


def in_different_splits(first: str, second: str) -> bool:
    """Returns whether the folders of two files both name a split, and not the same one."""
    first_split, second_split = (
        next(filter(None, (split_in_name(folder, exactly=True) for folder in re.split(r"[/\\]", path)[-2::-1])), "")
        for path in (first, second)
    )
    return not (first_split in second_split or second_split in first_split)


def split_in_name(name: str, exactly: bool = False) -> str | None:
    """Returns the split that a name contains (or is, if `exactly`): train, val, test or trainval, with any year."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("train val", "trainval")  # splits camelCase
    match = _SPLIT_NAME.fullmatch(words) if exactly else _SPLIT_NAME.search(words)
    if not match:
        return None
    short_name = re.sub("ing|id.*", "", match["split"])  # "training" becomes "train", and "validation" "val"
    return short_name + (match["year"] or "")
