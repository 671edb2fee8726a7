from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from ssd_lightning.report.agreement import Agreement
from tests.helpers import table
from tests.report.conftest import made_up


def sweep(name, *seeds):
    """Each seed lists the scores of k = 1, 2..."""
    runs = [(k, seed, score, 1) for seed, scores in enumerate(seeds) for k, score in enumerate(scores, start=1)]
    return made_up(Path(name), runs)


def test_correlations_and_regrets_by_hand(ssd):
    sweep("full", [0.1, 0.2, 0.3, 0.4, 0.6], [0.2, 0.1, 0.3, 0.4, 0.6])
    sweep("cheap", [0.1, 0.2, 0.3, 0.5, 0.4, 0.9])  # its sixth setting is not in the other
    sweep("flat", [0.3] * 5)
    ssd("compare", "full", "cheap", "flat", "out=o")
    rows = table("o/comparison.csv")
    assert [row["sweep"] for row in rows] == ["full, one seed against another", "cheap", "flat"]
    # One swap among five takes 6 * 2 / 120 from 1. The means tie k = 1 and 2.
    expected = [0.9, spearmanr([1, 1, 3, 4, 6], [1, 2, 3, 5, 4]).statistic, 0]
    assert [float(row["correlation"]) for row in rows] == pytest.approx(expected)
    assert [float(row["regret"]) for row in rows] == pytest.approx([0, 0.2, 0.6 - 0.32])
    assert Path("o/comparison.png").exists()


def test_a_key_that_is_ranked_wrongly_shows_beside_a_high_correlation():
    settings = [{"grid": grid, "k": k} for grid in range(4) for k in (0, 1)]
    pairs = [(10 * each["grid"] + each["k"], 10 * each["grid"] - each["k"]) for each in settings]
    found = Agreement("", "", [pairs], 8, settings)
    assert found.correlation == pytest.approx(1 - 6 * 8 / (8**3 - 8))
    assert found.by_key == {"grid": 1, "k": 0}


@pytest.mark.parametrize("pearson", [0, 0.8])
def test_the_interval_holds_the_true_correlation_95_times_in_100(pearson):
    true = 6 / np.pi * np.arcsin(pearson / 2)
    samples = np.random.default_rng(0).multivariate_normal([0, 0], [[1, pearson], [pearson, 1]], (1000, 12))
    intervals = [Agreement("", "", [pairs], 12).interval for pairs in samples]
    assert np.mean([low <= true <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.025)


def test_a_perfect_ranking_of_a_few_settings_is_not_certain():
    low, high = Agreement("", "", [[(n, n) for n in range(5)]], 5).interval
    assert low < 0.5
    assert high == pytest.approx(1)


def test_the_anchor_metrics_are_compared_and_mistakes_are_named(ssd):
    sweep("full", [0.1, 0.2, 0.3, 0.4, 0.5])
    ssd("anchors", "-m", "anchors.k=1,2,3,4,5", "anchors.zoom=2,3", "out=labels")
    assert "labels sweeps anchors.zoom, and the other does not" in ssd("compare", "full", "labels", status=2).err
    ssd("compare", "full", "labels", "anchors.zoom=2", "out=o")
    assert [row["figure"] for row in table("o/comparison.csv")] == ["mean_best_iou", "class_best_iou", "recall"]
    assert "have 4 finished variants in common" in ssd("compare", "full", sweep("few", [0.1] * 4), status=2).err
    assert "needs two sweeps" in ssd("compare", "full", status=2).err
