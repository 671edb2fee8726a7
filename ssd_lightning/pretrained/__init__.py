"""Where a detector comes from: a run, a file, or a name."""

import pkgutil
from pathlib import Path

from filelock import FileLock

from ssd_lightning.download import download
from ssd_lightning.errors import UserError, listing
from ssd_lightning.files import cache_folder, file_digest

SHIPPED = "voc"  # the default
REAL_TIME = "voc_mobile"
_TORCHVISION = {"ssd300_coco": "SSD300_VGG16_Weights", "ssdlite320_coco": "SSDLite320_MobileNet_V3_Large_Weights"}


def locate(source: object) -> Path:
    """Returns the file that `checkpoint=` stands for. A path that exists comes before a name."""
    name, path = str(source), Path(str(source)).expanduser().resolve()
    if (file := path / "best.ckpt" if path.is_dir() else path).is_file():
        return file
    if name in (SHIPPED, REAL_TIME):
        return Path(__file__).with_name(f"{name}.ckpt")
    if name in _TORCHVISION:
        return _downloaded(pkgutil.resolve_name(f"torchvision.models.detection:{_TORCHVISION[name]}").COCO_V1.url)
    names = listing([SHIPPED, REAL_TIME, *_TORCHVISION])
    raise UserError(f"There is no checkpoint at {file}: name one run's folder, a file, or one of {names}.")


def _downloaded(url: str) -> Path:
    """Returns torchvision's file in the user's cache folder. Its name ends with the start of its SHA-256."""
    path = cache_folder() / "weights" / url.rpartition("/")[2]
    unchecked = path.with_suffix(".unchecked")
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():  # another process may have fetched it meanwhile
                    download(url, unchecked)
                    if not file_digest(unchecked).startswith(path.stem.rpartition("-")[2]):
                        unchecked.unlink()
                        raise OSError("its checksum is wrong")
                    unchecked.replace(path)
    except OSError as error:
        raise UserError(f"{url} cannot be fetched ({error}): download it, and name the file.") from None
    return path
