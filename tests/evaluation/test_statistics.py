from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats

from ssd_lightning.evaluation import Scorer
from ssd_lightning.evaluation.bootstrap import bootstrap_scores, resample_weights
from ssd_lightning.evaluation.diagnosis import diagnose
from ssd_lightning.evaluation.noise import Comparison, Noise, Replicates, Uncertainty, _tukey_level
from ssd_lightning.evaluation.racing import eliminated, may_overtake
from ssd_lightning.evaluation.scorer import summary_metrics
from tests.evaluation.simulated import CLASSES, detect, split
from tests.helpers import detections, targets


def plainly_rescored(found, objects, drawn):
    """The figures of a split that really holds the drawn images."""

    def rows(image):
        each = [(image == source).nonzero()[:, 0] for source in drawn]
        return torch.cat(each), torch.repeat_interleave(torch.tensor([len(part) for part in each]))

    (found_rows, found_image), (true_rows, true_image) = rows(found.image), rows(objects.image)
    resample = replace(found[found_rows], image=found_image), replace(objects.only(true_rows), image=true_image)
    return Scorer(CLASSES, "voc").score(*resample)


def test_each_resample_scores_as_a_split_of_those_images_does():
    objects, hardness = split(40, 0)
    found, weights = detect(objects, hardness, 1, np.random.default_rng(0)), resample_weights(40)[:, :5]
    plain = [plainly_rescored(found, objects, np.repeat(np.arange(40), column.astype(int))) for column in weights.T]
    for figure in summary_metrics("voc"):
        expected = [figures[figure] for figures in plain]
        assert bootstrap_scores(figure, found, objects, CLASSES, weights) == pytest.approx(expected, abs=1e-9), figure


def replicates(objects, hardness, skills, rng, weights, name):
    once = np.column_stack([np.ones(len(objects)), weights])
    runs = [
        bootstrap_scores("voc07_map", detect(objects, hardness, skill, rng), objects, CLASSES, once) for skill in skills
    ]
    return Replicates({seed: run[0] for seed, run in enumerate(runs)}, np.mean(runs, axis=0)[1:], name)


def test_the_interval_is_as_wide_as_a_plain_bootstraps():
    objects, hardness = split(100, 1)
    variant = replicates(objects, hardness, [1], np.random.default_rng(1), resample_weights(100), "a")
    found, rng = detect(objects, hardness, 1, np.random.default_rng(1)), np.random.default_rng(2)
    plain = [plainly_rescored(found, objects, rng.integers(100, size=100))["voc07_map"] for _ in range(200)]
    low, high = np.percentile(plain, [2.5, 97.5])
    variant.trained = False
    assert Noise([variant], 100).margin(variant) == pytest.approx((high - low) / 2, rel=0.15)


def simulated_sweep(seed, skills, seeds, seed_noise):
    """Returns whether each variant but the best is called worse."""
    (objects, hardness), rng, weights = split(150, seed), np.random.default_rng(seed), resample_weights(150)[:, :200]
    variants = [
        replicates(objects, hardness, rng.normal(skill, seed_noise, seeds), rng, weights, name)
        for name, skill in enumerate(skills)
    ]
    variants = [replace(variant, trained=seed_noise > 0) for variant in variants]
    return [comparison.is_significant for comparison in Noise(variants, 150).verdicts(variants).values()]


@pytest.mark.parametrize(
    ("variants", "seeds", "seed_noise", "sweeps"),
    [
        (3, 3, 0.5, 40),
        *(
            pytest.param(*case, 200, marks=pytest.mark.slow)
            for case in [(2, 1, 0), (8, 1, 0), (2, 2, 0.5), (2, 3, 1.0), (6, 3, 0.5)]
        ),
    ],
)
def test_equal_variants_are_seldom_told_apart(variants, seeds, seed_noise, sweeps):
    declared = sum(any(simulated_sweep(seed, [1] * variants, seeds, seed_noise)) for seed in range(sweeps))
    print(f"{declared} of {sweeps}")
    assert declared <= stats.binom.ppf(0.95, sweeps, 0.05)


