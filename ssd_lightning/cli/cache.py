"""`ssd cache` lists the feature cache, or clears it."""

from collections.abc import Sequence
from datetime import datetime

from ssd_lightning.cache import clear, feature_folder, gigabytes, shelves
from ssd_lightning.errors import UserError


def run(arguments: Sequence[str]) -> int:
    if unknown := set(arguments) - {"clear=true", "clear=false"}:
        raise UserError(f"{min(unknown)} is not a setting of ssd cache: its only one is clear=true.")
    held = [*reversed(shelves())]
    for shelf in held:
        if shelf.files:
            used, size = f"{datetime.fromtimestamp(shelf.used):%Y-%m-%d %H:%M}", gigabytes(sum(shelf.files.values()))
            print(f"{size:>8}  {len(shelf.files):>7,} images  last used {used}  {shelf.about}")
    total = gigabytes(sum(size for shelf in held for size in shelf.files.values()))
    if "clear=true" in arguments:
        clear(held)
        print(f"Removed {total} from {feature_folder()}.")
    else:
        print(f"{total} in {feature_folder()}. To remove it: ssd cache clear=true")
    return 0
