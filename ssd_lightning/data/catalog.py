"""A data set's records, divided into the training, validation and test splits."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from ssd_lightning.data.archives import Archive
from ssd_lightning.data.classes import Choice
from ssd_lightning.data.dataset_files import DatasetFiles
from ssd_lightning.data.generated import generated_set
from ssd_lightning.data.groups import check_group_by
from ssd_lightning.data.layout import WHOLE_SET
from ssd_lightning.data.records import Records, joined
from ssd_lightning.data.signatures import image_hashes
from ssd_lightning.data.splitting import Division, SplitSettings
from ssd_lightning.errors import UserError, listing, suggest
from ssd_lightning.settings import Share, Whole, checked

SplitNames = str | Sequence[str] | None
Part = Annotated[float, Field(gt=0, le=1)]


class Catalog:
    """Reads and checks a data set. The arguments are `DetectionDataModule`'s.

    Attributes:
        categories: The user's id for each class name, in the order of the labels.
        scoring: Whose rules score this data set.
        has_splits: Whether the data set itself says how it is divided.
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
        fraction: Part = 1.0,
        keep: Sequence[str] | None = None,
        drop: Sequence[str] = (),
        merge: Mapping[str, Sequence[str]] | None = None,
        case_sensitive: bool = False,
        download: bool = False,
        archives: Sequence[Archive] = (),
        group_by: str | None = None,
        *,
        need_images: bool = True,
        held_out: Sequence[int] = (),
        trained_on: Sequence[int] = (),
    ) -> None:
        check_group_by(group_by)
        root, images, annotations = (path and path.expanduser().resolve() for path in (root, images, annotations))
        self.root = root or generated_set()
        if download and not archives:
            raise UserError("data.download needs a known data set: add data=voc07, data=voc0712 or data=coco.")
        if archives and not download and not self.root.exists():
            raise UserError(f"data.root={self.root} does not exist: add data.download=true, or name your copy.")
        if download:
            for archive in archives:
                archive.fetch(self.root)
        self.source = source = DatasetFiles(self.root, images, annotations, need_images)
        self.problems = source.problems
        self._split_settings = SplitSettings(holdout, fraction, seed, group_by, held_out, trained_on)
        self.has_splits = source.reader.splits != [WHOLE_SET]
        self._roles = {
            role: self._splits(role, names) for role, names in (("train", train), ("val", val), ("test", test))
        }
        for split in chain(*self._roles.values()):
            source.read(split)
        self._stated, self.scoring = dict(source.reader.categories), source.reader.scoring
        choice = Choice(keep, drop, merge or {}, case_sensitive)
        self._names, self.categories = choice.apply(self._stated, source.problems)
        self._ready: dict[str, Records] = {}
        if not self.categories:
            remedy = "point data.root at a labelled data set"
            if not self._roles["train"]:
                remedy += f", and name its splits ({listing(source.reader.splits)}) with data.train"
            raise UserError(f"{self.root} has no labelled objects: {remedy}.")

    def split(self, name: str) -> Records:
        """The records of `train`, `val` or `test`, or of any other split by the data set's own name for it."""
        if name not in self._ready:
            if not len(records := self._as_labelled(name)):
                remedy = f"name one with data.{name}" if name in self._roles else "choose another"
                splits = listing(self.source.reader.splits, 8)
                raise UserError(f"{self.root} has no {name} images: {remedy} (splits: {splits}).")
            self._ready[name] = self._with_chosen_classes(records)
        return self._ready[name]

    def used(self) -> dict[str, Records]:
        """Each of train, val and test that has images."""
        return {role: self.split(role) for role in self._roles if role != "test" or len(self._listed("test"))}

    @cached_property
    def whole(self) -> Records:
        """Every image that has a role, once, before any is left out of training."""
        return self._with_chosen_classes(self._joined(list(chain(*self._roles.values()))))

    def notes(self) -> list[str]:
        """What a user should know about the splits used so far."""
        counts = {name: f"{len(records):,}" for name, records in self._ready.items()}
        sizes = ", ".join(count if name == WHOLE_SET else f"{count} {name}" for name, count in counts.items())
        classes = "1 class" if len(self.categories) == 1 else f"{len(self.categories)} classes"
        notes = [f"{self.root}: {sizes} images; {classes}."]
        if "val" in self._ready and self.holds_out:
            notes.append("The validation images are held out of the training split.")
        notes += self._trained_on_notes()
        if unused := self.source.unused_labels():
            where = f"splits: {listing(self.source.reader.splits, 8)}"
            notes.append(f"Label files that no split in use has: {len(unused):,} ({listing(unused, 3)}; {where}).")
        else:
            self.source.note_unlabelled()
        for name, records in self._ready.items():
            present = set(records.present)
            absent = [category for category in self.categories if category not in present]
            self.source.problems.name(f"Classes with no object in {name}", absent)
        return notes + self.source.problems.notes()

    def fingerprint(self, *names: str) -> str:
        """Changes with the labels of these splits, and with the content of any of their images."""
        total = hashlib.sha256(repr(self.categories).encode())
        for records in map(self.split, names):
            for name in ("ids", "sizes", "image", "boxes", "labels", "difficult", "crowd", "area"):
                total.update(getattr(records, name).tobytes())
            if self.source.need_images:
                total.update(records.contents.tobytes())
        return total.hexdigest()

    def trained_on(self) -> list[int]:
        """Returns what a checkpoint stores as `trained_on`: the training images' hashes, and those given here."""
        now, before = self._as_labelled("train"), self._division.trained_before()
        return sorted({*self._split_settings.trained_on, *image_hashes(now), *image_hashes(before)})

    def held_out(self) -> list[int]:
        """Returns what a checkpoint stores as `held_out`: the validation images' hashes, if they were held out."""
        return self.split("val").contents.tolist() if self.holds_out else []

    def count_trained_on(self, split: str) -> int:
        """Returns how many images of a split the checkpoint was trained on, or on a relative of."""
        if not (self._split_settings.trained_on or self._split_settings.held_out):
            return 0
        return self._division.count_trained_on(self._as_labelled(split))

    @property
    def holds_out(self) -> bool:
        """Whether the validation images come out of the training split."""
        return self._division.holds_out

    @cached_property
    def _division(self) -> Division:
        train, val, test = (self._listed(role) for role in ("train", "val", "test"))
        return Division(self.source, train, val, test, self._split_settings)

    def _as_labelled(self, name: str) -> Records:
        """A split with all its classes. The choice of images must not depend on the choice of classes."""
        if name in ("train", "val"):
            return self._division.train_and_val[name]
        return self._joined(self._roles[name] if name in self._roles else self._splits("split", name))

    def _with_chosen_classes(self, records: Records) -> Records:
        return records.renamed(self._names, list(self.categories))

    def _trained_on_notes(self) -> Iterator[str]:
        """Yields a note for each scored split that has images which the checkpoint was trained on."""
        was = "was" if self._split_settings.trained_on else "may have been"
        for name, records in self._ready.items():
            if name != "train" and (count := self.count_trained_on(name)):
                images = "images" if name == WHOLE_SET else f"{name} images"
                yield (
                    f"The checkpoint {was} trained on {count:,} of the {len(records):,} {images}, "
                    "or on near-duplicates of them, which inflates its scores there."
                )

    def _listed(self, role: str) -> Records:
        return self._joined(self._roles[role])

    def _joined(self, splits: Sequence[str]) -> Records:
        records = joined([self.source.read(split) for split in dict.fromkeys(splits)])
        if unknown := set(records.present) - set(self._stated):
            raise UserError(f"{listing(splits)} has classes of its own ({listing(unknown)}): name it with data.test.")
        if len(splits) > 1:
            records = records.of_images(np.isin(np.arange(len(records)), np.unique(records.keys, return_index=True)[1]))
        return records

    def _splits(self, role: str, names: SplitNames) -> list[str]:
        splits = []
        for name in [names] if isinstance(names, str) else names or []:
            found = self.source.matching(name)
            if name == role == "train":
                found = found or self.source.matching("trainval") or self.source.matching(WHOLE_SET)
            if not found and name != role:
                key, known = role if role == "split" else f"data.{role}", self.source.reader.splits
                known = [each.rpartition("/")[2] for each in known] if "/" not in name else known
                raise UserError(f"{key}={name} is not a split of {self.root}: {suggest(name, dict.fromkeys(known))}")
            splits += found
        return splits
