"""From VOC or COCO files to batches: read, check, split, decode, augment."""

from ssd_lightning.data.augment import Augment
from ssd_lightning.data.catalog import Catalog
from ssd_lightning.data.datamodule import DetectionDataModule
from ssd_lightning.data.geometry import Flip, MinIoUCrop, Rotate, Zoom, ZoomOut
from ssd_lightning.data.records import Record

__all__ = ["Augment", "Catalog", "DetectionDataModule", "Flip", "MinIoUCrop", "Record", "Rotate", "Zoom", "ZoomOut"]
