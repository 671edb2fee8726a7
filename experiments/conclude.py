"""The time that evaluating anchors takes on VOC2007.

python experiments/conclude.py VOCdevkit/VOC2007
"""

import argparse
import tempfile
from pathlib import Path

from common import print_head, print_row, ssd

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("root", type=Path)
options = parser.parse_args()
data = f"data.root={options.root}", "data.train=trainval", "data.val=test"
thresholds = "matcher.threshold=0.3,0.4,0.5,0.6,0.7"
print_head("Command", "Seconds")
with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    for name, keys in (
        ("the default grids", ["anchors.k=1,2,4,6", "anchors.zoom=1,2,3,4,5"]),
        ("SSD300's grids", ["anchors.grids=[38,19,10,5,3,1]", "anchors.k=1,2,4,6", "anchors.zoom=1,2,3,4,5"]),
    ):
        seconds, _ = ssd("anchors", "-m", *data, *keys, thresholds, f"out={folder / 'judged'}", cache=folder)
        print_row(f"Evaluating 100 settings on {name}", f"{seconds:.1f}")
