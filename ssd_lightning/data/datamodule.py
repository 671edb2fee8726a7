"""The LightningDataModule."""

import inspect
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader

from ssd_lightning import limits
from ssd_lightning.data.archives import Archive
from ssd_lightning.data.augment import Augment
from ssd_lightning.data.cache.cached_features import CachedFeatures
from ssd_lightning.data.cache.features import FeatureCache, Listener, Terminal
from ssd_lightning.data.catalog import Catalog, Part, SplitNames
from ssd_lightning.data.dataset import EpochSampler, EvaluationSet, TrainingSet
from ssd_lightning.data.groups import check_group_by
from ssd_lightning.data.images import one_thread
from ssd_lightning.errors import UserError, listing
from ssd_lightning.settings import Count, NonNegative, Share, Size, Whole, checked, pair


class DetectionDataModule(pl.LightningDataModule):
    """Loads VOC or COCO.

    Args:
        root: A VOC or COCO folder, or one COCO JSON file. Unset: a generated set of shapes.
        images: The images' folder, if it cannot be found from `root`.
        annotations: The labels' folder or JSON file, if `root` has rival ones.
        train: A split's name, or several to join. `val` and `test` likewise.
        holdout: The share of the training images that validates, if the validation split is missing or lies
            inside the training split. Unset: a fifth, and at most 500 images.
        seed: Chooses those images and the `fraction`, and nothing else.
        fraction: The share of the training images that is used. A smaller one lies inside a larger one.
        keep: The classes to train on, after merging. Unset: all. The others' objects become background.
        drop: Classes not to train on.
        merge: For each new class, those that it stands for.
        case_sensitive: Whether names that differ only in case are meant as different classes.
        download: Fetch whichever of the `archives` `root` lacks.
        size: The input's size: one number, or height and width. Images are squashed to it.
        batch_size: Images per step, over all devices.
        workers: Loader processes for each device. Unset: as many as suit the machine.
        cache_gb: The cap on the cache of frozen backbones' maps. With 0, batches always hold images.
        group_by: Keeps related images, such as a clip's frames, on one side of every split: `folder`, or a regular
            expression that finds the group's name in an image's file name.
        augment: What happens to training images. Unset: nothing.
        shuffle_seed: Decides the order of the training images and their augmentation.
        classes: The names that labels stand for, where a trained model has fixed them. Unset: the data set's.
        need_images: False where only the labels are wanted.
        held_out: The hashes of the images that a trained model had held out, to hold them out again.
        trained_on: The hashes of the images that it or its ancestors trained on. None of them is held out.

    Attributes:
        validates_on: The split that `val_dataloader` gives.
        listener: Is told what the cache does.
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
        size: Size = 280,
        batch_size: Count = 16,
        workers: Whole | None = None,
        cache_gb: NonNegative = 40.0,
        group_by: str | None = None,
        *,
        augment: Augment | None = None,
        shuffle_seed: Whole = 0,
        classes: Sequence[str] | None = None,
        need_images: bool = True,
        held_out: Sequence[int] = (),
        trained_on: Sequence[int] = (),
    ) -> None:
        given = locals()
        super().__init__()
        check_group_by(group_by)
        self._open = partial(Catalog, **{name: given[name] for name in inspect.signature(Catalog).parameters})
        if max(pair(size)) > limits.INPUT_SIDE:
            raise UserError(f"is past the limit of {limits.INPUT_SIDE:,} pixels a side: lower it.", "size")
        self.size, self.batch_size, self.workers = pair(size), batch_size, workers
        self.augment, self.shuffle_seed, self._classes = augment or Augment(), shuffle_seed, classes
        self.cache_gb, self.validates_on = cache_gb, "val"
        self.listener: Listener = Terminal()
        self._first_epoch = 0
        self._cache_files: dict[str, int] = {}
        self._cached: dict[str, CachedFeatures] = {}

    @cached_property
    def catalog(self) -> Catalog:
        return self._open()

    @property
    def classes(self) -> list[str]:
        return list(self._classes or self.catalog.categories)

    def train_dataloader(self) -> DataLoader[Any]:
        dataset = TrainingSet(self.catalog.split("train"), self.classes, self.size, self.augment, self.shuffle_seed)
        trainer = self.trainer
        ranks, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        if self.batch_size % ranks:
            raise UserError(f"data.batch_size={self.batch_size} is the total over {ranks} devices: use a multiple.")
        sampler = EpochSampler(dataset, ranks, rank, seed=self.shuffle_seed)
        sampler.set_epoch(self._first_epoch)
        ends_early = (
            trainer and 0 < trainer.max_steps * self.batch_size < len(dataset) / trainer.accumulate_grad_batches
        )
        if not self.augment.needs_pixels and not ends_early:
            self._use_cache(dataset, "train", "train")
        return self._loader(dataset, sampler)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._scored(self.validates_on, "val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._scored("test", "test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.dataset("test"), None)

    def dataset(self, split: str) -> EvaluationSet:
        records = self.catalog.split(split)
        if unknown := set(records.present) - set(self.classes):
            raise UserError(f"The model lacks classes of data.root ({listing(sorted(unknown))}): train it on them.")
        return EvaluationSet(records, self.classes, self.size)

    def workers_for(self, device: str) -> int:
        """Loader processes for each device of this type."""
        if self.workers is not None:
            return self.workers
        if cores := os.environ.get("SSD_CORES"):  # a sweep's worker has only its share of the machine
            spare = max(1, int(cores) - 1)
        else:
            spare = suggested_max_num_workers(self.trainer.num_devices if self.trainer else 1)
        return min(8, spare // 4 if device == "cpu" else spare)  # on a CPU the model needs the cores

    def state_dict(self) -> dict[str, Any]:
        """A resumed Trainer starts to load before it tells the sampler the epoch, so the checkpoint says it."""
        assert self.trainer is not None
        return {"next_epoch": self.trainer.fit_loop.epoch_progress.state_dict()["total"]["started"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_epoch = state_dict["next_epoch"]

    def teardown(self, stage: str) -> None:
        self._cache_files = {}
        while self._cached:
            self._cached.popitem()[1].leave_device()

    def _scored(self, split: str, stage: str) -> DataLoader[Any]:
        dataset = self.dataset(split)
        self._use_cache(dataset, split, stage)
        return self._loader(dataset, None)

    def _use_cache(self, dataset: EvaluationSet, split: str, stage: str) -> None:
        """Where a running Trainer will read the whole split, for a module with a frozen backbone."""
        trainer: Any = self.trainer
        if not (self.cache_gb and trainer and trainer.state.status == "running"):
            return
        limit, module = getattr(trainer, f"limit_{stage}_batches"), trainer.lightning_module
        if isinstance(limit, float) and limit == 1 and hasattr(module, "extractor") and (frozen := module.extractor()):
            threads = self.workers_for(self._device)
            cache = FeatureCache(frozen, self.size, self.cache_gb * 1e9, self.listener, threads)
            cache.in_use = self._cache_files
            dataset.cached = cache.maps_of(split, dataset)
            self._cache_files = cache.in_use
            if dataset.cached and self._device == "cuda":
                dataset.cached.move_to(trainer.strategy.root_device)
                self._cached[stage] = dataset.cached

    @property
    def _device(self) -> str:
        return self.trainer.strategy.root_device.type if self.trainer else "cpu"

    def _loader(self, dataset: EvaluationSet, sampler: EpochSampler | None) -> DataLoader[Any]:
        trainer, workers = self.trainer, self.workers_for(self._device)
        if self.workers is None and dataset.cached and dataset.cached.on_device:
            # Only labels are left to load, and in training to augment.
            workers = min(workers, 4) if isinstance(dataset, TrainingSet) else 0
        return _Loader(
            dataset,
            batch_size=max(1, self.batch_size // (trainer.world_size if trainer else 1)),
            sampler=sampler,
            num_workers=workers,
            collate_fn=_as_it_is,
            worker_init_fn=one_thread,
            persistent_workers=workers > 0,
            pin_memory=self._device == "cuda",
        )


class _Loader(DataLoader[Any]):
    """Its data set gives whole batches. It adds their feature maps, if those are on the device."""

    dataset: EvaluationSet

    def __iter__(self) -> Any:
        batches, cached = super().__iter__(), self.dataset.cached
        return map(cached.fill_in, batches) if cached and cached.on_device else batches


def _as_it_is(batch: Any) -> Any:
    return batch
