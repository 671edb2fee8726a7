"""What the commands that run a detector in a Trainer have in common."""

from collections.abc import Collection

from ssd_lightning.errors import UserError
from ssd_lightning.runs import assemble
from ssd_lightning.runs.checkpoint import Card
from ssd_lightning.runs.config import Config
from ssd_lightning.runs.length import settle_length
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.devices import Machine


class DetectorCommand(Command):
    def _settle_trainer(self, config: Config, machine: Machine) -> None:
        config["trainer"] = machine.settle(config["trainer"])
        # The devices may be elsewhere, so the other settings are tried on this machine's CPU.
        trainer = settle_length(config["trainer"], 1)
        here = {"trainer": trainer | {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}}
        self._once(lambda: bool(assemble.trainer(here)), here)


def require_same_holdout(card: Card, typed: Collection[str]) -> None:
    if card.held_out and "data.root" not in typed and (keys := {"data.holdout", "data.seed"} & set(typed)):
        raise UserError(f"{min(keys)} would validate on images that the checkpoint was trained on: remove it.")
