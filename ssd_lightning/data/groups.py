"""Groups of related images, which must not be divided between training and evaluation."""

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

    Images have the same source if they are copies of one photo, or share a group of `data.group_by`.
    Such images always stay in the same split.

    Args:
        copies: Pairs [P, 2] of equal files, and of Roboflow's copies.
        user_groups: Pairs [P, 2] that share a group of `data.group_by`.
        near_duplicates: Pairs [P, 2] that look alike. A long chain of them, such as a video, can be cut.

    Attributes:
        group: A number for each image, shared by all the images that a chain of any kind of pair connects.
    """

    def __init__(self, count: int, copies: np.ndarray, user_groups: np.ndarray, near_duplicates: np.ndarray) -> None:
        self._near_duplicates = near_duplicates
        self._graph = _graph(count, copies, user_groups, near_duplicates)
        self._photo = connected_components(_graph(count, copies), directed=False)[1]
        self._source = connected_components(_graph(count, copies, user_groups), directed=False)[1]
        self.group = connected_components(self._graph, directed=False)[1]

    def with_same_source(self, images: np.ndarray) -> np.ndarray:
        """Returns the mask extended by all the images of the same sources."""
        return np.isin(self._source, self._source[images])

    def with_near_duplicates(self, images: np.ndarray) -> np.ndarray:
        """Returns the mask extended by the same sources, their direct near-duplicates, and the copies of those."""
        reached = self.with_same_source(images)
        touching = reached[self._near_duplicates].any(axis=1)
        reached[self._near_duplicates[touching]] = True
        return np.isin(self._photo, self._photo[reached])

    def with_whole_groups(self, images: np.ndarray) -> np.ndarray:
        """Returns the mask extended by every image that a chain of pairs connects to it."""
        return np.isin(self.group, self.group[images])

    def segment(self, start: int, allowed: np.ndarray, size: int) -> np.ndarray:
        """Returns the allowed images nearest to `start` in its group: whole sources, until there are `size` images."""
        nearest = breadth_first_order(self._graph, start, directed=False, return_predecessors=False)
        sources, first, counts = np.unique(
            self._source[nearest[allowed[nearest]]], return_index=True, return_counts=True
        )
        order = first.argsort()
        needed = counts[order].cumsum().searchsorted(size) + 1
        return np.isin(self._source, sources[order[:needed]]) & allowed


def check_group_by(group_by: str | None) -> None:
    """Raises a `UserError` unless `group_by` is unset, `folder` or a regular expression."""
    try:
        re.compile(group_by or "")
    except re.error as error:
        raise UserError(
            f"should be {FOLDER} or a regular expression, not {group_by!r} ({error}).", "group_by"
        ) from None


def copy_pairs(records: Records, identities: np.ndarray) -> np.ndarray:
    """Returns pairs [P, 2] that have equal `identities`, or that Roboflow made from the same original."""
    originals = [original_name(path) if _ROBOFLOW_MARKER in _name(path) else None for path in _paths(records)]
    return np.concatenate([_pairs_with_equal(identities.tolist()), _pairs_with_equal(originals)])


def user_group_pairs(records: Records, group_by: str | None, problems: Problems) -> np.ndarray:
    """Returns pairs [P, 2] that `data.group_by` puts in one group."""
    if not group_by or not len(records):
        return _pairs_with_equal([])
    paths = _paths(records)
    if group_by == FOLDER:
        return _pairs_with_equal([folder_of(path) for path in paths])
    matches = [re.search(group_by, _name(path)) for path in paths]
    if not any(matches):
        raise UserError(
            f"data.group_by={group_by} matches no image's name, such as {_name(paths[0])}: "
            f"give a regular expression that does, or {FOLDER}."
        )
    unmatched = np.flatnonzero([match is None for match in matches])
    problems.add_images("Images whose names data.group_by does not match", records, unmatched)
    return _pairs_with_equal([match and (match.groups() or match[0]) for match in matches])


def original_name(path: str) -> str:
    """Returns an image's file name without its extension, and without the hash that Roboflow adds to each copy."""
    name, marker, _ = _name(path).partition(_ROBOFLOW_MARKER)
    return name if marker else name.rpartition(".")[0]


def _paths(records: Records) -> list[str]:
    """Returns each image's path. Where only the labels are there, its id stands in for its name."""
    columns = records.image_files.tolist(), records.label_files.tolist(), records.ids.tolist()
    return [
        os.fsdecode(image_file) if image_file else folder_of(os.fsdecode(label_file)) + os.sep + os.fsdecode(image_id)
        for image_file, label_file, image_id in zip(*columns, strict=True)
    ]


def _name(path: str) -> str:
    return path.rpartition(os.sep)[2]


def _pairs_with_equal(keys: Sequence[object]) -> np.ndarray:
    """Returns pairs [P, 2] that link each image to the first one with the same key. None links nothing."""
    first: dict[object, int] = {}
    pairs = [(first.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None]
    return np.array(pairs, dtype=int).reshape(-1, 2)


def _graph(count: int, *kinds: np.ndarray) -> csr_array:
    pairs = np.concatenate(kinds)
    return coo_array((np.ones(len(pairs), bool), tuple(pairs.T.astype(np.int32))), (count, count)).tocsr()
