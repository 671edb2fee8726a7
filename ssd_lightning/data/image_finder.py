"""Finding the file of each labelled image, when the labels state only a name or a path from another machine."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from ssd_lightning.data.images import IMAGE_SUFFIXES
from ssd_lightning.data.layout import folder_of, split_in_path, stem_of
from ssd_lightning.data.records import Records, text_column
from ssd_lightning.errors import UserError, listing

_IMAGE_FOLDERS = ("images", "jpegimages")
_LIKELY_MASK_FOLDERS = ("masks", "trimaps", "segmentations", "labels")
_MASK_FOLDER = re.compile(r"segmentation(class|object)", re.IGNORECASE)  # VOC's and CVAT's masks, named like the images
_KNOWN_KINDS = ("image", ".xml", ".json", ".txt", ".csv", ".yaml", ".yml")
_MISSING = ""


class _ImageReference(NamedTuple):
    """What the labels say about one image's file."""

    label_location: str  # the folder of the image's own label file, or the file that labels the whole split
    label_stem: str  # the name of the image's own label file, if it has one
    stated_path: str


class _FolderRank(NamedTuple):
    """How likely a folder is to hold the images of some labels. Earlier fields matter more."""

    not_masks: bool
    same_folder: bool
    same_split: bool
    common_prefix: int
    common_parts: int
    named_for_images: bool


