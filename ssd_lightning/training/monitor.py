"""Checks the monitor: the metric that chooses a training's best epoch and ranks the variants."""

from ssd_lightning.data.records import Records
from ssd_lightning.errors import UserError, suggest
from ssd_lightning.evaluation.metric_spec import COCO_AREAS
from ssd_lightning.evaluation.scorer import summary_metrics


def checked_monitor(monitor: object, scoring: str, val: Records) -> str:
    """Returns the monitor, or the data set's default. It must have a value on `val`, the images that are scored."""
    monitors = [f"val/{name}" for name in summary_metrics(scoring)]
    chosen = str(monitor or monitors[0])
    if chosen not in monitors:
        reason = "is not a metric of this data set"
        if chosen == "val/loss":
            reason = "cannot rank variants (losses of different anchors do not compare)"
        raise UserError(f"monitor={chosen} {reason}: {suggest(chosen, monitors)}")
    areas = val.area[~(val.difficult | val.crowd)]
    if not len(areas):
        raise UserError(
            f"The {len(val):,} validation images that are scored have no objects, so {chosen} cannot choose an epoch: "
            "name another data.val, or hold out more with data.val=null and data.holdout."
        )
    size = chosen.rpartition("_")[2]
    if size in COCO_AREAS and not ((areas >= COCO_AREAS[size][0]) & (areas <= COCO_AREAS[size][1])).any():
        raise UserError(
            f"monitor={chosen} has no value, because the {len(val):,} validation images that are scored have no "
            f"{size} objects: choose another, such as {monitors[0]}."
        )
    return chosen
