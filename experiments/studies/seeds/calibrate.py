"""How often a sweep with one seed calls a variant worse, with and without the allowance for seed noise.

python experiments/studies/seeds/calibrate.py OUT

OUT is the folder that run.sh has filled. "Without" is the same test with the noise of the images alone.
"""

import argparse
import math
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from statistics import fmean, variance

import numpy as np

from ssd_lightning.evaluation.noise import NMS_ALLOWANCE, SEED_ALLOWANCE, Noise, Replicates
from ssd_lightning.report.study import Study


def single_runs(study, variant):
    """Returns each of a variant's runs as a variant of its own, with one seed."""
    scores = variant.scores(study.monitor)
    return [
        Replicates({0: score}, np.array(evaluation["resampled"]), (variant.training, seed))
        for (seed, score), evaluation in zip(scores.items(), variant.evaluations, strict=True)
    ]


def calls_any_worse(sweep, images, allowance):
    sweep = [replace(run, trained=allowance) for run in sweep]
    return any(comparison.is_significant for comparison in Noise(sweep, images).verdicts(sweep).values())


def count_worse(sweeps, images):
    """Returns how many of the sweeps call a variant worse without the allowance and with it, and their number."""
    sweeps = list(sweeps)
    without, allowed = (sum(calls_any_worse(each, images, flag) for each in sweeps) for flag in (False, True))
    return np.array([without, allowed, len(sweeps)])


def needed_allowance(runs):
    """Returns the spread over seeds that resampling the images does not explain, in units of sqrt(p * (1 - p))."""
    explained = fmean((a.resampled - b.resampled).var(ddof=1) / 2 for a, b in combinations(runs, 2))
    scores = [run.mean for run in runs]
    return math.sqrt(max(0, variance(scores) - explained) / (fmean(scores) * (1 - fmean(scores))))


def shares(counts):
    without, allowed, total = counts
    return f"{without / total:.1%} → {allowed / total:.1%} of {total:,}"


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |")


def print_head(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_false_verdicts(folder):
    """All the runs of a setting are equally good, so any verdict of worse among them is false."""
    print_head(folder.name, "Metric", "Images", "Runs", "Mean", "SD", "Needed", "Sweeps of 2", "Sweeps of 4")
    totals = {2: 0, 4: 0}
    for sweep in sorted(folder.iterdir()):
        study = Study([sweep])
        runs = [run for variant in study.scored for run in single_runs(study, variant)]
        images, scores = study.scored[0].evaluations[0]["images"], [run.mean for run in runs]
        counts = {size: count_worse(combinations(runs, size), images) for size in totals}
        totals = {size: totals[size] + counts[size] for size in totals}
        figures = (f"{value:.3f}" for value in (fmean(scores), math.sqrt(variance(scores)), needed_allowance(runs)))
        print_row(sweep.name, f"`{study.monitor}`", images, len(runs), *figures, *map(shares, counts.values()))
    print_row("All", *[""] * 6, *map(shares, totals.values()))


def print_true_verdicts(sweep):
    study = Study([sweep])
    print_head("Better", "Worse", "Mean gap", "Called worse")
    for a, b in combinations(study.scored, 2):
        counts = count_worse(product(single_runs(study, a), single_runs(study, b)), a.evaluations[0]["images"])
        print_row(f"`{a.name}`", f"`{b.name}`", f"{a.score - b.score:.3f}", shares(counts))


def print_nms_verdicts(folder):
    """NMS settings do differ, so a verdict counts as false if it rejects the mean gap of the other seeds."""
    print_head("nms", "Metric", "Images", "Needed", "False verdicts")
    for sweep in sorted(folder.iterdir()):
        study, counts, needed = Study([sweep]), 0, 0.0
        images = study.scored[0].evaluations[0]["images"]
        for a, b in combinations(study.scored, 2):
            pairs = list(zip(single_runs(study, a), single_runs(study, b), strict=True))
            gaps = [one.mean - other.mean for one, other in pairs]
            explained = fmean((one.resampled - other.resampled).var(ddof=1) for one, other in pairs)
            needed = max(needed, math.sqrt(max(0, variance(gaps) - explained) / (2 * a.score * (1 - a.score))))
            for place, (one, other) in enumerate(pairs):
                levelled = replace(other, scores={0: other.mean + np.delete(gaps, place).mean()})
                counts += count_worse([(one, levelled)], images)
        print_row(sweep.name, f"`{study.monitor}`", images, f"{needed:.3f}", shares(counts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    print(f"The allowance is {SEED_ALLOWANCE}, and {NMS_ALLOWANCE} between NMS settings.")
    print_false_verdicts(out / "fit")
    print_false_verdicts(out / "check")
    print_true_verdicts(out / "gaps" / "grids")
    print_nms_verdicts(out / "nms")
