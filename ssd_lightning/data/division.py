"""Keeping training and scoring apart: leaked images, and the validation images that are held out."""

import os
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ssd_lightning.data.checks import Problems
from ssd_lightning.data.groups import connected_groups, pairs_with_equal, roboflow_originals, user_groups
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError

_HELD_OUT, _MOST_HELD_OUT = 0.2, 500


class Division:
    """Of the three splits as they are listed. Images are the same if their files' content is, where that is known."""

    def __init__(self, train: Records, val: Records, test: Records, by_content: bool, group_by: str | None) -> None:
        self._parts = parts = train, val, test
        contents = np.concatenate([part.contents for part in parts])
        # Where every file is the same, they are placeholders and not copies.
        self._by_content = bool(by_content and len(contents) and (contents != contents[0]).any())
        keys = contents if self._by_content else np.concatenate([part.keys for part in parts])
        self._numbers = np.split(np.unique(keys, return_inverse=True)[1], np.cumsum([len(train), len(val)]))
        paths = [os.fsdecode(key) for part in parts for key in part.keys.tolist()]
        links = [keys.tolist(), roboflow_originals(paths), user_groups(paths, group_by) if group_by else []]
        groups = connected_groups(len(paths), [pairs_with_equal(names) for names in links])
        self._groups = np.split(groups, np.cumsum([len(train), len(val)]))

    @cached_property
    def holds_out(self) -> bool:
        """Whether the validation split is missing or lies inside the training split."""
        return bool(np.isin(self._numbers[1], self._numbers[0]).all())

    def train_and_val(
        self,
        holdout: float | None,
        fraction: float,
        seed: int,
        held_out: Sequence[int],
        trained_on: Sequence[int],
        problems: Problems,
    ) -> dict[str, Records]:
        """The arguments are `DetectionDataModule`'s."""
        (ours, of_val, of_test), (train, val, _) = self._groups, self._parts
        leaked = np.isin(ours, of_test if self.holds_out else np.concatenate([of_val, of_test]))
        problems.add("Images left out of training, because validation or test has them too", train, leaked.nonzero()[0])
        train, ours, rng = train.of_images(~leaked), ours[~leaked], np.random.default_rng(seed)
        if self.holds_out:
            share = len(train) * holdout if holdout else min(len(train) * _HELD_OUT, _MOST_HELD_OUT)
            turns = _earliest(rng.permutation(len(train)), ours)
            trained = np.isin(train.contents, np.array(trained_on, dtype=np.uint64)) & self._by_content
            unseen = ~np.isin(ours, ours[trained])
            if trained.any() and not unseen.any():
                raise UserError("The checkpoint was trained on every image that could be held out: set data.val.")
            held = np.isin(turns, np.sort(turns[unseen])[: max(1, round(share))])
            before = np.isin(train.contents, np.array(held_out, dtype=np.uint64)) & unseen
            if self._by_content and before.any():
                held = np.isin(turns, turns[before])
            train, val = train.of_images(~held), train.of_images(held)
        elif self._by_content and (shared := np.isin(of_val, of_test)).any() and not np.array_equal(of_val, of_test):
            problems.add("Validation images that the test split has too", val, shared.nonzero()[0])
        used = rng.permutation(len(train)) < max(1, round(fraction * len(train)))
        return {"train": train.of_images(used), "val": val}


def _earliest(turns: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each image takes the earliest turn of its group."""
    first = np.full(groups.max(initial=0) + 1, len(turns))
    np.minimum.at(first, groups, turns)
    return first[groups]
