"""COCO's twelve figures, computed by hotcoco."""

import hotcoco
import numpy as np
from torch import Tensor

from ssd_lightning.evaluation.metric import DetectionMetric
from ssd_lightning.structures import Detections, Targets

FIGURES = (
    *("map", "map_50", "map_75", "map_small", "map_medium", "map_large"),
    *("mar_1", "mar_10", "mar_100", "mar_small", "mar_medium", "mar_large"),
)


class COCOMetric(DetectionMetric):
    """The twelve `FIGURES`, and `ap/CLASS`. COCO knows no difficult objects, so they count as crowd regions."""

    def score(self, detections: Detections, targets: Targets) -> dict[str, float]:
        images = [{"id": i, "width": w, "height": h} for i, (w, h) in enumerate(targets.sizes.tolist())]
        truth = hotcoco.COCO.from_arrays(
            images,
            [{"id": label, "name": name} for label, name in enumerate(self.classes)],
            targets.image.numpy(),
            targets.labels.numpy(),
            _xywh(targets.boxes),
            area=targets.area.double().numpy(),
            iscrowd=(targets.crowd | targets.difficult).numpy(),
        )
        columns = detections.image, _xywh(detections.boxes), detections.scores, detections.labels
        evaluation = hotcoco.COCOeval(truth, truth.load_res(np.column_stack([np.asarray(c) for c in columns])), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()  # fills in `stats` without printing
        figures = dict(zip(FIGURES, map(float, evaluation.stats), strict=True))
        figures["map"] = max(figures["map"], 0.0)  # a monitor has a value even where there are no objects
        if self.per_class:
            results = evaluation.get_results(per_class=True)
            figures |= {f"ap/{name}": results.get(f"AP/{name}", -1) for name in self.classes}
        return {name: value for name, value in figures.items() if value >= 0}


def _xywh(boxes: Tensor) -> np.ndarray:
    corners = boxes.double().numpy()
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)
