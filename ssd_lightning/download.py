"""Downloading a file, with a timeout."""

from pathlib import Path

TIMEOUT_SECONDS = 30  # for connecting, and for each wait for more data


def download(url: str, path: Path) -> None:
    """Writes `path` once it is whole, resuming an interrupted download. Raises `OSError` on any failure."""
    import gdown  # it takes a while to import, and few commands download anything

    try:
        gdown.download(url, str(path), resume=True, use_cookies=False, timeout=TIMEOUT_SECONDS)
    except gdown.DownloadError as error:
        raise OSError(str(error).partition("\n")[0]) from None
