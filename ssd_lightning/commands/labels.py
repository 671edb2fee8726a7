"""For the commands that read a data set's labels."""

from ssd_lightning.config import Config, build, label, without
from ssd_lightning.data import Catalog
from ssd_lightning.data.records import Records
from ssd_lightning.data.resize import size_with_aspect
from ssd_lightning.errors import UserError, listing

# The keys of `data` that have no say in which images and objects are read.
_INPUT_KEYS = ("size", "keep_aspect", "tile", "tile_overlap")
LOADER_KEYS = ("batch_size", "workers", "cache_gb")


def labels_only(config: Config) -> Config:
    """Returns the part of a config that a command needs if it builds no loader and no network."""
    data = without(config["data"], *_INPUT_KEYS, *LOADER_KEYS) | {"_target_": "ssd_lightning.data.Catalog"}
    return {"data": data, "trainer": {"accelerator": "cpu", "devices": 1, "precision": "32-true"}}


def resolve_input_size(config: Config, train: Records) -> None:
    """Puts a height and a width in `data.size`, if `data.keep_aspect` leaves one of them to the data.

    The shorter side becomes a multiple of the finest stride, so that the finest grid fits the backbone's feature map.

    Args:
        train: The training images, or their tiles.
    """
    data = config["data"]
    if not (data.get("keep_aspect") and isinstance(data["size"], int)):
        return
    anchors = build(config["anchors"], "anchors")
    if not anchors.strides:
        strides = [max(1, round(data["size"] / max(cells))) for cells in anchors.cells]
        raise UserError(f"data.keep_aspect needs grids that follow the input: add 'anchors.strides={label(strides)}'.")
    config["data"] = data | {"size": list(size_with_aspect(data["size"], train.sizes, anchors.strides[0]))}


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
