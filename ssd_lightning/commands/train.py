"""`ssd train`"""

from collections.abc import Callable, Collection
from typing import Any, ClassVar

from ssd_lightning.commands.detector import DetectorCommand, require_same_holdout
from ssd_lightning.commands.labels import require_objects
from ssd_lightning.errors import UserError, suggest
from ssd_lightning.evaluation.scorer import headline_figures
from ssd_lightning.model import DefaultBoxes
from ssd_lightning.pretrained import locate
from ssd_lightning.runs import assemble
from ssd_lightning.runs.config import Config, build, copied, ranks, without
from ssd_lightning.runs.length import settle_length
from ssd_lightning.runs.network import head_of
from ssd_lightning.runs.transfer import load_head
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.work.train import train_group


class Train(DetectorCommand):
    work: ClassVar[Callable[..., None]] = staticmethod(train_group)

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        """A typed checkpoint gives the detector's settings and the data, where nothing else that is typed does."""
        config["checkpoint"] = config["checkpoint"] and str(locate(config["checkpoint"]))
        if not (checkpoint := assemble.start_of(config)) or "checkpoint" not in typed or "experiment" in typed:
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
        DefaultBoxes(assemble.recipe(config).anchors)
        for key in ("schedule", "nms", "logger"):
            build(config[key], key)
        self._settle_trainer(config, machine)
        trainer, data = settle_length(config["trainer"], 1), assemble.training_data(config)
        lengths = [trainer.get(key) for key in ("max_epochs", "max_steps")]
        if 0 in lengths or not any(type(length) is int and length > 0 for length in lengths):
            raise UserError("trainer.max_epochs or trainer.max_steps should be above 0: the schedule needs an end.")
        for key in ("limit_train_batches", "limit_val_batches"):
            if trainer.get(key) == 0:
                raise UserError(f"trainer.{key} should be above 0: a run is chosen and ranked by its validation.")
        if trainer.get("sync_batchnorm") and trainer["accelerator"] != "cuda" and ranks(config) > 1:
            raise UserError("trainer.sync_batchnorm needs GPUs: set it to false.")
        if data.augment.maps and not data.augment.needs_pixels and not config["backbone"].get("frozen"):
            self.notes["The backbone is trained, but sees the same pixels in every epoch: consider augment=ssd."] = None
        if data.batch_size % (devices := ranks(config)):
            raise UserError(f"data.batch_size={data.batch_size} is the total over {devices} devices: use a multiple.")

    def check_files(self, job: Job) -> str:
        config = job.config

        def read() -> tuple[str, str, bool, int, list[str]]:
            data = assemble.training_data(config)
            dataset: Any = data.train_dataloader().dataset
            dataset.__getitems__([(0, 0)])
            require_objects(catalog := data.catalog)
            return self._read(catalog, "train", "val"), catalog.scoring, catalog.holds_out, len(dataset), data.classes

        labels = without(config["data"], "size", "batch_size", "workers")
        fingerprint, scoring, holds_out, images, classes = self._once(
            read, labels, config["augment"], config["checkpoint"]
        )
        config["trainer"] = settle_length(config["trainer"], images)
        if not holds_out and (idle := {"data.seed", "data.holdout"} & set(job.swept)):
            raise UserError(f"{min(idle)} has no effect beside a validation split: add data.val=null, or sweep seed.")
        self._check_network(config, classes)
        monitors = [f"val/{name}" for name in headline_figures(scoring)]
        config["monitor"] = config["monitor"] or monitors[0]
        if config["monitor"] not in monitors:
            reason = "cannot rank variants (losses of different anchors do not compare)"
            reason = reason if config["monitor"] == "val/loss" else "is not a figure of this data set"
            raise UserError(f"monitor={config['monitor']} {reason}: {suggest(str(config['monitor']), monitors)}")
        return fingerprint

    def _check_network(self, config: Config, classes: list[str]) -> None:
        settings = config["backbone"], config["data"]["size"], config["checkpoint"]
        backbone, anew = self._once(lambda: assemble.backbone(config), *settings)
        if checkpoint := assemble.start_of(config):
            anew = anew + load_head(checkpoint, config, head_of(config, backbone, len(classes)), classes)
        if anew:
            self.notes[f"Not in {config['checkpoint']}, so these start anew: {'; '.join(anew)}."] = None
