"""`ssd eval`"""

from collections.abc import Collection
from pathlib import Path

from ssd_lightning.commands.detector import DetectorCommand, require_same_holdout
from ssd_lightning.config import Config, build, merged, without
from ssd_lightning.data.detections import detection_files, read_detections
from ssd_lightning.errors import UserError
from ssd_lightning.files import digest, file_digest
from ssd_lightning.inference.checkpoint import ModelMetadata
from ssd_lightning.inference.exported import Exported, nms_settings, open_detector
from ssd_lightning.inference.nms_caps import default_caps
from ssd_lightning.pretrained import locate
from ssd_lightning.sweep.command import absolute
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training.trainer_settings import fitted_to_splits
from ssd_lightning.work.evaluate import evaluate_group, saved_split, scored_data


class Eval(DetectorCommand):
    work = staticmethod(evaluate_group)

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        """Starts from the checkpoint's config, which only typed keys change."""
        if (config["checkpoint"] is None) == (config["detections"] is None):
            raise UserError("ssd eval scores one thing: give it either checkpoint=RUN or detections=PATH.")
        if config["detections"] is not None:
            if config["data"].get("root") is None:
                raise UserError("detections needs the labels to be scored against: add data.root=DIR.")
            if "nms" in config:
                raise UserError("nms has no effect on saved detections: remove it, or score a checkpoint.")
            return config | {"detections": absolute(config["detections"])}
        checkpoint = self._checkpoint(config)
        for key in typed if isinstance(checkpoint, Exported) else ():
            if key == "data.size" or key.startswith("trainer."):
                raise UserError(f"{key} is fixed in an exported detector: remove it, or score the checkpoint.")
        require_same_holdout(checkpoint, typed)
        start = checkpoint.for_evaluation() | {"trainer": {"precision": checkpoint.config["trainer"]["precision"]}}
        if "root" in config["data"]:  # another data set has its own images
            start = without(start, "data.images", "data.annotations")
        elif "root" not in start["data"]:
            raise UserError(f"{config['checkpoint']} does not say which data set to score it on: add data.root=DIR.")
        return merged(start, config) | {"checkpoint": str(locate(config["checkpoint"]))}

    def check_settings(self, job: Job, machine: Machine) -> None:
        job.config["split"] = str(job.config["split"])
        build(job.config["data"], "data")
        build(job.config.get("nms"), "nms")
        self._settle_trainer(job.config, machine)

    def check_files(self, job: Job) -> str:
        config = job.config
        if config["detections"]:
            return self._once(lambda: self._read_saved(config), config)
        checkpoint = self._checkpoint(config)
        if isinstance(checkpoint, Exported):
            nms_settings(build(config["nms"], "nms"))  # refuses an NMS that the file cannot run

        def read() -> tuple[str, int, dict[str, int]]:
            data = scored_data(config, checkpoint)
            records = data.dataset(config["split"]).records
            fingerprint = self._read(data.catalog, config["split"])
            if config["split"] == "val":
                self._note_unknown_holdout(checkpoint, data.catalog)
            return fingerprint, len(records), default_caps([records], checkpoint)

        fingerprint, images, caps = self._once(read, without(config, "nms"))
        config["trainer"] = fitted_to_splits(config, build(config["data"], "data").batch_size, images)
        self._settle_caps(job, caps, checkpoint)
        return fingerprint

    def _read_saved(self, config: Config) -> str:
        files = detection_files(Path(config["detections"]))
        data, split = saved_split(config)
        if split != config["split"]:
            self.notes["This data set has no splits, so all of it is scored."] = None
        read_detections(Path(config["detections"]), data.catalog.split(split), data.catalog.categories)
        return digest(self._read(data.catalog, split), [file_digest(file) for file in files])

    def _checkpoint(self, config: Config) -> ModelMetadata:
        path, trust = locate(config["checkpoint"]), config["trust"] is True
        return self._once(lambda: open_detector(path, trust), str(path), trust)
