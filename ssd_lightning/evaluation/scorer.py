"""The figures that a data set is given."""

from collections.abc import Sequence

from ssd_lightning.evaluation.coco import COCO_METRICS, COCOMetric
from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.evaluation.voc import VOCMetric
from ssd_lightning.structures import Detections, Targets


class Scorer(DetectionMetric):
    """A data set's own figures, with each class's. VOC data gets COCO's twelve as well."""

    def __init__(self, classes: Sequence[str], scoring: str) -> None:
        super().__init__(classes)
        self.scoring = scoring

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        figures = VOCMetric(self.classes).score(detections, targets) if self.scoring == "voc" else {}
        return figures | COCOMetric(self.classes, per_class=not figures).score(detections, targets)


def summary_metrics(scoring: str) -> list[str]:
    """The figures that are not of one class. The first ranks models by default."""
    return ["voc07_map", "voc_map", *COCO_METRICS] if scoring == "voc" else list(COCO_METRICS)
