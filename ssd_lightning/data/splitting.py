"""Keeping training and scoring apart: leaked images, and the validation images that are held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ssd_lightning.data.dataset_files import DatasetFiles
from ssd_lightning.data.groups import ImageGroups, copy_pairs, user_group_pairs
from ssd_lightning.data.near_duplicates import near_duplicate_pairs
from ssd_lightning.data.records import Records, joined
from ssd_lightning.data.signatures import recognised
from ssd_lightning.errors import UserError

_HELD_OUT, _MOST_HELD_OUT = 0.2, 500
_MOST_OVERSHOOT = 1.5  # a group is passed over if it would make the validation split this many times too large


@dataclass(frozen=True)
class SplitSettings:
    """The arguments of `DetectionDataModule` that decide which images train and which validate."""

    holdout: float | None
    fraction: float
    seed: int
    group_by: str | None
    held_out: Sequence[int]
    trained_on: Sequence[int]


class Division:
    """Chooses the training and validation images from the three splits as the data set lists them.

    Masks are over the images of the three splits, one split after another.
    """

    def __init__(
        self, source: DatasetFiles, train: Records, val: Records, test: Records, settings: SplitSettings
    ) -> None:
        self._source, self._settings, self._problems = source, settings, source.problems
        self._images = images = joined([train, val, test])
        split = np.repeat(np.arange(3), [len(train), len(val), len(test)])
        self._in_train, self._in_val, self._in_test = (split == number for number in range(3))
        # Where every file is the same, they are placeholders and not copies.
        self._by_content = source.need_images and len(np.unique(images.contents)) > 1
        self._identity = np.unique(images.contents if self._by_content else images.keys, return_inverse=True)[1]

    @cached_property
    def holds_out(self) -> bool:
        """Whether the validation split is missing or lies inside the training split."""
        return bool(np.isin(self._identity[self._in_val], self._identity[self._in_train]).all())

    @cached_property
    def train_and_val(self) -> dict[str, Records]:
        rng = np.random.default_rng(self._settings.seed)
        if self.holds_out:
            train = self._without_leaks(self._in_test)
            val = self._hold_out(train, rng)
            border = train & ~val & self._groups.with_near_duplicates(val)
            if (train & ~val & ~border).any():
                self._note("Images left out of training, because they nearly duplicate held-out ones", border)
                train = train & ~border
            else:
                self._note("Training images that nearly duplicate held-out ones, as they all look alike", border)
            train = train & ~val
        else:
            train, val = self._without_leaks(self._in_val | self._in_test), self._in_val
            if self._by_content and not np.array_equal(self._identity[val], self._identity[self._in_test]):
                self._note(
                    "Validation images that the test split has too", val & self._groups.with_same_source(self._in_test)
                )
        count = int(train.sum())
        train[train] = rng.permutation(count) < max(1, round(self._settings.fraction * count))
        return {"train": self._images.of_images(train), "val": self._images.of_images(val)}

    def trained_before(self) -> Records:
        """Returns the images that the checkpoint was, or may have been, trained on."""
        return self._images.of_images(self._trained)

    def count_trained_on(self, records: Records) -> int:
        """Returns how many of these images the checkpoint was trained on, or on a copy or a near-duplicate of."""
        if not self._by_content:
            return 0
        related = self._images.keys[self._groups.with_near_duplicates(self._trained)]
        return int((np.isin(records.keys, related) | recognised(records, self._settings.trained_on)).sum())

    @cached_property
    def _groups(self) -> ImageGroups:
        images, source = self._images, self._source
        user_groups = user_group_pairs(images, self._settings.group_by, self._problems)
        near_duplicates = np.zeros((0, 2), int)
        if self._by_content:
            near_duplicates = near_duplicate_pairs(images, (source.root, "near-duplicates"))
        return ImageGroups(len(images), copy_pairs(images, self._identity), user_groups, near_duplicates)

    @cached_property
    def _held_before(self) -> np.ndarray:
        """The images that the checkpoint was validated on."""
        return recognised(self._images, self._settings.held_out if self._by_content else ())

    @cached_property
    def _trained(self) -> np.ndarray:
        """The images that the checkpoint was trained on.

        If it records only its held-out images, and some of them are here, it may have trained on any of the others.
        """
        if not self._settings.trained_on and self._held_before.any():
            return ~self._held_before & ~self._in_test
        return recognised(self._images, self._settings.trained_on if self._by_content else ())

    def _without_leaks(self, scored: np.ndarray) -> np.ndarray:
        """Returns the training images, without those that are related to the `scored` ones."""
        leaked = self._in_train & self._groups.with_same_source(scored)
        train = self._in_train & ~leaked
        self._note("Images left out of training, because validation or test has them too", leaked)
        if self._settings.group_by and leaked.any() and not train.any():
            raise UserError(
                f"data.group_by={self._settings.group_by} puts every training image in a group with a validation or "
                "test image: choose a finer grouping, or set data.val=null data.test=null to hold groups out."
            )
        similar = train & self._groups.with_near_duplicates(scored)
        if 2 * similar.sum() > train.sum():  # these splits were drawn frame by frame, and cannot be repaired
            self._note(
                "Most training images nearly duplicate validation or test ones, which inflates scores. Join the splits "
                "in data.train, with data.val=null data.test=null, to divide them anew. Such images",
                similar,
            )
            return train
        self._note("Images left out of training, because they nearly duplicate validation or test ones", similar)
        return train & ~similar

    def _hold_out(self, train: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the validation images: the checkpoint's own if they are here, or else a seeded choice of groups."""
        groups, count = self._groups, int(train.sum())
        order = np.flatnonzero(train)[rng.permutation(count).argsort()]
        unseen = train & ~groups.with_near_duplicates(self._trained)
        in_unseen_groups = train & ~groups.with_whole_groups(self._trained)
        if (again := self._held_before & unseen).any():
            return again | (groups.with_whole_groups(again) & in_unseen_groups)
        if not self._settings.trained_on and (again := self._held_before & train).any():
            return again  # all have near-duplicates that it trained on, but any other image may be worse
        if count and not unseen.any():
            raise UserError(
                "The checkpoint was trained on every image of the training split, or on near-duplicates of them, so "
                "none can be held out: name a validation split with data.val, or add new images."
            )
        holdout = self._settings.holdout
        size = max(1, round(count * holdout if holdout else min(count * _HELD_OUT, _MOST_HELD_OUT)))
        val = self._whole_groups(order[in_unseen_groups[order]], size, count)
        if 2 * val.sum() < size and (rest := unseen & ~val).any():
            # What is left is too large a group to hold out whole, such as one long video.
            stretch = groups.stretch(order[rest[order]][0], rest, size - int(val.sum()))
            if (train & ~val & ~stretch).any() or not val.any():
                val = val | stretch
        if self._settings.group_by and val.sum() == count > 0:
            raise UserError(
                f"data.group_by={self._settings.group_by} puts all the training images in one group, so none can be "
                "held out: choose a finer grouping."
            )
        return val

    def _whole_groups(self, order: np.ndarray, size: int, total: int) -> np.ndarray:
        """Returns about `size` of the images in `order`, in whole groups that hold at most half of `total` each."""
        group = self._groups.group
        # A group takes the turn of its first image as listed, so that large groups are not favoured.
        listed = np.sort(order)
        _, first, sizes = np.unique(group[listed], return_index=True, return_counts=True)
        size_of = dict(zip(listed[first].tolist(), sizes.tolist(), strict=True))
        leaders = [image for image in order.tolist() if image in size_of]
        chosen, taken = [], 0
        for leader in leaders:
            if taken < size and taken + size_of[leader] <= _MOST_OVERSHOOT * size:
                chosen.append(leader)
                taken += size_of.pop(leader)
        if 2 * taken < size and (fitting := [leader for leader in leaders if 0 < 2 * size_of.get(leader, 0) <= total]):
            chosen.append(min(fitting, key=size_of.__getitem__))
        val = np.zeros(len(group), bool)
        val[order] = np.isin(group[order], group[chosen])
        return val

    def _note(self, what: str, images: np.ndarray) -> None:
        self._problems.add(what, self._images, np.flatnonzero(images))
