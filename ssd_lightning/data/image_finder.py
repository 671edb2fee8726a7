"""Which file is each labelled image. Labels state names, and paths that were true on another machine."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from ssd_lightning.data.images import IMAGE_SUFFIXES
from ssd_lightning.data.layout import folder_of, split_of
from ssd_lightning.data.records import Records, text_column
from ssd_lightning.errors import UserError, listing

_PHOTOS = ("images", "jpegimages")
_PERHAPS_MASKS = ("masks", "trimaps", "segmentations", "labels")
_MASKS = re.compile(r"segmentation(class|object)", re.IGNORECASE)  # where VOC and CVAT keep them, named as the images


class _Label(NamedTuple):
    home: str  # an XML file's folder, or a JSON file, whose own name may say its split
    own_name: str  # an XML file's, which comes before the name that it states
    stated: str


class ImageFinder:
    """Names match whatever their case, extension and Unicode form. Among namesakes, the nearest is taken."""

    def __init__(self, root: Path, images: Sequence[str]) -> None:
        is_mask = cache(lambda folder: _MASKS.match(Path(folder).name))
        self._images = [path for path in images if not is_mask(folder_of(path))]
        self._by_stem: dict[str, tuple[str, ...]] = {}
        for path in self._images:
            name = stem(path)
            self._by_stem[name] = (*self._by_stem.get(name, ()), path)
        self._split = cache(lambda path: re.sub(r"\d", "", split_of(path, root) or ""))
        self._nearness = cache(self._measure)

    def paths(self, records: Records, own_names: bool) -> np.ndarray:
        """A column of the images' paths, empty where one is missing."""
        decode = cache(os.fsdecode)
        rows = zip(records.sources.tolist(), records.ids.tolist(), records.files.tolist(), strict=True)
        labels = [
            _Label(folder_of(decode(source)), os.fsdecode(name), os.fsdecode(file))
            if own_names
            else _Label(decode(source), "", os.fsdecode(file))
            for source, name, file in rows
        ]
        picks = self._settled(labels, [*map(self._nearest, labels)])
        picks = self._with_their_neighbours(labels, self._in_their_split(labels, picks))
        return text_column(self._one_each(labels, picks))

    def _nearest(self, label: _Label) -> Sequence[str]:
        names = (label.own_name, label.stated) if label.own_name else (label.stated,)
        for name in names:
            if paths := self._by_stem.get(stem(name)) or self._by_stem.get(stem(unquote(name))):
                if len(paths) == 1:
                    return paths
                fits = {path: self._fit(label, path) for path in paths}
                best = max(fits.values())
                return list({folder_of(path): path for path in reversed(paths) if fits[path] == best}.values())
        return ()

    def _settled(self, labels: list[_Label], nearest: list[Sequence[str]]) -> list[str]:
        """A tie between folders that hold none of its neighbours' images means that the image is missing."""
        if ties := [(label.home, paths) for label, paths in zip(labels, nearest, strict=True) if len(paths) > 1]:
            usual: dict[str, set[str]] = defaultdict(set)
            for label, paths in zip(labels, nearest, strict=True):
                usual[label.home].update(map(folder_of, paths if len(paths) == 1 else ()))
            for home, paths in ties:
                if not usual[home] or usual[home] & set(map(folder_of, paths)):
                    raise UserError(
                        f"An image of {home} could be {listing(paths)}: choose the folder with data.images."
                    )
        return [paths[0] if len(paths) == 1 else "" for paths in nearest]

    def _in_their_split(self, labels: list[_Label], picks: list[str]) -> list[str]:
        """A namesake in another split's folder is another image, unless the labels name that folder.

        JSON files that lie in no split's folder may also divide the images of one between them.
        """

        def at_home(label: _Label, path: str) -> bool:
            ours, theirs = self._split(label.home), self._split(folder_of(path))
            return not theirs or ours in theirs or _tail(label.stated, path) > 0

        kept = [path if at_home(label, path) else "" for label, path in zip(labels, picks, strict=True)]
        may_divide = labels and not labels[0].own_name and not self._split(folder_of(labels[0].home))
        return picks if may_divide and not any(kept) else kept

    def _with_their_neighbours(self, labels: list[_Label], picks: list[str]) -> list[str]:
        """Where names repeat, a stray among the images of other labels' folder is a namesake of a missing image."""
        if len(self._by_stem) == len(self._images):
            return picks
        groups = [
            (label.home, "" if label.own_name else folder_of("/" + label.stated.replace("\\", "/"))) for label in labels
        ]
        folders: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for group, path in zip(groups, picks, strict=True):
            folders[group][folder_of(path)] += bool(path)
        usual = {group: max(each, key=each.__getitem__) for group, each in folders.items()}
        taken = set(usual.values())
        return [
            "" if folder_of(path) != usual[group] and folder_of(path) in taken else path
            for group, path in zip(groups, picks, strict=True)
        ]

    def _one_each(self, labels: list[_Label], picks: list[str]) -> list[str]:
        """An image that several labels lead to belongs to those that fit it best."""
        claims, counts = defaultdict(list), Counter(picks)
        for place, path in enumerate(picks):
            if path and counts[path] > 1:
                claims[path].append(place)
        for path, rivals in claims.items():
            fits = {
                place: (stem(labels[place].own_name) == stem(path), self._fit(labels[place], path)) for place in rivals
            }
            best = max(fits.values())
            if len(homes := {labels[place].home: 0 for place in rivals if fits[place] == best}) > 1:
                raise UserError(f"{path} has rival labels in {listing(homes)}: choose with data.annotations.")
            for place in rivals:
                picks[place] = path if fits[place] == best else ""
        return picks

    def _fit(self, label: _Label, path: str) -> tuple[int, ...]:
        no_mask, *near = self._nearness(label.home, folder_of(path))
        as_stated = label.stated.strip().casefold().endswith(path[path.rfind(".") :].casefold())
        in_split = self._split(folder_of(path)) in ("", self._split(label.home))
        return no_mask, in_split and as_stated, near[0], _tail(label.stated, path), *near[1:]

    def _measure(self, home: str, folder: str) -> tuple[int, ...]:
        ours, theirs = Path(home).parts, Path(folder).parts
        near = _alike(ours, theirs), len(set(ours) & set(theirs)), theirs[-1].lower() in _PHOTOS
        no_mask = home == folder or theirs[-1].lower() not in _PERHAPS_MASKS
        return no_mask, home == folder, self._split(home) == self._split(folder), *near


def stem(name: str) -> str:
    name = name[max(name.rfind("/"), name.rfind("\\")) + 1 :].strip().casefold()
    name = name if name.isascii() else unicodedata.normalize("NFC", name)
    return name[:dot] if name[(dot := name.rfind(".")) :] in IMAGE_SUFFIXES else name


def _tail(stated: str, path: str) -> int:
    """How many of the folders around the file they agree on."""
    return _alike(*(text.casefold().replace("\\", "/").split("/")[-2::-1] for text in (stated, path)))


def _alike(a: Sequence[str], b: Sequence[str]) -> int:
    """How many parts they start with in common."""
    return next((place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
