"""Makes a set of small objects in large images, by laying out a data set's images 4 by 4.

python experiments/mosaics.py BCCD mosaics

A mosaic holds images of one split, and each image is used once. The result has COCO's format.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image

from ssd_lightning.data import Catalog
from ssd_lightning.data.images import read_image
from ssd_lightning.data.resize import resize

ACROSS = 4


def write_split(catalog, split, out):
    records = catalog.split(split)
    cell = np.median(records.sizes, axis=0).astype(int)  # width, height
    width, height = (ACROSS * cell).tolist()
    order = np.random.default_rng(0).permutation(len(records))
    images, annotations = [], []
    (out / split).mkdir(parents=True, exist_ok=True)
    for number in range(len(records) // ACROSS**2):
        mosaic = Image.new("RGB", (width, height))
        for place in range(ACROSS**2):
            record = records[int(order[number * ACROSS**2 + place])]
            corner = cell * (place % ACROSS, place // ACROSS)
            mosaic.paste(Image.fromarray(resize(read_image(record.image), (cell[1], cell[0]))), corner.tolist())
            boxes = record.boxes * np.tile(cell / record.size, 2) + np.tile(corner, 2)
            for (x1, y1, x2, y2), name, ignored in zip(
                boxes, record.names, record.difficult | record.crowd, strict=True
            ):
                labels = {"image_id": number, "category_id": catalog.categories[name], "iscrowd": int(ignored)}
                annotations.append({"id": len(annotations) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]} | labels)
        images.append({"id": number, "file_name": f"{split}-{number}.jpg", "width": width, "height": height})
        mosaic.save(out / split / images[-1]["file_name"], quality=95)
    categories = [{"id": number, "name": name} for name, number in catalog.categories.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (out / "annotations").mkdir(exist_ok=True)
    (out / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    print(f"{split}: {len(images)} mosaics of {width}x{height}, with {len(annotations):,} objects")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the data set")
    parser.add_argument("out", type=Path, help="the folder of the mosaics")
    options = parser.parse_args()
    source = Catalog(options.root)
    for name in ("train", "val"):
        write_split(source, name, options.out)
