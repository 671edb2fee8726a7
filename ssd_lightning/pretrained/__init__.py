"""Where a detector comes from: a run, a file, or a name."""

import pkgutil
from pathlib import Path

from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import cache_folder

SHIPPED = "voc"
_TORCHVISION = {"ssd300_coco": "SSD300_VGG16_Weights", "ssdlite320_coco": "SSDLite320_MobileNet_V3_Large_Weights"}


def locate(source: object) -> Path:
    """The file that `checkpoint=` stands for. A path that exists comes before a name."""
    name, path = str(source), Path(str(source)).expanduser().resolve()
    if (file := path / "best.ckpt" if path.is_dir() else path).is_file():
        return file
    if name == SHIPPED:
        return Path(__file__).with_name("voc.ckpt")
    if name in _TORCHVISION:
        return _downloaded(pkgutil.resolve_name(f"torchvision.models.detection:{_TORCHVISION[name]}").COCO_V1.url)
    names = listing([SHIPPED, *_TORCHVISION])
    raise UserError(f"There is no checkpoint at {file}: name one run's folder, a file, or one of {names}.")


def _downloaded(url: str) -> Path:
    from torch.hub import download_url_to_file

    path = cache_folder() / "weights" / url.rpartition("/")[2]
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
        except (OSError, RuntimeError) as error:
            raise UserError(f"{url} cannot be fetched ({error}): download it, and name the file.") from None
    return path
