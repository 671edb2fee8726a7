"""`ssd explain`: pictures that follow one image through a detector."""

import torch

from ssd_lightning.config import Config, build
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.data.dataset import TrainingSet
from ssd_lightning.errors import UserError
from ssd_lightning.report.plots import steps
from ssd_lightning.runs.folder import Group
from ssd_lightning.training import builders
from ssd_lightning.work.finish import finish

_BATCH = 12


@torch.no_grad()
def explain(group: Group) -> None:
    [run] = group.runs
    config, out = run.config, run.folder
    data = builders.build_data(config)
    dataset, index = data.dataset(config["split"]), chosen_image(config, data)
    module = builders.build_module([config], data).eval()
    batch, image, [member] = dataset.__getitems__([index]), dataset.image(index), module.members
    [predictions], objects = module(batch.images), batch.targets.learnable().normalized()
    match = member.recipe.matcher(predictions.anchors, objects, predictions)
    found = build(config["nms"], "nms")

    steps.default_boxes(image, predictions.anchors.spec, out / "1-default-boxes.png")
    steps.matches(image, match, predictions.anchors, data.classes, out / "2-matches.png")
    if config["checkpoint"]:  # an untrained head has nothing to show
        steps.decoded(image, match, predictions, data.classes, out / "3-decoded.png")
        steps.suppression(image, predictions, found, config["score"], data.classes, out / "4-nms.png")
    training = TrainingSet(data.catalog.split("train"), data.classes, data.size, data.augment, config["seed"])
    samples = training.__getitems__([(0, place) for place in range(min(_BATCH, len(training)))])
    steps.augmented(samples, data.classes, out / "augmented.png")
    finish(run, {"objects": len(objects.labels), "positives": int(match.positive.sum())})


def chosen_image(config: Config, data: DetectionDataModule) -> int:
    """Its place in the split. Unless one is named, the first whose number of objects is nearest to three."""
    records, wanted = data.catalog.split(config["split"]), config["image"]
    if wanted is None:
        return min(range(len(records)), key=lambda place: abs((~records[place].difficult).sum() - 3))
    for place, record in enumerate(records):
        assert record.image
        if str(wanted) in (str(record.id), record.image.name, record.image.stem):
            return place
    example = f"name one by its id or file, such as {records[0].id}, or choose another split"
    raise UserError(f"image={wanted} is not in the {config['split']} split: {example}.")
