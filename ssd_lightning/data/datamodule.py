"""The LightningDataModule, which makes the loaders for training and evaluation."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2
import pytorch_lightning as pl
from pytorch_lightning.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader

from ssd_lightning import limits
from ssd_lightning.data.archives import Archive
from ssd_lightning.data.augment import Augment
from ssd_lightning.data.cache.cached_features import CachedFeatures
from ssd_lightning.data.cache.features import CacheListener, ConsoleListener, FeatureCache
from ssd_lightning.data.catalog import Catalog, PositiveFraction, SplitNames
from ssd_lightning.data.dataset import EpochSampler, EvaluationSet, TiledImages, TrainingSet
from ssd_lightning.data.groups import check_group_by
from ssd_lightning.data.pseudo_labels import PseudoLabeller
from ssd_lightning.data.resize import size_with_aspect
from ssd_lightning.data.splitting import FoldCount, check_folds
from ssd_lightning.data.tiling import DEFAULT_OVERLAP, Overlap, Tiling
from ssd_lightning.errors import UserError, listing
from ssd_lightning.settings import Count, NonNegative, RemembersArguments, Share, Size, Whole, checked, pair


class DetectionDataModule(pl.LightningDataModule, RemembersArguments):
    """Loads a data set in any of the label formats, and gives its splits as batches.

    Args:
        root: The data set's folder, its `data.yaml`, or one label file. Unset: a generated set of shapes.
        images: The images' folder, if it cannot be found from `root`.
        annotations: The labels' folder or file, if `root` holds several sets of labels.
        train: The name of a split, or a list of splits to join. `val` and `test` work the same way.
        holdout: The share of the training images that is held out for validation, if the validation split is missing
            or lies inside the training split. Unset: a fifth, and at most 500 images.
        seed: Chooses the held-out images and the `fraction`, and nothing else.
        fraction: The share of the training images that is used. A smaller share is a subset of a larger one.
        keep: The classes to train on, after merging. Unset: all. The objects of other classes become background.
        drop: Classes not to train on.
        merge: For each new class, the classes that it replaces.
        case_sensitive: Whether names that differ only in case are meant as different classes.
        download: Whether to fetch the `archives` that `root` lacks.
        archives: The files in which a public data set is published.
        size: The input size: one number, or height and width. Images are resized to it whatever their aspect ratio.
        batch_size: The number of images in a step, over all devices.
        workers: The number of loader processes for each device. Unset: as many as suit the machine.
        cache_gb: The limit on the cache of frozen backbones' feature maps. With 0, batches always hold images.
        group_by: Keeps related images, such as a clip's frames, in the same split: `folder`, or a regular
            expression that finds the group's name in an image's file name.
        folds: Cross-validate: join the training and validation splits, and divide them into this many parts.
        fold: The part that validates, from 0. A sweep trains every fold unless it is given one.
        crowds_as_objects: Whether annotations with `iscrowd` are trained on and scored like any other.
        keep_aspect: Whether one number in `size` is the longer side of an input that has the shape of the training
            images, by their median aspect ratio.
        tile: Cuts each image into tiles of this many of its own pixels, one number or height and width, and resizes
            those to `size`. Batches then hold tiles, and their detections are merged for scoring.
        tile_overlap: The least share of a tile's side that its neighbour shows too.
        augment: The augmentation of training images. Unset: none.
        shuffle_seed: Decides the order of the training images and their augmentation.
        classes: The class of each label, where a trained model has fixed them. Unset: the data set's classes.
        need_images: False where only the labels are wanted.
        held_out: The hashes of the images that a trained model had held out, to hold them out again.
        trained_on: The hashes of the images that it or its ancestors trained on. None of them is held out.
        teacher: A `Teacher`, which labels a folder of further images. They join the training split.

    Attributes:
        validates_on: The split that `val_dataloader` gives.
        listener: Shows the progress of the feature cache.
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
        size: Size = 280,
        batch_size: Count = 16,
        workers: Whole | None = None,
        cache_gb: NonNegative = 40.0,
        group_by: str | None = None,
        folds: FoldCount | None = None,
        fold: Whole | None = None,
        crowds_as_objects: bool = False,
        keep_aspect: bool = False,
        tile: Size | None = None,
        tile_overlap: Overlap = DEFAULT_OVERLAP,
        *,
        augment: Augment | None = None,
        shuffle_seed: Whole = 0,
        classes: Sequence[str] | None = None,
        need_images: bool = True,
        held_out: Sequence[int] = (),
        trained_on: Sequence[int] = (),
        teacher: PseudoLabeller | None = None,
    ) -> None:
        super().__init__()
        check_group_by(group_by)
        check_folds(folds, fold, holdout)
        if max(pair(size)) > limits.INPUT_SIDE:
            raise UserError(f"is past the limit of {limits.INPUT_SIDE:,} pixels a side: lower it.", "size")
        self._given_size = size
        self.keep_aspect = keep_aspect
        self.tiling = Tiling(tile, tile_overlap) if tile else None
        self.batch_size = batch_size
        self.workers = workers
        self.cache_gb = cache_gb
        self.augment = augment or Augment()
        self.shuffle_seed = shuffle_seed
        self.validates_on = "val"
        self.listener: CacheListener = ConsoleListener()
        self._classes = classes
        self._first_epoch = 0
        self._cache_files_in_use: dict[str, int] = {}
        self._features_on_gpu: dict[str, CachedFeatures] = {}
        self._open_catalog = partial(
            Catalog,
            root=root,
            images=images,
            annotations=annotations,
            train=train,
            val=val,
            test=test,
            holdout=holdout,
            seed=seed,
            fraction=fraction,
            keep=keep,
            drop=drop,
            merge=merge,
            case_sensitive=case_sensitive,
            download=download,
            archives=archives,
            group_by=group_by,
            folds=folds,
            fold=fold,
            crowds_as_objects=crowds_as_objects,
            need_images=need_images,
            held_out=held_out,
            trained_on=trained_on,
            teacher=teacher,
        )

    @cached_property
    def catalog(self) -> Catalog:
        """The data set's splits. The files are read on first use, so that constructing the DataModule is cheap."""
        return self._open_catalog()

    @property
    def classes(self) -> list[str]:
        """The class name of each label."""
        return list(self._classes or self.catalog.categories)

    @property
    def size(self) -> tuple[int, int]:
        """The input's height and width."""
        if not (self.keep_aspect and isinstance(self._given_size, int)):
            return pair(self._given_size)
        sizes = self.catalog.split("train").sizes
        return size_with_aspect(self._given_size, sizes.clip(max=self.tiling.sides) if self.tiling else sizes)

    def training_set(self) -> TrainingSet:
        """Returns the training split with its augmentation."""
        records = self.catalog.split("train")
        return TrainingSet(records, self.classes, self.size, self.augment, self.shuffle_seed, self.tiling)

    def train_dataloader(self) -> DataLoader[Any]:
        dataset = self.training_set()
        trainer = self.trainer
        world_size, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        if self.batch_size % world_size:
            raise UserError(
                f"data.batch_size={self.batch_size} is the total over {world_size} devices: use a multiple."
            )
        sampler = EpochSampler(dataset, world_size, rank, seed=self.shuffle_seed)
        sampler.set_epoch(self._first_epoch)
        if not self.augment.needs_pixels and not self._stops_within_first_epoch(len(dataset)):
            self._use_cache(dataset, "train", "train")
        return self._loader(dataset, sampler)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader(self.validates_on, "val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test", "test")

    def predict_dataloader(self) -> DataLoader[Any]:
        dataset = self.dataset("test")
        if self.tiling:
            dataset = TiledImages(dataset.records, self.classes, self.size, self.tiling)
        return self._loader(dataset, None)

    def dataset(self, split: str) -> EvaluationSet:
        """Returns a split without augmentation."""
        records = self.catalog.split(split)
        if unknown := set(records.present_classes) - set(self.classes):
            raise UserError(f"The model lacks classes of data.root ({listing(sorted(unknown))}): train it on them.")
        return EvaluationSet(records, self.classes, self.size, self.tiling)

    def workers_for(self, device: str) -> int:
        """Returns the number of loader processes for each device of this type."""
        if self.workers is not None:
            return self.workers
        if cores := os.environ.get("SSD_CORES"):  # a sweep's worker has only its share of the machine
            spare = max(1, int(cores) - 1)
        else:
            spare = suggested_max_num_workers(self.trainer.num_devices if self.trainer else 1)
        return min(8, spare // 4 if device == "cpu" else spare)  # on a CPU the model needs the cores

    def state_dict(self) -> dict[str, Any]:
        """Stores the next epoch, because a resumed Trainer starts loading before it tells the sampler the epoch."""
        assert self.trainer is not None
        return {"next_epoch": self.trainer.fit_loop.epoch_progress.state_dict()["total"]["started"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_epoch = state_dict["next_epoch"]

    def teardown(self, stage: str) -> None:
        for features in self._features_on_gpu.values():
            features.free_device_memory()
        self._features_on_gpu = {}

    def _stops_within_first_epoch(self, num_images: int) -> bool:
        if not self.trainer:
            return False
        return 0 < self.trainer.max_steps * self.batch_size < num_images / self.trainer.accumulate_grad_batches

    def _evaluation_loader(self, split: str, stage: str) -> DataLoader[Any]:
        dataset = self.dataset(split)
        self._use_cache(dataset, split, stage)
        return self._loader(dataset, None)

    def _use_cache(self, dataset: EvaluationSet, split: str, stage: str) -> None:
        """Gives the data set cached feature maps, if a running Trainer will read all of it with a frozen backbone."""
        trainer: Any = self.trainer
        if not (self.cache_gb and trainer and trainer.state.status == "running"):
            return
        limit = getattr(trainer, f"limit_{stage}_batches")
        reads_whole_split = isinstance(limit, float) and limit == 1  # the integer 1 means one batch
        module = trainer.lightning_module
        extractor = module.extractor() if reads_whole_split and hasattr(module, "extractor") else None
        if not extractor:
            return
        threads = self.workers_for(self._device_type)
        max_bytes = self.cache_gb * 1e9
        cache = FeatureCache(extractor, self.size, max_bytes, self.listener, threads, self._cache_files_in_use)
        dataset.cached = cache.load(split, dataset)
        if dataset.cached and self._device_type == "cuda":
            dataset.cached.move_to(trainer.strategy.root_device)
            self._features_on_gpu[stage] = dataset.cached

    @property
    def _device_type(self) -> str:
        return self.trainer.strategy.root_device.type if self.trainer else "cpu"

    def _loader(self, dataset: EvaluationSet, sampler: EpochSampler | None) -> DataLoader[Any]:
        workers = self.workers_for(self._device_type)
        if self.workers is None and dataset.cached and dataset.cached.on_device:
            # The loader has only labels to load, and in training to augment, so few processes are needed.
            workers = min(workers, 4) if isinstance(dataset, TrainingSet) else 0
        batch_size = max(1, self.batch_size // (self.trainer.world_size if self.trainer else 1))
        return _BatchLoader(
            dataset,
            batch_size=1 if isinstance(dataset, TiledImages) else batch_size,
            sampler=sampler,
            num_workers=workers,
            collate_fn=_identity,
            worker_init_fn=_init_worker,
            persistent_workers=workers > 0,
            pin_memory=self._device_type == "cuda",
        )


class _BatchLoader(DataLoader[Any]):
    """A loader whose data set gives whole batches. It adds their feature maps, if those are held on a GPU."""

    dataset: EvaluationSet

    def __iter__(self) -> Any:
        batches = super().__iter__()
        cached = self.dataset.cached
        return map(cached.fill_in, batches) if cached and cached.on_device else batches


def _identity(batch: Any) -> Any:
    return batch


def _init_worker(worker_id: int) -> None:
    """Turns off OpenCV's threads in a loader process, since the loader's processes already fill the spare cores."""
    cv2.setNumThreads(0)
