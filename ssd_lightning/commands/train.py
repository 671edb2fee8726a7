"""`ssd train`"""

from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

from rich.console import RenderableType

from ssd_lightning.commands.detector import DetectorCommand, require_same_holdout
from ssd_lightning.commands.labels import require_objects
from ssd_lightning.commands.monitor import checked_monitor
from ssd_lightning.config import Config, build, copied, ranks, without
from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError
from ssd_lightning.inference.checkpoint import head_of
from ssd_lightning.inference.nms_caps import default_caps
from ssd_lightning.model import DefaultBoxes
from ssd_lightning.pretrained import locate
from ssd_lightning.runs.folder import Run
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import builders
from ssd_lightning.training.fine_tuning import load_head
from ssd_lightning.training.trainer_settings import fitted_to_splits, scored_images, settle_length
from ssd_lightning.work.train import train_group


class _Splits(NamedTuple):
    """What the checks need to know of a data set, which is read once for all the jobs that use it."""

    fingerprint: str
    scoring: str
    holds_out: bool
    train_images: int
    val: Records
    classes: list[str]
    caps: dict[str, int]


class Train(DetectorCommand):
    work: ClassVar[Callable[..., None]] = staticmethod(train_group)

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        """A typed checkpoint gives the detector's settings and the data, where nothing else that is typed does."""
        config["checkpoint"] = config["checkpoint"] and str(locate(config["checkpoint"]))
        if (
            not (checkpoint := builders.starting_checkpoint(config))
            or "checkpoint" not in typed
            or "experiment" in typed
        ):
            return config
        require_same_holdout(checkpoint, typed)
        start = without(checkpoint.for_evaluation(), *(key for key in typed if "." not in key))
        if "data.root" in typed or "data" in typed:  # another data set has its own splits
            start["data"] = config["data"] | {"size": checkpoint.config["data"]["size"]}
        result = config | start
        for key in typed:
            result = copied(config, result, key) if "." in key else result
        return result

    def check_settings(self, job: Job, machine: Machine) -> None:
        config = job.config
        if type(config["seed"]) is not int or config["seed"] < 0:
            raise UserError(f"seed should be a whole number from 0, not {config['seed']!r}.")
        DefaultBoxes(builders.build_recipe(config).anchors)
        for key in ("schedule", "nms", "logger"):
            build(config[key], key)
        self._settle_trainer(config, machine)
        trainer, data = settle_length(config["trainer"], 1), builders.build_data(config)
        lengths = [trainer.get(key) for key in ("max_epochs", "max_steps")]
        if 0 in lengths or not any(type(length) is int and length > 0 for length in lengths):
            raise UserError("trainer.max_epochs or trainer.max_steps should be above 0: the schedule needs an end.")
        if trainer.get("sync_batchnorm") and trainer["accelerator"] != "cuda" and ranks(config) > 1:
            raise UserError("trainer.sync_batchnorm needs GPUs: set it to false.")
        if data.augment.maps and not data.augment.needs_pixels and not config["backbone"].get("frozen"):
            self.notes["The backbone is trained, but sees the same pixels in every epoch: consider augment=ssd."] = None
        if data.batch_size % (devices := ranks(config)):
            raise UserError(f"data.batch_size={data.batch_size} is the total over {devices} devices: use a multiple.")

    def check(self, jobs: list[Job], machine: Machine) -> None:
        super().check(jobs, machine)
        if not self.light:  # the commands that only borrow a training's config log nothing
            for settings in (job.config["logger"] for job in jobs):
                self._once(build(settings, "logger").check, "logger", settings)

    def check_files(self, job: Job) -> str:
        config = job.config
        start = builders.starting_checkpoint(config)

        def read() -> _Splits:
            data = builders.build_data(config)
            dataset: Any = data.train_dataloader().dataset
            dataset.__getitems__([(0, 0)])
            require_objects(catalog := data.catalog)
            fingerprint = self._read(catalog, "train", "val")
            self._note_unknown_holdout(start, catalog)
            train, val = catalog.split("train"), catalog.split("val")
            caps = default_caps([train, val], start)
            return _Splits(fingerprint, catalog.scoring, catalog.holds_out, len(train), val, data.classes, caps)

        labels = without(config["data"], "size", "batch_size", "workers")
        splits = self._once(read, labels, config["augment"], config["checkpoint"])
        batch_size = build(config["data"], "data").batch_size
        config["trainer"] = settle_length(config["trainer"], splits.train_images)
        config["trainer"] = fitted_to_splits(config, batch_size, len(splits.val), splits.train_images)
        self._settle_caps(job, splits.caps, start)
        if not splits.holds_out and (idle := {"data.seed", "data.holdout"} & set(job.swept)):
            raise UserError(f"{min(idle)} has no effect beside a validation split: add data.val=null, or sweep seed.")
        self._check_network(config, splits.classes)
        scored = splits.val[: scored_images(config, batch_size, len(splits.val))]
        config["monitor"] = checked_monitor(config["monitor"], splits.scoring, scored)
        return splits.fingerprint

    def shown(self, run: Run) -> list[RenderableType]:
        shown = super().shown(run)
        if run.metrics.get("epoch") == 0:
            shown.append("Every epoch scored below the starting checkpoint, so best.ckpt keeps its weights.")
        return shown

    def _check_network(self, config: Config, classes: list[str]) -> None:
        settings = config["backbone"], config["data"]["size"], config["checkpoint"]
        backbone, anew = self._once(lambda: builders.build_backbone(config), *settings)
        if checkpoint := builders.starting_checkpoint(config):
            anew = anew + load_head(checkpoint, config, head_of(config, backbone, len(classes)), classes)
        if anew:
            self.notes[f"Not in {config['checkpoint']}, so these start anew: {'; '.join(anew)}."] = None
