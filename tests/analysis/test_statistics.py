"""Each method against SciPy's own, and its false-alarm rate in seeded simulations."""

import numpy as np
import pytest
from scipy import signal, stats

from mlflow_bench.analysis import intervals
from mlflow_bench.analysis.compare import verdict
from mlflow_bench.analysis.history import change_points
from mlflow_bench.results.summary import percentile

TRIES = 2000
# 5% of 2,000 tries has a standard deviation of 0.5%.
ONE_IN_TWENTY = pytest.approx(0.05, abs=0.015)


def round_means(chance, *shape):
    """3% between processes, and 30 steps with 5% of noise that is correlated from step to step."""
    noise = signal.lfilter([(1 - 0.7**2) ** 0.5], [1, -0.7], chance.normal(0, 0.05, (*shape, 30)))
    return np.exp(chance.normal(0, 0.03, shape)) * np.exp(noise).mean(axis=-1)


def alarms(estimates):
    return np.mean([verdict(each.interval, 0.02, lower_is_better=True) in ("better", "worse") for each in estimates])


def test_intervals_and_percentiles_equal_the_libraries():
    chance = np.random.default_rng(0)
    for count in range(2, 30):
        a, b, c = chance.lognormal(0, 0.2, count), chance.lognormal(0.1, 0.4, count), chance.lognormal(size=count + 3)
        for ours, theirs in (
            (intervals.paired(a, b), stats.ttest_rel(np.log(b), np.log(a))),
            (intervals.separate(a, c, 0), stats.ttest_ind(np.log(c), np.log(a), equal_var=False)),
        ):
            assert ours.interval == pytest.approx(np.exp(theirs.confidence_interval()))
            assert ours.p_value == pytest.approx(theirs.pvalue)
        assert percentile(sorted(a), 95) == pytest.approx(np.percentile(a, 95))


@pytest.mark.parametrize("rounds", [2, 4, 6, 12])
def test_paired_rounds_cry_wolf_once_in_twenty_whatever_the_drift(rounds):
    chance = np.random.default_rng(rounds)
    drift = chance.lognormal(0, 0.3, (TRIES, 1, rounds))
    assert alarms(intervals.paired(*pair) for pair in drift * round_means(chance, TRIES, 2, rounds)) == ONE_IN_TWENTY


def test_six_rounds_find_ten_percent():
    assert alarms(intervals.paired(a, 1.1 * b) for a, b in round_means(np.random.default_rng(1), TRIES, 2, 6)) > 0.9


@pytest.mark.parametrize("drift", [0, intervals.DRIFT])
def test_separate_benchmarks_hold_their_rate_under_the_drift_that_is_allowed_for(drift):
    chance = np.random.default_rng(2)
    means = round_means(chance, TRIES, 2, 6) * chance.lognormal(0, drift, (TRIES, 2, 1))
    assert alarms(intervals.separate(*pair, drift) for pair in means) == ONE_IN_TWENTY


@pytest.mark.parametrize("earlier", [3, 10])
def test_the_prediction_interval_holds_its_rate_under_drift(earlier):
    chance = np.random.default_rng(earlier)
    means = round_means(chance, TRIES, earlier + 1, 4).mean(axis=-1) * chance.lognormal(0, 0.03, (TRIES, earlier + 1))
    assert alarms(intervals.against_history(row[:-1], row[-1]) for row in means) == ONE_IN_TWENTY


def test_holm_steps_down():
    assert intervals.holm([0.04, 0.01, 0.02]) == [True, True, True]
    assert intervals.holm([0.04, 0.01, 0.03]) == [False, True, False]


@pytest.mark.parametrize("length", [6, 12, 50, 300])
@pytest.mark.parametrize("noise", ["normal", "heavy-tailed"])
def test_the_change_point_detector_seldom_finds_one_in_noise(length, noise):
    chance = np.random.default_rng(length)
    logs = chance.normal(size=(300, length)) if noise == "normal" else chance.standard_t(3, (300, length))
    assert np.mean([bool(change_points(np.exp(0.04 * row).tolist(), 0.02)) for row in logs]) <= 0.05


def test_the_change_point_detector_finds_planted_shifts():
    level = np.repeat([100, 115, 100], [20, 15, 25])
    found = [
        change_points(row.tolist(), 0.02) for row in level * np.random.default_rng(5).lognormal(0, 0.03, (200, 60))
    ]
    assert np.mean([points == pytest.approx([20, 35], abs=1) for points in found]) > 0.9
    assert change_points([500.0] * 5 + [600.0] * 5, 0.02) == [5]
    assert change_points([500.0] * 5 + [505.0] * 5, 0.02) == change_points([500.0] * 10, 0.02) == []
