"""`ssd eval`"""

from collections.abc import Collection
from pathlib import Path

from ssd_lightning.commands.detector import DetectorCommand, require_same_holdout
from ssd_lightning.data.detections import detection_files, read_detections
from ssd_lightning.errors import UserError
from ssd_lightning.files import digest, file_digest
from ssd_lightning.inference.exported import Exported, open_detector
from ssd_lightning.pretrained import locate
from ssd_lightning.runs.checkpoint import Card
from ssd_lightning.runs.config import Config, build, merged, without
from ssd_lightning.sweep.command import absolute
from ssd_lightning.sweep.devices import Machine
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.work.evaluate import evaluate_group, saved_split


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
        return merged(start, config) | {"checkpoint": str(locate(config["checkpoint"]))}

    def check_settings(self, job: Job, machine: Machine) -> None:
        job.config["split"] = str(job.config["split"])
        build(job.config["data"], "data")
        build(job.config.get("nms"), "nms")
        self._settle_trainer(job.config, machine)

    def check_files(self, job: Job) -> str:
        config = job.config

        def read() -> str:
            if config["detections"]:
                files = detection_files(Path(config["detections"]))
                data, split = saved_split(config)
                if split != config["split"]:
                    self.notes["This data set has no splits, so all of it is scored."] = None
                read_detections(Path(config["detections"]), data.catalog.split(split), data.catalog.categories)
                return digest(self._read(data.catalog, split), [file_digest(file) for file in files])
            checkpoint = self._checkpoint(config)
            data = build(config["data"], "data", classes=list(checkpoint.categories), held_out=checkpoint.held_out)
            data.dataset(config["split"])
            return self._read(data.catalog, config["split"])

        return self._once(read, without(config, "nms"))

    def _checkpoint(self, config: Config) -> Card:
        path, trust = locate(config["checkpoint"]), config["trust"] is True
        return self._once(lambda: open_detector(path, trust), str(path), trust)
