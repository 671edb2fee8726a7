"""Which images are related, and so must not be divided between training and scoring."""

import os
import re
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from ssd_lightning.data.checks import Problems
from ssd_lightning.data.layout import folder_of
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError

FOLDER = "folder"
_ROBOFLOW_MARKER = ".rf."  # Roboflow exports each copy of a photo as NAME.rf.HASH.jpg


class ImageGroups:
    """The relations among N images. Every mask that a method takes or returns is [N].

    Args:
        same_source: Pairs [P, 2] that are never separated: equal files, Roboflow's copies, and `data.group_by`.
        near_duplicates: Pairs [P, 2] that look alike. A long chain of them, such as a video, can be cut.

    Attributes:
        group: A number for each image, shared by all the images that a chain of either kind of pair connects.
    """

    def __init__(self, count: int, same_source: np.ndarray, near_duplicates: np.ndarray) -> None:
        self._near_duplicates = near_duplicates
        self._graph = _graph(count, np.concatenate([same_source, near_duplicates]))
        self._source = connected_components(_graph(count, same_source), directed=False)[1]
        self.group = connected_components(self._graph, directed=False)[1]

    def with_same_source(self, images: np.ndarray) -> np.ndarray:
        return np.isin(self._source, self._source[images])

    def with_near_duplicates(self, images: np.ndarray) -> np.ndarray:
        """Adds the images that have the source of one of these, or of a direct near-duplicate of one."""
        reached = self.with_same_source(images)
        reached[self._near_duplicates[reached[self._near_duplicates].any(axis=1)]] = True
        return self.with_same_source(reached)

    def with_whole_groups(self, images: np.ndarray) -> np.ndarray:
        return np.isin(self.group, self.group[images])

    def stretch(self, start: int, allowed: np.ndarray, size: int) -> np.ndarray:
        """Returns the `size` allowed images nearest to `start` in its group, with the others of their sources."""
        nearest = breadth_first_order(self._graph, start, directed=False, return_predecessors=False)
        chosen = np.zeros_like(allowed)
        chosen[nearest[allowed[nearest]][:size]] = True
        return self.with_same_source(chosen) & allowed


def check_group_by(group_by: str | None) -> None:
    """Raises a `UserError` unless it is unset, `folder` or a regular expression."""
    try:
        re.compile(group_by or "")
    except re.error as error:
        raise UserError(
            f"should be {FOLDER} or a regular expression, not {group_by!r} ({error}).", "group_by"
        ) from None


def same_source_pairs(records: Records, identities: np.ndarray, group_by: str | None, problems: Problems) -> np.ndarray:
    """Returns pairs [P, 2] that have equal `identities`, Roboflow's same original, or one group of `group_by`."""
    paths = _paths(records)
    originals = [original_name(path) if _ROBOFLOW_MARKER in _name(path) else None for path in paths]
    pairs = [_pairs_with_equal(identities.tolist()), _pairs_with_equal(originals)]
    if group_by == FOLDER:
        pairs.append(_pairs_with_equal([folder_of(path) for path in paths]))
    elif group_by and paths:
        pattern = re.compile(group_by)
        matches = [pattern.search(_name(path)) for path in paths]
        if not any(matches):
            raise UserError(
                f"data.group_by={group_by} matches no image's name, such as {_name(paths[0])}: "
                f"give a regular expression that does, or {FOLDER}."
            )
        unmatched = np.flatnonzero([match is None for match in matches])
        problems.add("Images whose names data.group_by does not match", records, unmatched)
        pairs.append(_pairs_with_equal([match and (match.groups() or match[0]) for match in matches]))
    return np.concatenate(pairs)


def original_name(path: str) -> str:
    """Returns an image's file name without its extension, and without the hash that Roboflow adds to each copy."""
    name, marker, _ = _name(path).partition(_ROBOFLOW_MARKER)
    return name if marker else name.rpartition(".")[0]


def _paths(records: Records) -> list[str]:
    """Returns each image's path. Where only the labels are there, its id stands in for its name."""
    return [
        os.fsdecode(file) if file else folder_of(os.fsdecode(source)) + os.sep + os.fsdecode(id_)
        for file, source, id_ in zip(
            records.files.tolist(), records.sources.tolist(), records.ids.tolist(), strict=True
        )
    ]


def _name(path: str) -> str:
    return path.rpartition(os.sep)[2]


def _pairs_with_equal(keys: Sequence[object]) -> np.ndarray:
    """Returns pairs [P, 2] that link each image to the first one with the same key. None links nothing."""
    first: dict[object, int] = {}
    pairs = [(first.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None]
    return np.array(pairs, dtype=int).reshape(-1, 2)


def _graph(count: int, pairs: np.ndarray) -> csr_array:
    return coo_array((np.ones(len(pairs), bool), tuple(pairs.T.astype(np.int32))), (count, count)).tocsr()
