"""Accuracy against time on VOC2007: the default recipe and experiment=fast, from cold caches, and SSDLite320.

python experiments/race.py VOCdevkit/VOC2007 OUT [ssdlite default fast]

All are trained, and then each is scored once on the test set. What OUT already holds is not run again.
The plot is OUT/race.png.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import ssdlite_peer
from common import print_head, print_row, rows, ssd

from ssd_lightning.files import read_json, write_json

NAMES = {"fast": "experiment=fast", "default": "The default recipe", "ssdlite": "torchvision's SSDLite320"}


def train(root, run, *settings):
    """The whole command is timed, with its start-up, the filling of the cache, and validation."""
    history, ends = run / "history.csv", []

    def note_epochs(seconds):
        ends.extend([seconds] * (len(rows(history)) - len(ends) if history.exists() else 0))

    shutil.rmtree(run, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        data = f"data.root={root}", "data.train=trainval"
        seconds, _ = ssd("train", *settings, *data, f"out={run}", cache=cache, until=note_epochs)
    scores = [row["val/voc07_map"] for row in rows(history)]
    curve = [(end, float(score)) for end, score in zip(ends, scores, strict=True) if score]
    return {"seconds": seconds, "curve": curve}


def test(root, run):
    ssd("eval", f"checkpoint={run}", "split=test", "data.cache_gb=0", f"out={run / 'test'}", cache=run)
    return read_json(run / "test" / "metrics.json")["test/voc07_map"]


def best(result):
    return max(score for _, score in result["curve"])


def plot(results, path):
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, result in results.items():
        [line] = axes.plot(*zip(*((s / 60, 100 * m) for s, m in result["curve"]), strict=True), ".-", label=NAMES[name])
        end = result["seconds"] / 60, 100 * result.get("test", best(result))
        if "test" in result:
            axes.plot(*end, "*", color=line.get_color(), markersize=14, markeredgecolor="white")
        axes.annotate(f"{end[1]:.1f}", end, (9, -4), textcoords="offset points", color=line.get_color(), weight="bold")
    axes.set(xlabel="Minutes from a cold start", ylabel="VOC2007 mAP, 11-point", ylim=(0, 100))
    axes.set_xlim(0, 1.1 * max(result["seconds"] for result in results.values()) / 60)
    stars = " Stars: the test set." * any("test" in result for result in results.values())
    axes.set_title(f"Lines: 500 held-out images of trainval.{stars}", fontsize=10, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="the VOC2007 folder")
    parser.add_argument("out", type=Path)
    parser.add_argument("only", nargs="*", help=f"some of: {', '.join(NAMES)}")
    parser.add_argument("--train-only", action="store_true", help="leave the test set alone")
    options, results = parser.parse_args(), {}
    entrants = {
        "fast": (lambda root, run: train(root, run, "experiment=fast"), test),
        "default": (train, test),
        "ssdlite": (ssdlite_peer.train, ssdlite_peer.test),
    }
    paths = {name: options.out / f"{name}.json" for name in options.only or NAMES}
    if not (stock := options.out / "stock.json").exists():  # first, since the allocator's setting cannot be undone
        write_json(stock, {"epoch": ssdlite_peer.stock_epoch(options.root)})
    for name, path in paths.items():
        if not path.exists():
            write_json(path, entrants[name][0](options.root, options.out / name))
    print_head("Detector", "Minutes", "Validation mAP", "Test mAP")
    for name, path in paths.items():
        results[name] = result = read_json(path)
        if "test" not in result and not options.train_only:
            result["test"] = entrants[name][1](options.root, options.out / name)
            write_json(path, result)
        scores = (f"{100 * score:.1f}" if score else "" for score in (best(result), result.get("test")))
        print_row(NAMES[name], f"{result['seconds'] / 60:.1f}", *scores)
    print(f"\nWith the stock allocator, six epochs of SSDLite320 take {read_json(stock)['epoch'] / 10:.1f} minutes.")
    plot(results, options.out / "race.png")
