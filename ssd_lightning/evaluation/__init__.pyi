from .coco import COCOMetric as COCOMetric
from .scorer import Scorer as Scorer
from .voc import VOCMetric as VOCMetric
