"""The metrics with which a data set is scored."""

from collections.abc import Sequence

from ssd_lightning.evaluation.coco import COCO_METRICS, COCOMetric
from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.evaluation.voc import VOCMetric
from ssd_lightning.structures import Detections, Targets


class Scorer(DetectionMetric):
    """Computes the metrics of a data set's benchmark, overall and by class. VOC data gets COCO's twelve as well."""

    def __init__(self, classes: Sequence[str], scoring: str) -> None:
        super().__init__(classes)
        self.scoring = scoring

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        if self.scoring != "voc":
            return COCOMetric(self.classes).score(detections, targets)
        voc_metrics = VOCMetric(self.classes).score(detections, targets)
        return voc_metrics | COCOMetric(self.classes, per_class=False).score(detections, targets)


def summary_metrics(scoring: str) -> list[str]:
    """Returns the names of the metrics that cover all classes. The first one ranks models by default."""
    return ["voc07_map", "voc_map", *COCO_METRICS] if scoring == "voc" else list(COCO_METRICS)
