"""Groups of related images, which must not be divided between training and scoring."""

import os
import re
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ssd_lightning.data.layout import folder_of
from ssd_lightning.errors import UserError

FOLDER = "folder"


def check_group_by(group_by: str | None) -> None:
    """Raises a `UserError` unless it is unset, `folder` or a regular expression."""
    try:
        re.compile(group_by or "")
    except re.error as error:
        raise UserError(
            f"should be {FOLDER} or a regular expression, not {group_by!r} ({error}).", "group_by"
        ) from None


def user_groups(paths: Sequence[str], group_by: str) -> list[str | None]:
    """Returns the name of each image's group under `data.group_by`, or None where the pattern does not match."""
    if group_by == FOLDER:
        return [folder_of(path) for path in paths]
    pattern = re.compile(group_by)
    matches = (pattern.search(path.rpartition(os.sep)[2]) for path in paths)
    return [match and repr(match.groups() or match[0]) for match in matches]


def roboflow_originals(paths: Sequence[str]) -> list[str | None]:
    """Returns the NAME of each image that Roboflow exported as NAME.rf.HASH, and None for the others."""
    parts = (path.rpartition(os.sep)[2].partition(".rf.") for path in paths)
    return [name if marker else None for name, marker, _ in parts]


def pairs_with_equal(keys: Sequence[object]) -> np.ndarray:
    """Returns [P, 2] indices that link each image to the first one with the same key. None links nothing."""
    first: dict[object, int] = {}
    pairs = [(first.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None]
    return np.array(pairs, dtype=int).reshape(-1, 2)


def connected_groups(count: int, pairs: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a group number for each of `count` images. Images that a chain of pairs links have the same."""
    left, right = np.concatenate(pairs).T
    return connected_components(coo_array((np.ones(len(left), bool), (left, right)), (count, count)), False)[1]
