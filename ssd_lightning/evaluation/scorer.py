"""The metrics with which a data set is scored."""

from collections.abc import Sequence

from ssd_lightning.evaluation.coco import COCO_METRICS, coco_metrics
from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.evaluation.metric_spec import VOC_AP_RULES
from ssd_lightning.evaluation.precision import RankedDetections
from ssd_lightning.evaluation.voc import match_voc
from ssd_lightning.structures import Detections, Targets


class VOCMetric(DetectionMetric):
    """Computes `voc07_map` (11-point) and `voc_map` (the curve's area), with `voc07_ap/CLASS` and `voc_ap/CLASS`."""

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        ranked = RankedDetections(detections, targets, match_voc(detections, targets))
        metrics = {}
        for prefix, rule in VOC_AP_RULES.items():
            aps = dict(zip(ranked.labels, ranked.class_scores(rule)[:, 0].tolist(), strict=True))
            metrics[f"{prefix}_map"] = sum(aps.values()) / max(1, len(aps))
            if self.per_class:
                metrics |= {f"{prefix}_ap/{self.classes[label]}": ap for label, ap in aps.items()}
        return metrics


class COCOMetric(DetectionMetric):
    """Computes the twelve `COCO_METRICS` and `ap/CLASS`. Difficult objects, which COCO lacks, count as crowd regions.

    On a split that is too crowded for COCO's cap of 100 detections, `max_detections` gives the cap that was used and
    `mar_CAP` the recall under it. `mar_1`, `mar_10` and `mar_100` always have the caps in their names.
    """

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        return coco_metrics(detections, targets, self.classes, self.per_class)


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
