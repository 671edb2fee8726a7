"""Keeping training and scoring apart: leaked images, and the validation images that are held out."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ssd_lightning.data.checks import Problems
from ssd_lightning.data.records import Records

_HELD_OUT, _MOST_HELD_OUT = 0.2, 500


class Division:
    """Of the three splits as they are listed. Images are the same if their files' content is, where that is known."""

    def __init__(self, train: Records, val: Records, test: Records, by_content: bool) -> None:
        self._parts = parts = train, val, test
        contents = np.concatenate([part.contents for part in parts])
        # Where every file is the same, they are placeholders and not copies.
        self._by_content = bool(by_content and len(contents) and (contents != contents[0]).any())
        keys = contents if self._by_content else np.concatenate([part.keys for part in parts])
        self._numbers = np.split(np.unique(keys, return_inverse=True)[1], np.cumsum([len(train), len(val)]))

    @cached_property
    def holds_out(self) -> bool:
        """Whether the validation split is missing or lies inside the training split."""
        return bool(np.isin(self._numbers[1], self._numbers[0]).all())

    def train_and_val(
        self, holdout: float | None, fraction: float, seed: int, held_out: Sequence[int], problems: Problems
    ) -> dict[str, Records]:
        """The arguments are `DetectionDataModule`'s."""
        (ours, of_val, of_test), (train, val, _) = self._numbers, self._parts
        leaked = np.isin(ours, of_test if self.holds_out else np.concatenate([of_val, of_test]))
        problems.add("Images left out of training, because validation or test has them too", train, leaked.nonzero()[0])
        train, ours, rng = train.of_images(~leaked), ours[~leaked], np.random.default_rng(seed)
        if self.holds_out:
            share = len(train) * holdout if holdout else min(len(train) * _HELD_OUT, _MOST_HELD_OUT)
            turns = _earliest(_earliest(rng.permutation(len(train)), ours), _originals(train))
            held = np.isin(turns, np.sort(turns)[: max(1, round(share))])
            if self._by_content and (before := np.isin(train.contents, np.array(held_out, dtype=np.uint64))).any():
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


def _originals(records: Records) -> np.ndarray:
    """Roboflow exports a photograph's augmented copies as NAME.rf.HASH."""
    names = [key.partition(b".rf.")[0] for key in records.keys.tolist()]
    return np.unique(np.array(names, dtype=bytes), return_inverse=True)[1]
