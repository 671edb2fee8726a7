"""`ssd explain` draws pictures that follow one image through a detector."""

from collections.abc import Collection

import albumentations as A
import torch
from rich.console import RenderableType

from ssd_lightning.commands.train import Train
from ssd_lightning.config import Config, build, targets
from ssd_lightning.data import DetectionDataModule, geometry
from ssd_lightning.errors import UserError
from ssd_lightning.report.plots import steps
from ssd_lightning.runs.folder import Group, Run
from ssd_lightning.settings import Fraction, checked
from ssd_lightning.sweep.jobs import Job
from ssd_lightning.training import builders

_AUGMENTED_IMAGES = 12


@checked
def _options(image: str | None = None, split: str = "val", score: Fraction | None = None) -> Config:
    return {"image": image, "split": split, "score": score}


class Explain(Train):
    optional_keys = (*Train.optional_keys, "image", "split", "score")
    in_process = True

    def complete(self, config: Config, typed: Collection[str]) -> Config:
        options = _options(**{key: config[key] for key in ("image", "split", "score") if key in config})
        config = super().complete(config, typed) | options
        if checkpoint := builders.starting_checkpoint(config):
            config["score"] = round(checkpoint.score, 2) if config["score"] is None else config["score"]
            augment = checkpoint.config.get("augment")
            if augment and not any(key.split(".")[0] in ("augment", "experiment") for key in typed):
                if config["trust"] is not True and (foreign := _foreign_steps(augment)):
                    raise UserError(
                        f"The checkpoint's augment would run {foreign[0]}: add trust=true, or type an augment=."
                    )
                config["augment"] = augment
        return config

    def check_files(self, job: Job) -> str:
        _chosen_image(job.config, builders.build_data(job.config))
        return super().check_files(job)

    @staticmethod
    @torch.no_grad()
    def work(group: Group) -> None:
        [run] = group.runs
        config, out = run.config, run.folder
        data = builders.build_data(config)
        dataset, index = data.dataset(config["split"]), _chosen_image(config, data)
        if tiles := dataset.tiles:  # follow the fullest tile, other than the last, which is the whole image
            own = tiles.of_image(index)
            index = max(own[:-1] or own, key=lambda tile: len(tiles.records[tile].names))
        module = builders.build_module([config], data).eval()
        batch, image, [member] = dataset.__getitems__([index]), dataset.image(index), module.members
        [predictions], objects = module(batch.images), batch.targets.learnable().normalized()
        match = member.recipe.matcher(predictions.anchors, objects, predictions)
        nms = build(config["nms"], "nms")

        steps.default_boxes(image, predictions.anchors.spec, out / "1-default-boxes.png")
        steps.matches(image, match, predictions.anchors, data.classes, out / "2-matches.png")
        if config["checkpoint"]:  # an untrained head has nothing to show
            steps.decoded(image, match, predictions, data.classes, out / "3-decoded.png")
            steps.suppression(image, predictions, nms, config["score"], data.classes, out / "4-nms.png")
        training = data.training_set()
        samples = training.__getitems__([(0, place) for place in range(min(_AUGMENTED_IMAGES, len(training)))])
        steps.augmented(samples, data.classes, out / "augmented.png")
        run.finish({"objects": len(objects.labels), "positives": int(match.positive.sum())})

    def summary(self, run: Run) -> list[RenderableType]:
        more = [] if run.config["checkpoint"] else ["With checkpoint=RUN it pictures the decoded boxes and NMS too."]
        return [*map(str, sorted(run.folder.glob("*.png"))), *more]


def _chosen_image(config: Config, data: DetectionDataModule) -> int:
    """Returns the image's index in the split. Unless one is named, it is the first with about three objects."""
    records, wanted = data.catalog.split(config["split"]), config["image"]
    if wanted is None:
        return min(range(len(records)), key=lambda place: abs((~records[place].difficult).sum() - 3))
    for place, record in enumerate(records):
        assert record.image
        if str(wanted) in (str(record.id), record.image.name, record.image.stem):
            return place
    example = f"name one by its id or file, such as {records[0].id}, or choose another split"
    raise UserError(f"image={wanted} is not in the {config['split']} split: {example}.")


def _foreign_steps(augment: Config) -> list[str]:
    """Returns the targets in an `augment` config that are neither our steps nor albumentations' transforms."""

    def is_step(package: str, name: str) -> bool:
        if package == "albumentations":
            return isinstance(found := getattr(A, name, None), type) and issubclass(found, A.BasicTransform)
        return package == "ssd_lightning.data" and (
            name in ("Augment", "Mosaic") or isinstance(getattr(geometry, name, None), type)
        )

    return [target for _, target in targets(augment) if not is_step(*target.rpartition(".")[::2])]
