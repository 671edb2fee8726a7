"""For the commands that read a data set's labels."""

from ssd_lightning.config import Config, without
from ssd_lightning.data import Catalog
from ssd_lightning.errors import UserError, listing


def labels_only(config: Config) -> Config:
    """Returns the part of a config that a command needs if it builds no loader and no network."""
    data = without(config["data"], "size", "batch_size", "workers", "cache_gb") | {
        "_target_": "ssd_lightning.data.Catalog"
    }
    return {"data": data, "trainer": {"accelerator": "cpu", "devices": 1, "precision": "32-true"}}


def require_objects(catalog: Catalog) -> None:
    train = catalog.split("train")
    if (train.difficult | train.crowd).all():
        if crowds := train.select_objects(~train.difficult).present_classes:
            raise UserError(
                f"Every training object in {catalog.root} ({listing(crowds)}) has iscrowd=1, as CVAT's masks do, and "
                "crowd regions are not trained on: add data.crowds_as_objects=true."
            )
        raise UserError(
            f"The training split of {catalog.root} has no objects to learn: label some, or keep more classes."
        )
