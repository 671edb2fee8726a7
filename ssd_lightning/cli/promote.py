"""`ssd promote SWEEP` is a sweep of `checkpoint=`."""

import argparse

from ssd_lightning.cli.arguments import split_folders
from ssd_lightning.cli.overrides import quoted
from ssd_lightning.commands.promote import Promote
from ssd_lightning.errors import UserError


def promotion(options: argparse.Namespace) -> Promote:
    """Turns `options` into those of that sweep."""
    folders, typed = split_folders("promote", options.overrides)
    if len(folders) > 1:
        raise UserError(f"ssd promote takes one sweep, and {folders[1]} is a second: write settings as KEY=VALUE.")
    tops = [text for text in typed if text.startswith("top=")]
    command = Promote(folders[0], *[text.removeprefix("top=") for text in tops[-1:]])  # type: ignore[arg-type]
    checkpoints = f"checkpoint={','.join(map(quoted, command.parents))}"
    options.overrides, options.multirun = (
        [*command.settings([text for text in typed if text not in tops]), checkpoints],
        True,
    )
    return command
