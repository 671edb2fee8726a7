"""The decisions of a race: which variants cannot be the best, and which need another seed."""

from collections.abc import Sequence

from scipy.special import ndtri

from ssd_lightning.evaluation.noise import SIGNIFICANCE_LEVEL, Noise, Replicates


def eliminated(noise: Noise, variants: Sequence[Replicates]) -> list[int]:
    """Returns the indices of the variants that are not the best, with a 2.5% risk of naming the one that is.

    Only the true best has to be protected, and only from its rivals (Hsu's comparisons with the best). So the test is
    one-sided, and is corrected for one comparison with each rival that is left. That is bolder than a verdict.
    A race looks several times, which together keeps the risk under 5%.
    """
    comparisons = noise.step_down(variants, lambda left: SIGNIFICANCE_LEVEL / (left - 1))
    return [index for index, comparison in comparisons.items() if comparison.is_significant]


def may_overtake(noise: Noise, variants: Sequence[Replicates], margin: float) -> list[int]:
    """Returns the indices of the variants that further seeds may put over `margin` ahead of the leader, and its own.

    It is empty if there are none. The noise of the images does not count, because no seed reduces it.
    """
    leader = max(variants, key=lambda variant: variant.mean)
    reach = float(ndtri(1 - SIGNIFICANCE_LEVEL))
    close = [
        index
        for index, variant in enumerate(variants)
        if variant is leader
        or leader.mean - variant.mean + margin < reach * noise.of_difference(leader, variant).seed_deviation
    ]
    return close if len(close) > 1 else []
