from .scorer import COCOMetric as COCOMetric
from .scorer import Scorer as Scorer
from .scorer import VOCMetric as VOCMetric
