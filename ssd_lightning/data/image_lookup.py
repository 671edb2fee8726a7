"""Finding which of a split's images a saved detection means, from its id or its file's name."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from ssd_lightning.data.catalog import Catalog
from ssd_lightning.data.image_finder import common_parent_folders, normalized_stem
from ssd_lightning.data.layout import in_different_splits, stem_of, system_name
from ssd_lightning.errors import UserError, listing

LEFT_OUT = -1  # in place of the index of an image or a class that is not scored


class ImageLookup:
    """Gives indices into a split's records.

    Attributes:
        folders: The names of the folders in the images' paths.
        has_joined_entries: Whether the labels give some image several ids.
    """

    def __init__(self, catalog: Catalog, split: str) -> None:
        records = catalog.split(split)
        self._problems = catalog.problems
        self._paths: dict[int, str] = {}  # each image's file or, if that is missing, what its labels call it
        by_id: dict[str, set[int]] = defaultdict(set)
        index_of = {key: index for index, key in enumerate(records.keys.tolist())}
        for entries in catalog.image_entries(split):
            for id_bytes, stated_path, key in zip(*(column.tolist() for column in entries), strict=True):
                if (index := index_of.get(key)) is not None:
                    image_id = os.fsdecode(id_bytes)
                    by_id[image_id].add(index)
                    has_own_file = stem_of(os.fsdecode(records.label_files[index])) == image_id
                    path = records.image_files[index] or (id_bytes if has_own_file else stated_path)
                    self._paths[index] = os.fsdecode(path).replace("\\", "/")
        by_stem: dict[str, set[int]] = defaultdict(set)
        for index, path in self._paths.items():
            by_stem[normalized_stem(path)].add(index)
        self._by_id = _with_unpadded_numbers(by_id)
        self._by_stem = _with_unpadded_numbers(by_stem)
        self.has_joined_entries = len(by_id) > len(records)
        self.folders = {folder for path in self._paths.values() for folder in path.split("/")[:-1]}

    def has_id(self, index: int, image_id: str) -> bool:
        return index in self._by_id.get(system_name(image_id), ())

    def from_ids(self, image_ids: list[str], file: Path) -> np.ndarray:
        """Returns the index for each id. Some tools write a file's name, or the number in it, in place of the id."""
        by_id = {each: self._by_id.get(system_name(each), set()) for each in set(image_ids)}
        by_name = {each: self._by_stem.get(normalized_stem(each), set()) for each in by_id}
        matches = by_id
        if not all(by_id.values()):
            if not all(by_name.values()):
                unknown = sorted(each for each, found in by_id.items() if not found)
                raise UserError(f"{file} names images outside this split ({listing(unknown, 3)}): set split to theirs.")
            matches = by_name
            self._problems.add_names("Results whose image ids were read as file names", [str(file)])
        elif all(by_name.values()) and any(not by_id[each] & by_name[each] for each in by_id):
            problem = "Results read by the split's image ids, although those are the file names of other images too"
            self._problems.add_names(problem, [str(file)])
        if any(len(found) > 1 for found in matches.values()):
            raise UserError(f"The images of this split share ids, so {file} is ambiguous: score one split at a time.")
        index_of = {each: min(found) for each, found in matches.items()}
        return np.array([index_of[each] for each in image_ids], dtype=np.int64)

    def from_names(self, names: list[str], file: Path) -> np.ndarray:
        """Returns the index for each file name, or `LEFT_OUT` where it is not of this split.

        A name is the end of an image's path. Only if none is are they taken for paths from another machine.
        """
        for is_exact in (True, False):
            index_of = {name: self._find(name, is_exact) for name in sorted(set(names))}
            if found := [index for index in index_of.values() if index != LEFT_OUT]:
                break
        else:
            raise UserError(
                f"{file} names no image of this split, only {listing(index_of, 3)}: check data.root and split."
            )
        if len(set(found)) < len(found):
            shared = np.bincount(found).argmax()
            candidates = listing(name for name, index in index_of.items() if index == shared)
            raise UserError(
                f"{file} has several names that could be {self._paths[int(shared)]} ({candidates}): keep one."
            )
        outside = [name for name, index in index_of.items() if index == LEFT_OUT]
        self._problems.add_names("Images whose detections are not scored, because they are outside this split", outside)
        return np.array([index_of[name] for name in names], dtype=np.int64)

    def _find(self, name: str, is_exact: bool) -> int:
        stated = system_name(name).replace("\\", "/")
        matches = list(self._by_stem.get(normalized_stem(stated), ()))
        if is_exact:
            matches = [index for index in matches if f"/{self._paths[index]}".endswith("/" + stated.lstrip("/"))]
        else:
            matches = [index for index in matches if not in_different_splits(stated, self._paths[index])]
        ranks = {index: common_parent_folders(stated, self._paths[index]) for index in matches}
        best = [index for index, rank in ranks.items() if rank == max(ranks.values())]
        if len(best) > 1:
            raise UserError(f"This split has several images named {name}: predict on the folder above.")
        return best[0] if best else LEFT_OUT


def _with_unpadded_numbers(indices: dict[str, set[int]]) -> dict[str, set[int]]:
    """A JSON file that was converted from VOC has the id 4 for image 000004."""
    return {name.lstrip("0") or "0": found for name, found in indices.items() if name.isdigit()} | indices
