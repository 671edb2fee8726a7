"""Simulates sweeps and races with the noise of real trainings, to check their error rates and their power.

python experiments/simulate_races.py [--sweeps N]
"""

import argparse
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from scipy.optimize import brentq

from ssd_lightning.evaluation.noise import SIGNIFICANCE_LEVEL, Noise, Replicates
from ssd_lightning.evaluation.racing import eliminated, may_overtake

HOPELESS = list(np.linspace(0.45, 0.2, 19))
TRUE_SCORES = {
    "24 equal variants": [0.6] * 24,
    "Five equal leaders and 19 hopeless": [0.6] * 5 + HOPELESS,
    "One leader 0.001 ahead of 23": [0.601] + [0.6] * 23,
    "Five leaders 0.005 apart and 19 hopeless": [0.6, 0.595, 0.59, 0.585, 0.58, *HOPELESS],
    "24 variants 0.01 apart": list(0.6 - 0.01 * np.arange(24)),
}


@dataclass
class World:
    """The standard deviations of a score, as measured on BCCD in studies/shortcuts and studies/seeds.

    Attributes:
        images: Over validation sets, beyond what all the variants share.
        joint: Of a joint training's score around that of training alone.
        shrinkage: The factor by which joint training scales the differences between variants.
    """

    images: float = 0.009
    seeds: float = 0.012
    joint: float = 0.021
    shrinkage: float = 0.9
    image_count: int = 87

    def sweep(self, truth, seeds, rng):
        """Returns the variants of a whole sweep, and the scores that they tend to on its validation images."""
        on_these_images = rng.normal(truth, self.images)
        variants = [
            Replicates(dict(enumerate(rng.normal(score, self.seeds, seeds))), rng.normal(0, self.images, 500), index)
            for index, score in enumerate(on_these_images)
        ]
        return variants, on_these_images

    def worse(self, variants, best=None):
        comparisons = Noise(variants, self.image_count).verdicts(variants, best)
        return [variants[index] for index, comparison in comparisons.items() if comparison.is_significant]


def race(world, variants, on_these_images, rng, margin=0.01):
    """Takes the decisions of `sweep/race.py`. Returns the variants as far as they were trained, and those left."""
    errors = rng.normal(0, world.joint, len(variants))
    joint = on_these_images.max() + world.shrinkage * (on_these_images - on_these_images.max()) + errors
    screened = [replace(each, scores={0: score}, approximate=True) for each, score in zip(variants, joint, strict=True)]
    losers = eliminated(Noise(screened, world.image_count), screened)
    trained = [replace(each, scores={}) for index, each in enumerate(variants) if index not in losers]
    field = undecided = trained
    while undecided:
        for each in undecided:
            each.scores[len(each.scores)] = variants[each.training].scores[len(each.scores)]
        noise = Noise(field, world.image_count)
        losers = eliminated(noise, field)
        field = [each for index, each in enumerate(field) if index not in losers]
        undecided = [field[index] for index in may_overtake(noise, field, margin)]
        undecided = [each for each in undecided if len(each.scores) < len(variants[0].scores)]
    return trained, field


def error_rates(world, truth, sweeps):
    """Returns the shares of sweeps and of races with a false `worse`, of races that lose the best, and their cost."""
    rng, counts = np.random.default_rng(0), []
    for _ in range(sweeps):
        variants, on_these_images = world.sweep(truth, 3, rng)
        trained, left = race(world, variants, on_these_images, rng)

        def has_false_verdict(scored, contenders):
            best = max(contenders, key=lambda each: each.mean)
            return any(truth[each.training] >= truth[best.training] for each in world.worse(scored, best))

        lost = all(each.training != 0 for each in left)
        cost = sum(len(each.scores) for each in trained) / (3 * len(variants))
        counts.append((has_false_verdict(variants, variants), has_false_verdict(trained, left), lost, cost))
    return np.mean(counts, axis=0)


def effort_to_find(world, gap, step_down, sweeps):
    """Returns the multiple of the images and seeds with which a gap among five leaders is found 4 times in 5."""

    def power(effort):
        rng, truth, found = np.random.default_rng(0), [0.6, 0.6, 0.6, 0.6, 0.6 - gap, *HOPELESS], []
        # More seeds are simulated as quieter ones, so that the effort need not be a whole number.
        scaled = replace(world, images=world.images / effort**0.5, seeds=world.seeds / effort**0.5)
        for _ in range(sweeps):
            variants, _ = scaled.sweep(truth, 3, rng)
            noise = Noise(variants, round(world.image_count * effort))
            bonferroni = SIGNIFICANCE_LEVEL / (24 * 23 / 2)
            comparisons = noise.verdicts(variants) if step_down else noise.step_down(variants, lambda _: bonferroni)  # noqa: B023
            found.append(4 in comparisons and comparisons[4].is_significant)
        return fmean(found)

    return brentq(lambda effort: power(effort) - 0.8, 1, 60, rtol=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=1000)
    sweeps, world = parser.parse_args().sweeps, World()
    print(
        "| True scores | Sweeps with a false `worse` | Races with one | Races that lose the best | Runs trained alone |"
    )
    print("| --- | --- | --- | --- | --- |")
    for name, truth in TRUE_SCORES.items():
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in error_rates(world, truth, sweeps))} |", flush=True)
    ours, bonferroni = (effort_to_find(world, 0.02, step_down, sweeps // 2) for step_down in (True, False))
    print(f"\nA gap of 0.02 takes {ours / bonferroni:.0%} of the images and seeds that Bonferroni's correction needs.")
