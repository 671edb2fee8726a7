"""For the commands that read a data set's labels."""

from ssd_lightning.config import Config, without
from ssd_lightning.data import Catalog
from ssd_lightning.errors import UserError


def labels_only(config: Config) -> Config:
    """Returns the part of a config that a command needs if it builds no loader and no network."""
    data = without(config["data"], "size", "batch_size", "workers", "cache_gb") | {
        "_target_": "ssd_lightning.data.Catalog"
    }
    return {"data": data, "trainer": {"accelerator": "cpu", "devices": 1, "precision": "32-true"}}


def require_objects(catalog: Catalog) -> None:
    train = catalog.split("train")
    if (train.difficult | train.crowd).all():
        raise UserError(
            f"The training split of {catalog.root} has no objects to learn: label some, or keep more classes."
        )
