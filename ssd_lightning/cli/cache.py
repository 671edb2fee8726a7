"""`ssd cache` lists the feature cache, or clears it."""

from collections.abc import Sequence
from datetime import datetime

from ssd_lightning.cache import clear, feature_folder, gigabytes, shelves, total
from ssd_lightning.errors import UserError


def run(arguments: Sequence[str]) -> int:
    if unknown := set(arguments) - {"clear=true", "clear=false"}:
        raise UserError(f"{min(unknown)} is not a setting of ssd cache: its only one is clear=true.")
    held = shelves()
    for _, about, entries in sorted((shelf for shelf in held if shelf.entries), key=lambda shelf: max(shelf.entries)):
        used = datetime.fromtimestamp(max(entries).used)
        print(f"{gigabytes(total(entries)):>8}  {len(entries):>4,} files  last used {used:%Y-%m-%d %H:%M}  {about}")
    size = gigabytes(sum(total(shelf.entries) for shelf in held))
    if "clear=true" in arguments:
        clear(held)
        print(f"Removed {size} from {feature_folder()}.")
    else:
        print(f"{size} in {feature_folder()}. To remove it: ssd cache clear=true")
    return 0
