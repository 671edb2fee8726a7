"""How long each command and the Python interface take, start-up included, on a small and a large data set."""

import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

from common import print_head, print_row, ssd, timed, variables

from ssd_lightning.data import Catalog

# A light detector and one epoch, so that what is not training shows.
LIGHT = ("backbone.name=resnet18.a1_in1k", "data.size=160", "anchors.grids=[10,5]", "trainer.max_epochs=1")
FIVE = ("-m", "anchors.k=1,2,3,4,5")
DETECT = """
import sys
from pathlib import Path
from ssd_lightning import Detector
for found in Detector(sys.argv[1]).stream(sorted(Path(sys.argv[2]).iterdir())):
    pass
"""
FIT = """
import sys
import pytorch_lightning as pl
from ssd_lightning.data import DetectionDataModule
from ssd_lightning.model import Anchors, TimmBackbone
from ssd_lightning.training import Recipe, SSDModule
from ssd_lightning.hardware import best_accelerator, best_precision
data = DetectionDataModule(sys.argv[1], size=160)
module = SSDModule(TimmBackbone("resnet18.a1_in1k", size=160), data.classes, Recipe(Anchors([10, 5])))
precision = best_precision(best_accelerator())
pl.Trainer(max_epochs=1, devices=1, precision=precision, default_root_dir=sys.argv[2]).fit(module, data)
"""


def print_waits(small, large):
    columns = [dict(_waits(root)) for root in (small, large)]
    print_head("Seconds", *(f"{len(Catalog(root).split('train')):,} training images" for root in (small, large)))
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.1f}" if column[name] > 0.5 else f"{column[name]:.2f}" for column in columns))


def _waits(root):
    """In the order of a user's first day, from an empty cache."""
    with tempfile.TemporaryDirectory() as temporary:
        here = Path(temporary)
        data, run, photos = [f"data.root={root}"], f"checkpoint={here / 'train'}", here / "photos"
        photos.mkdir()
        for number, record in enumerate(islice(Catalog(root).split("train"), 1000)):
            (photos / f"{number}{record.image.suffix}").symlink_to(record.image.resolve())

        def command(*arguments, out=None, **more):
            return ssd(*arguments, f"out={here / (out or arguments[0])}", cache=here, **more).seconds

        def python(code, *arguments):
            line = [sys.executable, "-c", code, *map(str, arguments)]
            return timed(lambda: subprocess.run(line, env=variables(here), check=True, capture_output=True))[0]

        yield "`ssd --help`", ssd("--help", cache=here).seconds
        yield "A misspelt key", command("train", *data, "anchors.grid=[4]", status=2)
        yield "`ssd data`", command("data", *data)
        yield "`ssd anchors fit=true`", command("anchors", *data, "fit=true")
        yield "`ssd anchors -m`, five settings", command("anchors", *data, *FIVE, out="judged")
        yield "`ssd train`, filling the cache", command("train", *data, *LIGHT)
        yield "`ssd train -m`, five variants", command("train", *data, *LIGHT, *FIVE, out="sweep")
        yield "`ssd report`", command("report", here / "sweep")
        yield "`ssd compare`", command("compare", here / "sweep", here / "judged")
        yield "`ssd promote`, ten steps", command("promote", here / "sweep", "top=1", "trainer.max_steps=10")
        yield "`ssd eval`", command("eval", run)
        yield "`ssd anchors prune=true`", command("anchors", run, "prune=true", "tolerance=0", out="pruned")
        yield "`ssd lr`", command("lr", *data, *LIGHT)
        yield "`ssd explain`", command("explain", run)
        yield "`ssd export`", command("export", run)
        yield "`ssd predict`, up to 1,000 images", command("predict", run, f"source={photos}")
        yield "`ssd cache`", ssd("cache", cache=here).seconds
        yield "Python: `Detector` on those images", python(DETECT, here / "train", photos)
        yield "Python: `Trainer.fit`", python(FIT, root, here / "python")
