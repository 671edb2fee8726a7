"""Fetching and unpacking a public data set."""

import hashlib
import shutil
import tarfile
import zipfile
from pathlib import Path

from filelock import FileLock

from ssd_lightning.download import download
from ssd_lightning.errors import UserError, describe
from ssd_lightning.settings import component


@component
class Archive:
    """A tar or zip file that holds part of a public data set.

    Attributes:
        has: The path of one of its files below `data.root`. If that file exists, the archive is not fetched.
        inside: The folder in the archive whose contents go into `data.root`.
    """

    url: str
    md5: str
    has: str
    inside: str = ""

    def fetch(self, root: Path) -> None:
        """Downloads and unpacks the archive into `root`, unless it is there. An interrupted download is resumed."""
        if (root / self.has).exists():
            return
        download_folder = root / ".download"
        try:
            download_folder.mkdir(parents=True, exist_ok=True)
            with FileLock(download_folder / "lock"):
                if not (root / self.has).exists():
                    self._unpack(self._download(download_folder), root)
        except (OSError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise UserError(
                f"{self.url} cannot be fetched into {root} ({describe(error)}): run the command again."
            ) from None

    def _download(self, download_folder: Path) -> Path:
        path = download_folder / self.url.rpartition("/")[2]
        download(self.url, path)
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if checksum != self.md5:
            path.unlink()
            raise UserError(f"{self.url} came with the checksum {checksum} and not {self.md5}: run the command again.")
        return path

    def _unpack(self, path: Path, root: Path) -> None:
        """Moves the archive's files into `root`, replacing none. The file `has` comes last, as it marks completion."""
        staging = path.with_suffix(".unpacked")
        shutil.rmtree(staging, ignore_errors=True)
        if zipfile.is_zipfile(path) and path.suffix == ".zip":
            with zipfile.ZipFile(path) as zipped:
                zipped.extractall(staging)
        else:
            extract_tar(path, staging)
        top = staging / self.inside
        for file in sorted(filter(Path.is_file, top.rglob("*")), key=lambda file: file == top / self.has):
            if not (target := root / file.relative_to(top)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
        shutil.rmtree(staging)
        path.unlink()


def extract_tar(path: Path, folder: Path) -> None:
    """Extracts only the regular files: no links, devices or permissions. Python 3.11.2 has no `filter` for that."""
    with tarfile.open(path) as tar:
        for member in tar:
            target = (folder / member.name).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise tarfile.TarError(f"{member.name} would be extracted outside the destination")
            if member.isfile() and (content := tar.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
