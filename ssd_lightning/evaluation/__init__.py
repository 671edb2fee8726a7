"""Scoring detections by VOC's and COCO's rules."""

from ssd_lightning.evaluation.coco import COCOMetric
from ssd_lightning.evaluation.scorer import Scorer
from ssd_lightning.evaluation.voc import VOCMetric

__all__ = ["COCOMetric", "Scorer", "VOCMetric"]
