"""The loading and augmentation of torchvision's detection references."""

import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

TO_FLOAT = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
_CROP = [v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()]
_ZOOM_OUT = v2.RandomZoomOut({tv_tensors.Image: 117, Image.Image: 117, "others": 0})
SSD_STEPS = [v2.RandomPhotometricDistort(), _ZOOM_OUT, *_CROP]
POLICIES = {"ssdlite320": v2.Compose([*_CROP, TO_FLOAT]), "ssd300": v2.Compose([*SSD_STEPS, TO_FLOAT])}


def with_pillow(path):
    return Image.open(path).convert("RGB")


class Samples(Dataset):
    def __init__(self, records, classes, policy, decode=with_pillow):
        self.records, self.classes, self.policy, self.decode = records, list(classes), policy, decode

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        record = record.select_objects(~record.difficult)
        boxes = tv_tensors.BoundingBoxes(record.boxes.astype("f"), format="XYXY", canvas_size=record.size[::-1])
        labels = torch.tensor([self.classes.index(name) + 1 for name in record.names], dtype=torch.long)
        return self.policy(self.decode(record.image), {"boxes": boxes, "labels": labels})
