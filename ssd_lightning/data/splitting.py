"""Choosing the training and validation images, so that no scored image leaks into training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from ssd_lightning import limits
from ssd_lightning.data.dataset_files import DatasetFiles
from ssd_lightning.data.groups import ImageGroups, copy_pairs, user_group_pairs
from ssd_lightning.data.near_duplicates import near_duplicate_pairs
from ssd_lightning.data.records import Records, concatenate
from ssd_lightning.data.signatures import match_hashes
from ssd_lightning.errors import UserError

_DEFAULT_HOLDOUT = 0.2
_MAX_DEFAULT_HOLDOUT_IMAGES = 500
_MAX_OVERSHOOT = 1.5  # a group is skipped if it would make the validation split this many times too large

FoldCount = Annotated[int, Field(ge=2, le=limits.FOLDS)]


def check_folds(folds: int | None, fold: int | None, holdout: float | None) -> None:
    if folds is None:
        if fold is not None:
            raise UserError("needs the number of folds: add data.folds=5.", "fold")
    elif fold is None:
        raise UserError(f"takes {folds} runs: add -m to run them all, or choose one with data.fold=0.", "folds")
    elif fold >= folds:
        raise UserError(f"should be from 0 to {folds - 1}, not {fold}.", "fold")
    elif holdout:
        raise UserError("has no effect beside data.folds: remove it.", "holdout")


@dataclass(frozen=True)
class SplitOptions:
    """The arguments of `DetectionDataModule` that decide which images train and which validate."""

    holdout: float | None
    fraction: float
    seed: int
    group_by: str | None
    folds: int | None
    fold: int
    held_out: Sequence[int]
    trained_on: Sequence[int]


class Splitter:
    """Chooses the training and validation images from the three splits as the data set lists them.

    Sets of images are boolean masks over the three splits, one split after another.
    """

    def __init__(self, files: DatasetFiles, train: Records, val: Records, test: Records, options: SplitOptions) -> None:
        self._files = files
        self._options = options
        self._images = concatenate([train, val, test])
        role = np.repeat(["train", "val", "test"], [len(train), len(val), len(test)])
        self._in_train = role == "train"
        self._in_val = role == "val"
        self._in_test = role == "test"
        # If every file has the same content, the files are placeholders and not copies.
        self._compare_content = files.need_images and len(np.unique(self._images.content_hashes)) > 1
        keys = self._images.content_hashes if self._compare_content else self._images.keys
        _, self._identity = np.unique(keys, return_inverse=True)  # equal for the same image

    @cached_property
    def holds_out(self) -> bool:
        """Whether the validation split is missing or lies inside the training split."""
        return bool(np.isin(self._identity[self._in_val], self._identity[self._in_train]).all())

    @cached_property
    def train_and_val(self) -> dict[str, Records]:
        """The records that train and those that validate."""
        rng = np.random.default_rng(self._options.seed)
        if self.holds_out:
            train = self._train_without_leaks(self._in_test)
            val = self._hold_out(train, rng)
            train = self._without_near_duplicates(train & ~val, val)
        else:
            train = self._train_without_leaks(self._in_val | self._in_test)
            val = self._in_val
            val_is_test = np.array_equal(self._identity[val], self._identity[self._in_test])
            if self._compare_content and not val_is_test:
                shared = val & self._groups.with_same_source(self._in_test)
                self._report("Validation images that the test split has too", shared)
        count = int(train.sum())
        train[train] = rng.permutation(count) < max(1, round(self._options.fraction * count))
        return {"train": self._images.select_images(train), "val": self._images.select_images(val)}

    def trained_before(self) -> Records:
        """Returns the images that the checkpoint was, or may have been, trained on."""
        return self._images.select_images(self._previously_trained)

    def related_to(self, records: Records) -> Records:
        """Returns the images that share a source with one of these, or nearly duplicate it."""
        return self._images.select_images(self._groups.with_near_duplicates(np.isin(self._images.keys, records.keys)))

    def count_trained_on(self, records: Records) -> int:
        """Returns how many of these images the checkpoint was trained on, counting copies and near-duplicates."""
        if not self._compare_content:
            return 0
        related = self._images.keys[self._groups.with_near_duplicates(self._previously_trained)]
        return int((np.isin(records.keys, related) | match_hashes(records, self._options.trained_on)).sum())

    @cached_property
    def _groups(self) -> ImageGroups:
        images = self._images
        user_groups = user_group_pairs(images, self._options.group_by, self._files.problems)
        near_duplicates = np.zeros((0, 2), int)
        if self._compare_content:
            near_duplicates = near_duplicate_pairs(images, (self._files.root, "near-duplicates"))
        return ImageGroups(len(images), copy_pairs(images, self._identity), user_groups, near_duplicates)

    @cached_property
    def _previously_held_out(self) -> np.ndarray:
        """The images that the checkpoint was validated on."""
        return match_hashes(self._images, self._options.held_out if self._compare_content else ())

    @cached_property
    def _previously_trained(self) -> np.ndarray:
        """The images that the checkpoint was trained on.

        If it records only its held-out images, and some of them are here, it may have trained on any of the others.
        """
        if not self._options.trained_on and self._previously_held_out.any():
            return ~self._previously_held_out & ~self._in_test
        return match_hashes(self._images, self._options.trained_on if self._compare_content else ())

    def _train_without_leaks(self, scored: np.ndarray) -> np.ndarray:
        """Returns the training images, without those that are related to the `scored` ones."""
        leaked = self._in_train & self._groups.with_same_source(scored)
        train = self._in_train & ~leaked
        self._report("Images left out of training, because validation or test has them too", leaked)
        if self._options.group_by and leaked.any() and not train.any():
            raise UserError(
                f"data.group_by={self._options.group_by} puts every training image in a group with a validation or "
                "test image: choose a finer grouping, or set data.val=null data.test=null to hold groups out."
            )
        similar = train & self._groups.with_near_duplicates(scored)
        if 2 * similar.sum() > train.sum():  # these splits were drawn frame by frame, and cannot be repaired
            self._report(
                "Most training images nearly duplicate validation or test ones, which inflates scores. Join the splits "
                "in data.train, with data.val=null data.test=null, to split them again. Such images",
                similar,
            )
            return train
        self._report("Images left out of training, because they nearly duplicate validation or test ones", similar)
        return train & ~similar

    def _without_near_duplicates(self, train: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        """Returns `train` without the near-duplicates of the held-out images, unless nothing would be left."""
        similar = train & self._groups.with_near_duplicates(held_out)
        if not (train & ~similar).any():
            self._report("Training images that nearly duplicate held-out ones, as they all look alike", similar)
            return train
        self._report("Images left out of training, because they nearly duplicate held-out ones", similar)
        return train & ~similar

    def _hold_out(self, train: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the validation images: the checkpoint's own if they are here, or else a seeded choice of groups."""
        groups = self._groups
        count = int(train.sum())
        shuffled = np.flatnonzero(train)[rng.permutation(count).argsort()]
        unseen = train & ~groups.with_near_duplicates(self._previously_trained)
        in_unseen_groups = train & ~groups.with_whole_groups(self._previously_trained)

        if (reused := self._previously_held_out & unseen).any():
            return reused | (groups.with_whole_groups(reused) & in_unseen_groups)
        if not self._options.trained_on and (reused := self._previously_held_out & train).any():
            return reused  # the checkpoint trained on near-duplicates of these, but may have trained on any other image
        if count and not unseen.any():
            raise UserError(
                "The checkpoint was trained on every image of the training split, or on near-duplicates of them, so "
                "none can be held out: name a validation split with data.val, or add new images."
            )

        if self._options.folds:
            return self._fold(shuffled[in_unseen_groups[shuffled]], self._options.folds)
        if self._options.holdout:
            size = max(1, round(count * self._options.holdout))
        else:
            size = max(1, round(min(count * _DEFAULT_HOLDOUT, _MAX_DEFAULT_HOLDOUT_IMAGES)))
        val = self._choose_whole_groups(shuffled[in_unseen_groups[shuffled]], size, count)
        remaining = unseen & ~val
        if 2 * val.sum() < size and remaining.any():
            # What remains is too large a group to hold out whole, such as one long video.
            start = shuffled[remaining[shuffled]][0]
            segment = groups.segment(start, remaining, size - int(val.sum()))
            if (train & ~val & ~segment).any() or not val.any():
                val = val | segment
        if self._options.group_by and val.sum() == count > 0:
            raise UserError(
                f"data.group_by={self._options.group_by} puts all the training images in one group, so none can be "
                "held out: choose a finer grouping."
            )
        return val

    def _fold(self, shuffled: np.ndarray, folds: int) -> np.ndarray:
        """Returns the chosen fold of the `shuffled` image indices. Each group joins the smallest fold."""
        group = self._groups.group
        sizes = Counter(group[shuffled].tolist())
        if len(sizes) < folds:
            raise UserError(
                f"data.folds={folds} is more than the {len(sizes)} groups of related images, each of which stays in "
                "one fold: lower it, or remove it to hold some images out."
            )
        images_in_fold = np.zeros(folds, int)
        chosen = []
        for number, size in sizes.most_common():
            smallest = images_in_fold.argmin()
            images_in_fold[smallest] += size
            if smallest == self._options.fold:
                chosen.append(number)
        val = np.zeros(len(group), bool)
        val[shuffled] = np.isin(group[shuffled], chosen)
        return val

    def _choose_whole_groups(self, shuffled: np.ndarray, size: int, total: int) -> np.ndarray:
        """Returns about `size` of the `shuffled` image indices, in whole groups of at most half of `total` each."""
        group = self._groups.group
        # A group is represented by its first image as listed, so that the shuffle does not favour large groups.
        listed = np.sort(shuffled)
        _, first, sizes = np.unique(group[listed], return_index=True, return_counts=True)
        group_size = dict(zip(listed[first].tolist(), sizes.tolist(), strict=True))
        chosen = []
        skipped = []
        taken = 0
        for image in shuffled.tolist():
            if image not in group_size:
                continue
            if taken < size and taken + group_size[image] <= _MAX_OVERSHOOT * size:
                chosen.append(image)
                taken += group_size[image]
            else:
                skipped.append(image)
        if 2 * taken < size and (allowed := [image for image in skipped if 2 * group_size[image] <= total]):
            chosen.append(min(allowed, key=lambda image: group_size[image]))
        val = np.zeros(len(group), bool)
        val[shuffled] = np.isin(group[shuffled], group[chosen])
        return val

    def _report(self, problem: str, images: np.ndarray) -> None:
        self._files.problems.add_images(problem, self._images, np.flatnonzero(images))