def test_a_planted_difference_is_found():
    assert all(all(simulated_sweep(seed, [2.5, 0.5, 0.5], 3, 0.1)[:2]) for seed in range(8))


# val/map of ten real trainings on BCCD that differ only in their seed: `bccd-more-validation` of
# experiments/studies/seeds. Resampling its 175 images moves the difference of two runs by 0.0039 * sqrt(2).
REAL_SEEDS = [0.1982, 0.1948, 0.2092, 0.1944, 0.1997, 0.2241, 0.2077, 0.2084, 0.206, 0.186]


def one_seed_each(scores, training=None):
    rng = np.random.default_rng(0)
    return [Replicates({0: score}, rng.normal(score, 0.0039, 500), training or n) for n, score in enumerate(scores)]


def told_apart(a, b):
    return any(comparison.is_significant for comparison in Noise([a, b], 175).verdicts([a, b]).values())


def test_with_one_seed_real_trainings_of_one_recipe_are_seldom_told_apart():
    assert np.mean([told_apart(a, b) for a, b in combinations(one_seed_each(REAL_SEEDS), 2)]) <= 0.05


@pytest.mark.parametrize("scores", [(0.55, 0.45), (0.2, 0.14), (0.03, 0.0), (1.0, 0.95)])
def test_with_one_seed_a_large_gap_is_still_found(scores):
    assert told_apart(*one_seed_each(scores))


def test_one_training_under_two_nms_settings_gets_a_smaller_allowance():
    assert not told_apart(*one_seed_each([0.5, 0.47]))
    assert told_apart(*one_seed_each([0.5, 0.47], training="one"))
    assert not told_apart(*one_seed_each([0.5, 0.485], training="one"))


def test_another_variants_equal_seeds_do_not_remove_the_allowance():
    a, b = one_seed_each([0.5, 0.48])
    failed = Replicates({0: 0.0, 1: 0.0}, np.zeros(500), "learns nothing")
    assert Noise([a, b, failed], 175).of_difference(a, b).margin() > 0.035


def test_with_no_noise_of_images_the_verdict_is_students():
    a, b = [0.5, 0.52, 0.54], [0.44, 0.46, 0.48]
    variants = [Replicates(dict(enumerate(scores)), np.zeros(9), name) for name, scores in enumerate((a, b))]
    interval = stats.ttest_ind(a, b).confidence_interval()
    assert Noise(variants, 100).of_difference(*variants).margin() == pytest.approx((interval.high - interval.low) / 2)


def with_image_noise(scores, deviation=0.01):
    """Returns variants whose resamples are uncorrelated, so that every gap's deviation is sqrt(2) times theirs."""
    columns = np.linalg.qr(np.column_stack([np.ones(500), np.random.default_rng(0).normal(size=(500, len(scores)))]))[0]
    resampled = columns.T[1:] * deviation * 499**0.5
    return [Replicates({0: score}, resampled[n], n, trained=False) for n, score in enumerate(scores)]


def test_the_leaders_do_not_pay_for_hopeless_variants():
    variants = with_image_noise([0.6, 0.59, 0.58, 0.57, 0.565, 0.565, *[0.2] * 14])
    comparisons = Noise(variants, 500).verdicts(variants)
    assert [index for index in sorted(comparisons) if not comparisons[index].is_significant] == [1, 2, 3, 4, 5]
    # Tukey's table has 4.03 for six means, and 5.01 for twenty.
    assert comparisons[1].least_difference == pytest.approx(4.03 * 0.01, rel=0.01)
    assert comparisons[19].least_difference == pytest.approx(5.01 * 0.01, rel=0.01)