class ImageFinder:
    """Matches labels to image files by name, whatever the case, extension and Unicode form.

    Among files of the same name, it takes the one that is named exactly, and then the one nearest to the labels.
    """

    def __init__(self, root: Path, image_paths: Sequence[str]) -> None:
        is_mask_folder = cache(lambda folder: _MASK_FOLDER.match(Path(folder).name))
        images = [path for path in image_paths if not is_mask_folder(folder_of(path))]
        self._root = str(root)
        self._by_stem: dict[str, tuple[str, ...]] = {}
        for path in images:
            stem = normalized_stem(path)
            self._by_stem[stem] = (*self._by_stem.get(stem, ()), path)
        self._names_repeat = len(self._by_stem) < len(images)
        self._split_of = cache(lambda path: re.sub(r"\d", "", split_in_path(path, root) or ""))  # without its year
        self._folder_rank = cache(self._compute_folder_rank)

    def find_paths(self, records: Records, one_file_per_image: bool) -> np.ndarray:
        """Returns a text column [N] of the images' paths, empty where an image is missing."""
        return text_column(self._find(_image_references(records, one_file_per_image)))

    def find_for_label_files(self, label_files: Sequence[str]) -> list[str]:
        """Returns the path of the image that each label file is named after, or "" if that is missing."""
        return self._find([_ImageReference(folder_of(path), stem_of(path), "") for path in label_files])

    def _find(self, references: list[_ImageReference]) -> list[str]:
        candidates = [self._best_candidates(reference) for reference in references]
        paths = _resolve_ties(references, candidates)
        paths = self._drop_other_splits(references, paths)
        if self._names_repeat:
            paths = _drop_strays(references, paths)
        return self._resolve_shared_images(references, paths)

    def _best_candidates(self, reference: _ImageReference) -> Sequence[str]:
        """Returns the files of the right name that rank highest, with at most one from each folder."""
        names = [reference.label_stem, reference.stated_path] if reference.label_stem else [reference.stated_path]
        for name in names:
            paths = self._by_stem.get(normalized_stem(name)) or self._by_stem.get(normalized_stem(unquote(name)))
            if not paths:
                continue
            if len(paths) == 1:
                return paths
            if exact := self._stated_exactly(reference, paths):
                return exact
            ranks = {path: self._rank(reference, path) for path in paths}
            best_rank = max(ranks.values())
            first_by_folder = {folder_of(path): path for path in reversed(paths) if ranks[path] == best_rank}
            return list(first_by_folder.values())
        return ()

    def _stated_exactly(self, reference: _ImageReference, paths: Sequence[str]) -> list[str]:
        """Returns the file to which a stated path with folders leads, from the label file's folder or from the root."""
        stated = reference.stated_path.replace("\\", "/")
        if reference.label_stem or "/" not in stated.removeprefix("./"):
            return []
        starts = folder_of(reference.label_location), self._root
        literal = [os.path.normpath(os.path.join(start, stated)) for start in starts]  # noqa: PTH118
        return [path for path in literal if path in paths][:1]

    def _drop_other_splits(self, references: list[_ImageReference], paths: list[str]) -> list[str]:
        """Drops the files in another split's folder, which are different images unless the labels name that folder."""

        def is_in_own_split(reference: _ImageReference, path: str) -> bool:
            image_split = self._split_of(folder_of(path))
            if not image_split or self._split_of(reference.label_location) in image_split:
                return True
            return common_parent_folders(reference.stated_path, path) > 0

        kept = [
            path if is_in_own_split(reference, path) else _MISSING
            for reference, path in zip(references, paths, strict=True)
        ]
        if references and not any(kept):
            # Files such as annotations/train.json and annotations/val.json may divide one folder's images among them.
            first = references[0]
            if not first.label_stem and not self._split_of(folder_of(first.label_location)):
                return paths
        return kept

    def _resolve_shared_images(self, references: list[_ImageReference], paths: list[str]) -> list[str]:
        """Gives a file that several labels lead to only to those that rank it highest."""
        counts = Counter(paths)
        claimants = defaultdict(list)
        for index, path in enumerate(paths):
            if path and counts[path] > 1:
                claimants[path].append(index)
        for path, indices in claimants.items():
            ranks = {}
            for index in indices:
                same_name = normalized_stem(references[index].label_stem) == normalized_stem(path)
                ranks[index] = (same_name, self._rank(references[index], path))
            best_rank = max(ranks.values())
            locations = dict.fromkeys(references[i].label_location for i in indices if ranks[i] == best_rank)
            if len(locations) > 1:
                raise UserError(f"{path} has labels in each of {listing(locations)}: choose with data.annotations.")
            for index in indices:
                if ranks[index] != best_rank:
                    paths[index] = _MISSING
        return paths

    def _rank(self, reference: _ImageReference, path: str) -> tuple[int, ...]:
        """Returns a sort key that is higher the more likely `path` is the image that the labels mean."""
        folder = self._folder_rank(reference.label_location, folder_of(path))
        # A label file such as a.png.xml states its image's extension in its own name.
        own_suffix = reference.label_stem[reference.label_stem.rfind(".") :].lower()
        named = reference.label_stem if own_suffix in IMAGE_SUFFIXES else reference.stated_path
        has_stated_suffix = named.strip().casefold().endswith(path[path.rfind(".") :].casefold())
        in_own_split = self._split_of(folder_of(path)) in ("", self._split_of(reference.label_location))
        name = path[path.rfind(os.sep) + 1 :]
        stated_name = reference.stated_path.strip().replace("\\", "/").rpartition("/")[2]
        return (
            folder.not_masks,
            in_own_split and has_stated_suffix,
            folder.same_folder,
            common_parent_folders(reference.stated_path, path),
            folder.same_split,
            folder.common_prefix,
            folder.common_parts,
            folder.named_for_images,
            reference.label_stem in (name, stem_of(path)),
            name == stated_name,
        )

    def _compute_folder_rank(self, label_location: str, folder: str) -> _FolderRank:
        label_parts = Path(label_location).parts
        folder_parts = Path(folder).parts
        folder_name = folder_parts[-1].lower()
        return _FolderRank(
            not_masks=label_location == folder or folder_name not in _LIKELY_MASK_FOLDERS,
            same_folder=label_location == folder,
            same_split=self._split_of(label_location) == self._split_of(folder),
            common_prefix=_common_prefix_length(label_parts, folder_parts),
            common_parts=len(set(label_parts) & set(folder_parts)),
            named_for_images=folder_name in _IMAGE_FOLDERS,
        )


