"""What the commands share in reading their arguments and in printing."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from rich.console import Console

from ssd_lightning.errors import UserError


def split_folders(command: str, arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The arguments that name sweeps, and the KEY=VALUE ones."""
    folders = [text for text in arguments if "=" not in text or Path(text).is_dir()]
    if not folders:
        raise UserError(f"ssd {command} needs a sweep: name its folder, as in ssd {command} outputs/my-sweep.")
    return [*map(Path, folders)], [text for text in arguments if text not in folders]


def new_out() -> str:
    return f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"


def console() -> Console:
    return Console(markup=False, highlight=False, soft_wrap=True, emoji=False)
