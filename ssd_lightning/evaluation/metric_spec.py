"""What a metric's name means: its benchmark's rule, IoU threshold, object sizes, cap on detections and class."""

import re
from dataclasses import dataclass
from typing import Literal

# COCO's ranges of area, in square pixels of the original image. Both ends are included.
COCO_AREAS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
# A third of the split's own objects each, by the share of its image that a box covers.
THIRDS = ("small_third", "middle_third", "large_third")
SIZE_RANGES = (*COCO_AREAS, *THIRDS)
APRule = Literal["11-point", "101-point", "area", "recall"]  # how a precision-recall curve becomes one number
VOC_AP_RULES: dict[str, APRule] = {"voc07": "11-point", "voc": "area"}  # by the prefix of the metrics' names
_NAME = re.compile(r"(?:(voc07|voc)_)?(m?)(ap|ar)(?:_(\w+))?(?:/(.+))?", re.DOTALL)


@dataclass(frozen=True)
class MetricSpec:
    """One metric. An attribute that is None does not narrow it.

    Attributes:
        iou: The one IoU threshold, in place of COCO's ten.
        size: One of the `SIZE_RANGES`.
        cap: How many detections of a class in an image count, in place of the split's own cap.
    """

    rule: APRule
    iou: float | None = None
    size: str | None = None
    cap: int | None = None
    class_name: str | None = None

    @classmethod
    def parse(cls, name: str) -> "MetricSpec | None":
        """Parses a name without its split, such as `map_75` or `voc07_ap/dog`. Returns None if it is no such metric."""
        if not (match := _NAME.fullmatch(name)):
            return None
        benchmark, mean, statistic, suffix, class_name = match.groups()
        if bool(mean) == bool(class_name):
            return None
        if benchmark:
            is_plain_ap = statistic == "ap" and not suffix
            return cls(VOC_AP_RULES[benchmark], iou=0.5, class_name=class_name) if is_plain_ap else None
        rule: APRule = "101-point" if statistic == "ap" else "recall"
        if suffix in SIZE_RANGES or (statistic == "ap" and not suffix):
            return cls(rule, size=suffix, class_name=class_name)
        if statistic == "ap" and suffix in ("50", "75"):
            return cls(rule, iou=int(suffix) / 100, class_name=class_name)
        if statistic == "ar" and re.fullmatch("[1-9][0-9]*", suffix or ""):
            return cls(rule, cap=int(suffix), class_name=class_name)
        return None

    @property
    def by_voc_rules(self) -> bool:
        return self.rule in VOC_AP_RULES.values()

    @property
    def label(self) -> str:
        """Its name as a paper would write it."""
        if self.by_voc_rules:
            name = f"{'AP' if self.class_name else 'mAP'} ({'VOC07' if self.rule == '11-point' else 'VOC'})"
        elif self.rule == "recall":
            name = f"AR{self.cap or ''}"
        else:
            name = f"AP{round(100 * self.iou)}" if self.iou else "AP"
        return ", ".join(part for part in (name, self.size and self.size.replace("_", " "), self.class_name) if part)