def normalized_stem(path: str) -> str:
    """Returns a file's name without its folder or image extension, in lower case and in one Unicode form."""
    name = path[max(path.rfind("/"), path.rfind("\\")) + 1 :].strip()
    if not name.isascii():
        # Under an ASCII locale the name holds UTF-8's raw bytes, which this turns into letters.
        name = unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="surrogateescape"))
    name = name.casefold()
    dot = name.rfind(".")
    return name[:dot] if name[dot:] in IMAGE_SUFFIXES else name


def refuse_unknown_image_format(missing_names: Iterable[str], files: Mapping[str, list[str]]) -> None:
    """Raises a `UserError` if images that seem missing are among the `files`, in a format that is not read."""
    names = set(map(normalized_stem, missing_names))
    for suffix, paths in files.items():
        for path in paths if suffix not in _KNOWN_KINDS else ():
            if not names.isdisjoint([normalized_stem(path), normalized_stem(stem_of(path))]):
                raise UserError(f"{path} is not in an image format that is read: convert the images to PNG or TIFF.")


def _image_references(records: Records, one_file_per_image: bool) -> list[_ImageReference]:
    decode_repeated = cache(os.fsdecode)
    references = []
    columns = records.label_files.tolist(), records.ids.tolist(), records.image_files.tolist()
    for label_file, image_id, stated_path in zip(*columns, strict=True):
        if one_file_per_image:
            location, stem = folder_of(os.fsdecode(label_file)), os.fsdecode(image_id)
        else:
            location, stem = decode_repeated(label_file), ""
        references.append(_ImageReference(location, stem, os.fsdecode(stated_path)))
    return references


def _resolve_ties(references: list[_ImageReference], candidates: list[Sequence[str]]) -> list[str]:
    """Returns each image's only candidate, and raises a `UserError` for an ambiguous match.

    A tie is not ambiguous if the other images of the same labels all lie elsewhere: that image is missing.
    """
    pairs = list(zip(references, candidates, strict=True))
    if ties := [(reference.label_location, paths) for reference, paths in pairs if len(paths) > 1]:
        used_folders: dict[str, set[str]] = defaultdict(set)
        for reference, paths in pairs:
            if len(paths) == 1:
                used_folders[reference.label_location].add(folder_of(paths[0]))
        for location, paths in ties:
            if not used_folders[location] or used_folders[location] & set(map(folder_of, paths)):
                raise UserError(
                    f"An image of {location} could be {listing(paths)}: choose the folder with data.images."
                )
    return [paths[0] if len(paths) == 1 else _MISSING for paths in candidates]


def _drop_strays(references: list[_ImageReference], paths: list[str]) -> list[str]:
    """Drops a file that lies in the main folder of other labels: it only has the same name as a missing image."""
    groups = []
    for reference in references:
        stated_folder = "" if reference.label_stem else folder_of("/" + reference.stated_path.replace("\\", "/"))
        groups.append((reference.label_location, stated_folder))
    folder_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for group, path in zip(groups, paths, strict=True):
        folder_counts[group][folder_of(path)] += 1 if path else 0
    main_folder = {group: counts.most_common(1)[0][0] for group, counts in folder_counts.items()}
    main_folders = set(main_folder.values())
    return [
        _MISSING if folder_of(path) != main_folder[group] and folder_of(path) in main_folders else path
        for group, path in zip(groups, paths, strict=True)
    ]


def common_parent_folders(stated_path: str, path: str) -> int:
    """Returns how many folders the two paths agree on, counting upwards from the file."""

    def parents(text: str) -> list[str]:
        return text.casefold().replace("\\", "/").split("/")[-2::-1]

    return _common_prefix_length(parents(stated_path), parents(path))


def _common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
