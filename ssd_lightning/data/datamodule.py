"""The LightningDataModule."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import cv2
import pytorch_lightning as pl
from pydantic import Field
from pytorch_lightning.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader

from ssd_lightning.data.augment import Augment
from ssd_lightning.data.catalog import Catalog, SplitNames
from ssd_lightning.data.dataset import EpochSampler, EvaluationSet, TrainingSet
from ssd_lightning.errors import UserError, listing
from ssd_lightning.settings import Count, Size, Whole, checked, pair


class DetectionDataModule(pl.LightningDataModule):
    """Loads VOC or COCO.

    Args:
        root: A VOC or COCO folder, or one COCO JSON file. Unset: a generated set of shapes.
        images: The images' folder, if it cannot be found from `root`.
        train: A split's name, or several to join. `val` and `test` likewise.
        holdout: The share of the training images that validates, if the validation split is missing or lies
            inside the training split. Unset: a fifth, and at most 500 images.
        seed: Chooses those images, and nothing else.
        size: The input's size: one number, or height and width. Images are squashed to it.
        batch_size: Images per step, over all devices.
        workers: Loader processes for each device. Unset: as many as suit the machine.
        augment: What happens to training images. Unset: nothing.
        shuffle_seed: Decides the order of the training images and their augmentation.
        classes: The names that labels stand for, where a trained model has fixed them. Unset: the data set's.
        need_images: False where only the labels are wanted.
    """

    @checked
    def __init__(
        self,
        root: Path | None = None,
        images: Path | None = None,
        train: SplitNames = "train",
        val: SplitNames = "val",
        test: SplitNames = "test",
        holdout: Annotated[float, Field(gt=0, lt=1)] | None = None,
        seed: Whole = 0,
        size: Size = 224,
        batch_size: Count = 16,
        workers: Whole | None = None,
        *,
        augment: Augment | None = None,
        shuffle_seed: Whole = 0,
        classes: Sequence[str] | None = None,
        need_images: bool = True,
    ) -> None:
        super().__init__()
        self.source = root, images, {"train": train, "val": val, "test": test}, holdout, seed, need_images
        self.size, self.batch_size, self.workers = pair(size), batch_size, workers
        self.augment, self.shuffle_seed, self._classes = augment or Augment(), shuffle_seed, classes
        self._first_epoch = 0

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(*self.source)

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
        return self._loader(dataset, sampler)

    def val_dataloader(self) -> DataLoader[Any]:
        return self.dataloader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self.dataloader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.dataloader("test")

    def dataloader(self, split: str) -> DataLoader[Any]:
        """Any split, in order and without augmentation."""
        return self._loader(self.dataset(split), None)

    def dataset(self, split: str) -> EvaluationSet:
        records = self.catalog.split(split)
        if unknown := {name for record in records for name in record.names} - set(self.classes):
            raise UserError(f"The model lacks classes of data.root ({listing(sorted(unknown))}): train it on them.")
        return EvaluationSet(records, self.classes, self.size)

    def state_dict(self) -> dict[str, Any]:
        """A resumed Trainer starts to load before it tells the sampler the epoch, so the checkpoint says it."""
        assert self.trainer is not None
        return {"next_epoch": self.trainer.fit_loop.epoch_progress.state_dict()["total"]["started"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_epoch = state_dict["next_epoch"]

    def _loader(self, dataset: EvaluationSet, sampler: EpochSampler | None) -> DataLoader[Any]:
        trainer = self.trainer
        device = trainer.strategy.root_device.type if trainer else "cpu"
        workers = self.workers
        if workers is None:
            spare = suggested_max_num_workers(trainer.num_devices if trainer else 1)
            workers = min(8, spare // 4 if device == "cpu" else spare)  # on a CPU the model needs the cores
        return DataLoader(
            dataset,
            batch_size=max(1, self.batch_size // (trainer.world_size if trainer else 1)),
            sampler=sampler,
            collate_fn=dataset.collate,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=_one_thread,
            pin_memory=device == "cuda",
        )


def _one_thread(worker: int) -> None:
    cv2.setNumThreads(0)
