"""Checks a GPU: first that it computes what a CPU does, then its speed. It needs no network and no data.

python experiments/gpu.py                   # all of it
python experiments/gpu.py tests sixteen     # some parts

Without a GPU it rehearses on the CPU, at sizes that measure nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import steps
from common import print_head, print_row, rows, ssd
from operations import print_operations

from ssd_lightning.data.generated import generated_set

SIXTEEN = "anchors.grids=[20,10,5],[10,5]", "anchors.k=4,1,2,6", "matcher.threshold=0.5,0.4"
REHEARSAL = "backbone.name=test_vit", "data.size=64", "head.channels=8", "trainer.max_epochs=1"


def sixteen(options):
    """Whole sweeps of the default recipe, from a warm cache. A fifth of the images validates after every epoch."""
    settings = f"data.root={options.root}", "data.val=null", "backbone.pretrained=false", "logger=csv"
    settings += REHEARSAL if steps.ON_CPU else ("trainer.max_epochs=10",)
    with tempfile.TemporaryDirectory() as folder:

        def train(name, *swept):
            whole = ssd("train", "-m", *settings, *swept, f"out={folder}/{name}", cache=folder).seconds
            return whole, float(rows(f"{folder}/{name}/results.csv")[0]["seconds"])

        train("fill", "trainer.max_epochs=1")
        for graphs in ["cuda_graphs=false"] if steps.ON_CPU else ["cuda_graphs=false", "cuda_graphs=true"]:
            one, many = train(f"one-{graphs}", graphs), train(f"sixteen-{graphs}", graphs, *SIXTEEN)
            for work, alone, together in zip(("whole command", "its epochs"), one, many, strict=True):
                cells = f"{together:.1f} s", f"sixteen times one: 16 x {alone:.1f} s"
                yield f"Sixteen cached variants, `{graphs}`, {work}", *cells, 16 * alone / together


def run_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(min(8, os.cpu_count())), "--dist=load", "tests/gpu"]
    variables = os.environ | {"SSD_TEST_DEVICE": steps.DEVICE.type, "OMP_NUM_THREADS": "1"}
    if subprocess.run(command, cwd=Path(__file__).parents[1], env=variables).returncode:
        sys.exit("The device does not give the right results, so nothing is timed.")


if __name__ == "__main__":
    benchmarks = {
        "sixteen": sixteen,
        "training": partial(steps.training, stock_peer=False),
        "loss": steps.loss,
        "suppression": steps.suppression,
    }
    parts = ["tests", "operations", *benchmarks]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(parts)}")
    options = parser.parse_args()
    if unknown := set(chosen := options.only or parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    if "tests" in chosen:
        run_tests()
    if "operations" in chosen:
        print_operations()
    options.root, options.trained = generated_set() if steps.ON_CPU else generated_set(2500), []
    print_head("Work", "ssd_lightning", "Peer", "Ratio")
    for benchmark in (benchmark for name, benchmark in benchmarks.items() if name in chosen):
        for *cells, ratio in benchmark(options):
            print_row(*cells, f"{ratio:.1f}x")
