"""How many detections of an image are kept and scored."""

import math

COCO_CAP = 100  # pycocotools' maxDets, which applies to each class of each image


def detection_cap(most_objects: int) -> int:
    """Returns the cap on detections that suits a split whose most crowded image has `most_objects`.

    This is COCO's cap wherever a perfect detector fits under it. Otherwise the cap leaves room for as many false
    detections as there are objects, and is rounded up to a multiple of a hundred.
    """
    if most_objects <= COCO_CAP:
        return COCO_CAP
    return COCO_CAP * math.ceil(2 * most_objects / COCO_CAP)
