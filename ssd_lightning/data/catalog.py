"""A data set's records, divided into the training, validation and test splits."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from ssd_lightning.data.archives import Archive
from ssd_lightning.data.classes import ClassSelection, stated_ids
from ssd_lightning.data.dataset_files import DatasetFiles, ImageEntries
from ssd_lightning.data.generated import generated_set
from ssd_lightning.data.groups import check_group_by
from ssd_lightning.data.layout import WHOLE_SET, split_in_name
from ssd_lightning.data.pseudo_labels import PseudoLabeller, class_renames, trainable_images, unlabelled_images
from ssd_lightning.data.records import Records, concatenate
from ssd_lightning.data.signatures import image_hashes, match_hashes
from ssd_lightning.data.splitting import FoldCount, SplitOptions, Splitter, check_folds
from ssd_lightning.errors import UserError, listing, suggest
from ssd_lightning.settings import Share, Whole, checked

SplitNames = str | Sequence[str] | None
PositiveFraction = Annotated[float, Field(gt=0, le=1)]


class Catalog:
    """Reads and checks a data set, and gives the records of its splits. `DetectionDataModule` describes the arguments.

    `train`, `val` and `test` are roles. Each is filled by one or more of the splits that the files define, such as
    `VOC2007/trainval` or `val2017`.

    Attributes:
        categories: The id of each class in the label files, by name and in the order of the labels.
        scoring: The benchmark whose rules score this data set.
        has_splits: Whether the files divide the data set into splits.
        problems: What has been repaired or left out so far.
    """

    @checked
    def __init__(
        self,
        root: Path | None = None,
        images: Path | None = None,
        annotations: Path | None = None,
        train: SplitNames = "train",
        val: SplitNames = "val",
        test: SplitNames = "test",
        holdout: Share | None = None,
        seed: Whole = 0,
        fraction: PositiveFraction = 1.0,
        keep: Sequence[str] | None = None,
        drop: Sequence[str] = (),
        merge: Mapping[str, Sequence[str]] | None = None,
        case_sensitive: bool = False,
        download: bool = False,
        archives: Sequence[Archive] = (),
        group_by: str | None = None,
        folds: FoldCount | None = None,
        fold: Whole | None = None,
        crowds_as_objects: bool = False,
        *,
        need_images: bool = True,
        held_out: Sequence[int] = (),
        trained_on: Sequence[int] = (),
        teacher: PseudoLabeller | None = None,
    ) -> None:
        check_group_by(group_by)
        check_folds(folds, fold, holdout)
        self.root = _absolute(root) or generated_set()
        _ensure_downloaded(self.root, archives, download)
        self._files = DatasetFiles(self.root, _absolute(images), _absolute(annotations), need_images)
        self._split_options = SplitOptions(holdout, fraction, seed, group_by, folds, fold or 0, held_out, trained_on)
        self._records: dict[str, Records] = {}
        self._crowds_as_objects = crowds_as_objects
        self._teacher = teacher
        self._split_notes: list[str] = []
        self.problems = self._files.problems

        reader = self._files.reader
        self._splits_by_role = {
            "train": self._resolve_names("train", train),
            "val": self._resolve_names("val", val),
            "test": self._resolve_names("test", test),
        }
        if train == "train" and not self._splits_by_role["train"]:
            self._infer_splits(
                [role for role, name in (("train", train), ("val", val), ("test", test)) if name == role]
            )
        if folds:
            self._splits_by_role["train"] += self._splits_by_role["val"]
            self._splits_by_role["val"] = []
        for split in chain(*self._splits_by_role.values()):
            self._files.read(split)
        self.has_splits = reader.splits != [WHOLE_SET]
        self.scoring = reader.scoring

        self._stated_categories: dict[str, int | None] = {}
        for categories in reader.categories.values():  # where splits number a class differently, the first decides
            self._stated_categories = categories | self._stated_categories
        selection = ClassSelection(keep, drop, merge or {}, case_sensitive)
        self._renames, self.categories = selection.apply(self._stated_categories, self.problems)
        if not self.categories:
            remedy = "point data.root at a labelled data set"
            if not self._splits_by_role["train"]:
                remedy += f", and name its splits ({listing(reader.splits)}) with data.train"
            raise UserError(f"{self.root} has no labelled objects: {remedy}.")

    def split(self, name: str) -> Records:
        """Returns the records of `train`, `val` or `test`, or of any other split by the data set's own name for it."""
        if name not in self._records:
            records = self._with_all_classes(name)
            if not len(records):
                remedy = f"name one with data.{name}" if name in self._splits_by_role else "choose another"
                splits = listing(self._files.reader.splits, 8)
                raise UserError(f"{self.root} has no {name} images: {remedy} (splits: {splits}).")
            records = self._select_classes(records)
            is_taught = name == "train" and self._teacher is not None
            self._records[name] = concatenate([records, self._pseudo_labelled]) if is_taught else records
        return self._records[name]

    def used(self) -> dict[str, Records]:
        """Returns the records of `train` and `val`, and of `test` if it has images."""
        roles = ["train", "val", "test"] if len(self._read_role("test")) else ["train", "val"]
        return {role: self.split(role) for role in roles}

    @cached_property
    def whole(self) -> Records:
        """Every image of the three roles, once each, including those that are left out of training."""
        return self._select_classes(self._read(list(chain(*self._splits_by_role.values()))))

    @property
    def holds_out(self) -> bool:
        """Whether the validation images come out of the training split."""
        return self._splitter.holds_out

    def notes(self) -> list[str]:
        """Returns sentences for the user about the splits used so far: their sizes, and any problems."""
        sizes = ", ".join(
            f"{len(records):,}" if name == WHOLE_SET else f"{len(records):,} {name}"
            for name, records in self._records.items()
        )
        classes = "1 class" if len(self.categories) == 1 else f"{len(self.categories)} classes"
        notes = [f"{self.root}: {sizes} images; {classes}.", *self._split_notes]
        if "val" in self._records and self.holds_out:
            notes.append("The validation images are held out of the training split.")
        notes += self._trained_on_notes()
        notes += self._teacher_notes()
        if unread := self._files.unread_label_files():
            splits = listing(self._files.reader.splits, 8)
            notes.append(
                f"Label files outside the splits in use: {len(unread):,} ({listing(unread, 3)}; splits: {splits})."
            )
        else:
            self._files.report_unlabelled_images()
        for name, records in self._records.items():
            present = set(records.present_classes)
            absent = [category for category in self.categories if category not in present]
            self.problems.add_names(f"Classes with no object in {name}", absent)
        if "train" in self._records:
            self._report_untrained_classes(self._records["train"])
        return notes + self.problems.notes()

    def image_entries(self, name: str) -> list[ImageEntries]:
        """Returns the ids and names by which the label files refer to a split's images, among others."""
        return [self._files.entries[split] for split in self._sources(name)]

    def category_ids(self, name: str) -> dict[int, tuple[str, str | None]]:
        """Returns, for each category id of a split's own files, its stated name and its class here, if it is kept."""
        numbered = stated_ids(self._stated_categories)
        for split in self._sources(name)[::-1]:
            own = {category: id_ for category, id_ in self._files.reader.categories[split].items() if id_ is not None}
            numbered = {category: id_ for category, id_ in numbered.items() if id_ not in own.values()} | own
        return {id_: (category, self._renames.get(category)) for category, id_ in numbered.items()}

    def renumbers_classes(self, name: str) -> bool:
        """Returns whether a split's own files give some class another id than the data set's first split does."""
        own = (self._files.reader.categories[split].items() for split in self._sources(name))
        return any(self._stated_categories.get(category, id_) != id_ for category, id_ in chain(*own))

    def fingerprint(self, *names: str) -> str:
        """Returns a digest that changes with the labels of these splits, and with the content of their images."""
        hasher = hashlib.sha256(repr(self.categories).encode())
        for records in map(self.split, names):
            for column in ("ids", "sizes", "image", "boxes", "labels", "difficult", "crowd", "area"):
                hasher.update(getattr(records, column).tobytes())
            if self._files.need_images:
                hasher.update(records.content_hashes.tobytes())
        return hasher.hexdigest()

    def trained_on(self) -> list[int]:
        """Returns what a checkpoint stores as `trained_on`: the training images' hashes, and those given here."""
        now = image_hashes(self._with_all_classes("train"))
        if self._teacher:
            now += image_hashes(self._pseudo_labelled)
        before = image_hashes(self._splitter.trained_before())
        return sorted({*self._split_options.trained_on, *now, *before})

    def held_out(self) -> list[int]:
        """Returns what a checkpoint stores as `held_out`: the validation images' hashes, if they were held out."""
        return self.split("val").content_hashes.tolist() if self.holds_out else []

    def count_trained_on(self, split: str) -> int:
        """Returns how many images of a split the checkpoint was trained on, counting copies and near-duplicates."""
        if not (self._split_options.trained_on or self._split_options.held_out):
            return 0
        return self._splitter.count_trained_on(self._with_all_classes(split))

    @cached_property
    def _splitter(self) -> Splitter:
        train, val, test = map(self._read_role, ("train", "val", "test"))
        return Splitter(self._files, train, val, test, self._split_options)

    @cached_property
    def _pseudo_labelled(self) -> Records:
        """The images that the teacher adds to the training split, with its labels."""
        assert self._teacher is not None
        renames = class_renames(self._teacher, list(self.categories), self._renames)
        train = self._select_classes(self._with_all_classes("train"))
        scored = self._select_classes(concatenate([self._with_all_classes("val"), self._with_all_classes("test")]))
        in_use = concatenate([train, scored, self._splitter.related_to(scored)])
        images = unlabelled_images(self._teacher.folder, in_use, self.problems)
        labelled = self._teacher.label(images).with_classes(list(self.categories), renames)
        return trainable_images(labelled, train, scored, self._split_options.group_by, self.problems)

    def _teacher_notes(self) -> Iterator[str]:
        if not self._teacher:
            return
        added = self._pseudo_labelled
        yield f"The teacher labelled {len(added):,} of the training images, with {len(added.labels):,} objects."
        for split in ("val", "test"):
            if seen := int(match_hashes(self._with_all_classes(split), self._teacher.trained_on).sum()):
                yield f"The teacher was trained on {seen:,} of the {split} images, which may inflate the scores there."

    def _with_all_classes(self, name: str) -> Records:
        """Returns a split before classes are selected, which must not affect the choice of images."""
        if name in ("train", "val"):
            return self._splitter.train_and_val[name]
        if name == "test":
            return self._read_role(name)
        return self._read(self._resolve_names("split", name))

    def _sources(self, name: str) -> list[str]:
        """Returns the splits of the files from which `split(name)` takes its images."""
        if name == "val" and self.holds_out:
            name = "train"
        return self._splits_by_role[name] if name in self._splits_by_role else self._resolve_names("split", name)

    def _infer_splits(self, roles: Sequence[str]) -> None:
        """Fills those of these roles that no split is named for, where the names leave one sensible reading."""
        named = set(chain(*self._splits_by_role.values()))
        for role in roles:
            if not self._splits_by_role[role]:
                self._take_as(role, [split for split in self._files.splits_containing(role) if split not in named])
        spare = set(self._files.reader.splits) - set(chain(*self._splits_by_role.values()))
        if not self._splits_by_role["train"] and len(spare) == 1 and not split_in_name(min(spare).rpartition("/")[2]):
            self._take_as("train", list(spare))

    def _take_as(self, role: str, splits: list[str]) -> None:
        self._splits_by_role[role] = splits
        if splits:
            self._split_notes.append(f"No split is called {role}, so data.{role} is taken to be {listing(splits)}.")

    def _report_untrained_classes(self, train: Records) -> None:
        trained = set(train.select_objects(~(train.difficult | train.crowd)).present_classes)
        untrained = [name for name in train.present_classes if name not in trained]
        crowds = set(train.select_objects(~train.difficult).present_classes)
        self.problems.add_names(
            "Classes that are never trained on, because all their objects have iscrowd=1, as CVAT's masks do. "
            "Add data.crowds_as_objects=true to train on them",
            [name for name in untrained if name in crowds],
        )
        self.problems.add_names(
            "Classes that are never trained on, because all their objects are marked difficult",
            [name for name in untrained if name not in crowds],
        )

    def _select_classes(self, records: Records) -> Records:
        if self._crowds_as_objects:
            records = replace(records, crowd=np.zeros_like(records.crowd))
        return records.with_classes(list(self.categories), self._renames)

    def _trained_on_notes(self) -> Iterator[str]:
        """Yields a note for each scored split that has images which the checkpoint was trained on."""
        was = "was" if self._split_options.trained_on else "may have been"
        for name, records in self._records.items():
            if name != "train" and (count := self.count_trained_on(name)):
                images = "images" if name == WHOLE_SET else f"{name} images"
                yield (
                    f"The checkpoint {was} trained on {count:,} of the {len(records):,} {images}, "
                    "or on near-duplicates of them, which inflates its scores there."
                )

    def _read_role(self, role: str) -> Records:
        """Returns a role's images as the files list them, before any is held out or left out."""
        return self._read(self._splits_by_role[role])

    def _read(self, splits: Sequence[str]) -> Records:
        """Returns the images of these splits of the files, with each image once."""
        records = concatenate([self._files.read(split) for split in dict.fromkeys(splits)])
        if unknown := set(records.present_classes) - set(self._stated_categories):
            raise UserError(f"{listing(splits)} has classes of its own ({listing(unknown)}): name it with data.test.")
        if len(splits) > 1:
            _, first_occurrences = np.unique(records.keys, return_index=True)
            records = records.select_images(np.isin(np.arange(len(records)), first_occurrences))
        return records

    def _resolve_names(self, role: str, names: SplitNames) -> list[str]:
        """Returns the files' splits that `names` mean. Only a role's default name may match none."""
        if isinstance(names, str):
            names = [names]
        splits = []
        for name in names or []:
            matches = self._files.matching_splits(name)
            if not matches and name == role == "train":
                matches = self._files.matching_splits("trainval") or self._files.matching_splits(WHOLE_SET)
            if not matches and name != role:
                key = "split" if role == "split" else f"data.{role}"
                known = self._files.reader.splits
                if "/" not in name:
                    known = [split.rpartition("/")[2] for split in known]
                raise UserError(f"{key}={name} is not a split of {self.root}: {suggest(name, dict.fromkeys(known))}")
            splits += matches
        return splits


def _absolute(path: Path | None) -> Path | None:
    return path.expanduser().resolve() if path else None


def _ensure_downloaded(root: Path, archives: Sequence[Archive], download: bool) -> None:
    if download and not archives:
        raise UserError("data.download needs a known data set: add data=voc07, data=voc0712 or data=coco.")
    if download:
        for archive in archives:
            archive.fetch(root)
    elif archives and not root.exists():
        raise UserError(f"data.root={root} does not exist: add data.download=true, or name your copy.")
