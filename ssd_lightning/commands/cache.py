"""`ssd cache` lists the feature cache, or clears it together with the cached graphs of detectors."""

import shutil
from collections.abc import Sequence
from datetime import datetime

from ssd_lightning.data.cache.storage import clear, feature_folder, format_size, list_folders, total_size
from ssd_lightning.errors import UserError
from ssd_lightning.inference.graph_cache import graph_folder


def run(arguments: Sequence[str]) -> int:
    if unknown := set(arguments) - {"clear=true", "clear=false"}:
        raise UserError(f"{min(unknown)} is not a setting of ssd cache: its only one is clear=true.")
    folders = list_folders()
    for folder in sorted((folder for folder in folders if folder.files), key=lambda folder: max(folder.files)):
        size = format_size(total_size(folder.files))
        last_used = datetime.fromtimestamp(max(folder.files).last_used)
        print(f"{size:>8}  {len(folder.files):>4,} files  last used {last_used:%Y-%m-%d %H:%M}  {folder.description}")
    size = format_size(sum(total_size(folder.files) for folder in folders))
    if "clear=true" in arguments:
        clear(folders)
        shutil.rmtree(graph_folder(), ignore_errors=True)
        print(f"Removed {size} from {feature_folder()}.")
    else:
        print(f"{size} in {feature_folder()}. To remove it: ssd cache clear=true")
    return 0
