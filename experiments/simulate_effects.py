"""Simulates sweeps with the noise of real trainings, to check that the intervals of a key's effect cover it.

python experiments/simulate_effects.py [--sweeps N]
"""

import argparse
from itertools import product

import numpy as np
from simulate_races import World

from ssd_lightning.evaluation.noise import Noise, Replicates

SHAPE = (2, 3, 2, 2)  # the values of four keys; the effect is that of the first
EFFECT = 0.02
# Each case gives the keys whose values decide a run's seed noise and its image noise. Other variants share that noise.
# The last entry says whether the variants with one value of the first key train jointly.
CASES = {
    "Every variant has its own noise": ((0, 1, 2, 3), (0, 1, 2, 3), False),
    "The noise of the images follows the key": ((0, 1, 2, 3), (0,), False),
    "Each value of the key has one joint backbone, with all the seed noise": ((0,), (0, 1, 2, 3), True),
    "Pairs of separate trainings share all their seed noise": ((0, 1, 2), (0, 1, 2, 3), False),
}


def shared_noise(rng, deviation, keys, draws):
    """Returns normal noise for each variant, which is equal among variants that agree in `keys`."""
    shape = [count if key in keys else 1 for key, count in enumerate(SHAPE)]
    return np.broadcast_to(rng.normal(0, deviation, (*shape, draws)), (*SHAPE, draws))


def coverage(world, seed_keys, image_keys, joint, seeds, sweeps):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(sweeps):
        of_seeds = shared_noise(rng, world.seeds, seed_keys, seeds)
        of_images = shared_noise(rng, world.images, image_keys, 501)  # the validation set's own, and 500 resamples
        terms = []
        for cell in product(*map(range, SHAPE)):
            scores = 0.6 + EFFECT * cell[0] + of_images[cell][0] + of_seeds[cell]
            weight = (2 * cell[0] - 1) / np.prod(SHAPE[1:])
            backbone = cell[:1] if joint else None
            terms.append(
                (weight, Replicates(dict(enumerate(scores)), of_images[cell][1:], cell, joint_backbone=backbone))
            )
        noise = Noise([variant for _, variant in terms], world.image_count)
        estimate = sum(weight * variant.mean for weight, variant in terms)
        covered += abs(estimate - EFFECT) <= noise.of_contrast(terms).margin()
    return covered / sweeps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sweeps", type=int, default=2000)
    sweeps = parser.parse_args().sweeps
    print("| Noise | One seed | Three seeds |\n| --- | --- | --- |")
    for name, keys in CASES.items():
        print(f"| {name} | {' | '.join(f'{coverage(World(), *keys, seeds, sweeps):.1%}' for seeds in (1, 3))} |")