@pytest.mark.parametrize("variants", [2, 3, 24, 5000])
def test_tukeys_level_is_scipys(variants):
    critical = stats.studentized_range.ppf(0.95, variants, np.inf) / 2**0.5
    assert _tukey_level(variants) == pytest.approx(2 * stats.norm.sf(critical), rel=1e-3)


def test_what_would_settle_a_tie_is_by_hand():
    # Half of the least difference takes four times the data, or seeds alone if the images are not the limit.
    images = Comparison(0.02, 0.04, Uncertainty(4e-4, 500, 0, 0, 0))
    assert images.growth_to_settle(0.01) == pytest.approx((4, 4))
    seeds = Comparison(0.02, 0.04, Uncertainty(0.5e-4, 500, 3.5e-4, 50, 0))
    assert seeds.growth_to_settle(0.01) == pytest.approx((1, 7))


def test_a_race_eliminates_more_boldly_than_a_verdict_and_keeps_seeds_for_close_rivals():
    variants = with_image_noise([0.6, 0.5675, 0.599])
    noise = Noise(variants, 500)
    assert not any(comparison.is_significant for comparison in noise.verdicts(variants).values())
    assert eliminated(noise, variants) == [1]  # it is 2.30 deviations behind: over 2.24, and under Tukey's 2.34
    trained = [replace(variant, trained=True) for variant in variants]  # a gap's deviation over seeds is then 0.021
    assert may_overtake(noise, trained, margin=0.01) == [0, 2]
    assert may_overtake(noise, trained, margin=0.04) == []


def test_an_unstable_variant_does_not_drown_the_others():
    seeds = [[0.698, 0.7, 0.702], [0.598, 0.6, 0.602], [0.498, 0.5, 0.502], [0.65, 0.05, 0.62]]
    variants = [Replicates(dict(enumerate(scores)), np.zeros(9), name) for name, scores in enumerate(seeds)]
    noise = Noise(variants, 100)
    assert (
        noise.of_difference(*variants[:2]).margin()
        < 0.01
        < 0.3
        < noise.of_difference(variants[0], variants[3]).margin()
    )


def test_variants_of_one_training_are_paired_and_are_no_replicates():
    a, b = [0.5, 0.6, 0.7], [0.49, 0.588, 0.691]
    variants = [Replicates(dict(enumerate(scores)), np.zeros(9), "one") for scores in (a, b)]
    noise, paired, alone = (
        Noise(variants, 100),
        stats.ttest_rel(a, b).confidence_interval(),
        stats.sem(b) * stats.t.ppf(0.975, 2),
    )
    assert noise.of_difference(*variants).margin() == pytest.approx((paired.high - paired.low) / 2)
    assert noise.margin(variants[1]) == pytest.approx(alone)


@pytest.mark.parametrize("scoring", ["voc", "coco"])
def test_kinds_of_error_and_the_best_threshold_by_hand(scoring):
    cat, dog, hard, unseen = (0, 0, 10, 10, 0), (20, 0, 30, 10, 1), (40, 0, 50, 10, 0), (60, 0, 70, 10, 1)
    found = detections(
        [
            *((*cat, 0.9), (*cat, 0.8), (*dog[:4], 0, 0.7), (0, 0, 10, 3, 0, 0.6), (80, 80, 90, 90, 1, 0.55)),
            *((*hard, 0.52), (*dog, 0.5), (80, 0, 90, 9, 0, 0.1)),
        ],
        [(*cat, 0.45)],
    )
    objects = targets([cat, dog, hard, unseen], [cat], difficult=[2], size=100)
    diagnosis, _, kinds = diagnose(found, objects, ["cat", "dog"], scoring)
    assert kinds.tolist() == ["true", "duplicate", "class", "localisation", "background", "true", "true"]
    assert (diagnosis["threshold"], diagnosis["f1"]) == pytest.approx((0.45, 2 * 3 / (7 + 4)))
    assert diagnosis["counts"]["missed"] == 1
    assert diagnosis["precision"]["dog"] == [0.5] * 26 + [0] * 25
