"""What the commands that run a detector in a Trainer have in common."""

from collections.abc import Collection

from ssd_lightning.config import Config
from ssd_lightning.data import Catalog
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import ModelMetadata
from ssd_lightning.inference.nms_caps import raised_caps
from ssd_lightning.sweep.command import Command
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import builders
from ssd_lightning.training.trainer_config import check_trainer, resolve_length


class DetectorCommand(Command):
    """Holds the checks that `ssd train` and `ssd eval` share."""

    def _resolve_trainer(self, config: Config, machine: Machine) -> None:
        if type(config.get("cuda_graphs", False)) is not bool:
            raise UserError(f"cuda_graphs should be true or false, not {config['cuda_graphs']!r}.")
        config["trainer"] = machine.resolve_auto(config["trainer"])
        trainer = resolve_length(config["trainer"], 1)
        check_trainer(trainer)
        # The devices may be elsewhere, so the other settings are tried on this machine's CPU.
        here = {"trainer": trainer | {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"}}
        self._cached(lambda: bool(builders.build_trainer(here)), here)

    def _raise_nms_caps(self, job: Job, caps: dict[str, int], metadata: ModelMetadata | None) -> None:
        """Raises the NMS caps that the user left at their defaults to those that the data calls for."""
        if raised := raised_caps(job.config["nms"], caps, metadata, job.typed):
            job.config["nms"] = job.config["nms"] | raised
            values = " and ".join(f"nms.{key}={value}" for key, value in raised.items())
            self.notes[f"Some images are crowded, so NMS uses {values}."] = None

    def _note_unknown_holdout(self, metadata: ModelMetadata | None, catalog: Catalog) -> None:
        """Warns of a stopped run of format 1, which recorded neither its training nor its held-out images."""
        if (
            metadata
            and "root" in metadata.config["data"]
            and not (metadata.held_out or metadata.trained_on)
            and catalog.holds_out
        ):
            self.notes[
                "This checkpoint does not record which images it was trained on, so some of those that are held out "
                "may be among them. Trust only its scores on a test split or on new images."
            ] = None


def require_same_holdout(metadata: ModelMetadata, typed: Collection[str]) -> None:
    if metadata.held_out and "data.root" not in typed and (keys := {"data.holdout", "data.seed"} & set(typed)):
        raise UserError(f"{min(keys)} would validate on images that the checkpoint was trained on: remove it.")
