"""Running until there is an answer, in seeded simulations through the code that decides at each look."""

import numpy as np
import pytest

from mlflow_bench import Metric
from mlflow_bench.analysis.intervals import LOOKS
from mlflow_bench.analysis.judge import going_on, judge
from mlflow_bench.results.model import Round, VariantResult
from tests.support.results import result

NOISES = ("normal", "heavy-tailed", "shifting")
MOST = 162


def noise(chance, kind, *shape):
    """With a standard deviation of 1 over the rounds, which are the last axis."""
    if kind == "heavy-tailed":
        return chance.standard_t(3, shape) / 3**0.5
    if kind == "normal":
        return chance.normal(size=shape)
    # The machine is quiet for a spell, and then three times as noisy, for all rows at once.
    is_loud = (np.cumsum(chance.random(shape[-1]) < 0.15) + chance.integers(2)) % 2
    return chance.normal(size=shape) * (1 + 2 * is_loud) / 5**0.5


def settled(rows, rounds=None, **settings):
    """`rows` have, for each metric, the value that every round would give. Returns the result when it stops."""
    taken, racing = [[] for _ in rows], range(len(rows))
    declared = {name: Metric(headline=True) for name in rows[0] if name != "step_ms"}
    looks = [rounds] if isinstance(rounds, int) else LOOKS
    for done, look in zip((0, *looks), looks, strict=False):
        for at in racing:
            taken[at] += [
                Round(round=n, status="finished", metrics={name: own[n] for name, own in rows[at].items()})
                for n in range(done, look)
            ]
        variants = [
            VariantResult(
                name=str(at),
                status="finished",
                looks=len(looks) > 1,
                declared=declared,
                rounds=own,
                metrics={name: sum(each.metrics[name] for each in own) / len(own) for name in rows[at]},
            )
            for at, own in enumerate(taken)
        ]
        judged = judge(result(*variants, interleaved=True, settings={"rounds": rounds, **settings}))
        racing = [int(each.name) for each in going_on(judged, [""], look, minutes=0)]
        if not racing:
            break
    return judged


def pair(chance, kind, ratios, spread):
    """A baseline and a candidate with these true ratios, whose rounds' log ratios have this standard deviation."""
    logs = np.log(list(ratios.values()))[:, None] + spread * noise(chance, kind, len(ratios), MOST)
    return [dict.fromkeys(ratios, [100.0] * MOST), dict(zip(ratios, (100 * np.exp(logs)).tolist(), strict=True))]


def rounds_of(judged):
    return sum(len(each.rounds) for each in judged.variants) / len(judged.variants)


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize(("truth", "rounds", "spread"), [(1, None, 0.1), (1.06, None, 0.1), (1.03, "auto", 0.04)])
def test_the_last_interval_misses_the_truth_in_at_most_6_percent(kind, truth, rounds, spread):
    chance = np.random.default_rng(0)
    found = [settled(pair(chance, kind, {"step_ms": truth}, spread), rounds).comparisons[0] for _ in range(500)]
    assert np.mean([not each.ci[0] <= truth <= each.ci[1] for each in found]) <= 0.06


@pytest.mark.parametrize("kind", NOISES)
def test_17_percent_under_10_percent_noise_is_found_in_under_9_rounds(kind):
    chance = np.random.default_rng(1)
    found = [settled(pair(chance, kind, {"step_ms": 1.17}, 0.1)) for _ in range(500)]
    assert np.mean([each.conclusions[0].overall == "worse" for each in found]) >= 0.95
    assert np.mean([rounds_of(each) for each in found]) < 9


def test_auto_goes_on_until_identical_code_is_within_the_margin():
    chance = np.random.default_rng(2)
    found = [settled(pair(chance, "normal", {"step_ms": 1}, 0.04), "auto").conclusions[0] for _ in range(100)]
    assert np.mean([each.overall == "same" for each in found]) >= 0.93


@pytest.mark.parametrize("rounds", [6, None])
def test_the_overall_verdict_on_five_metrics_of_identical_code_is_false_in_5_percent(rounds):
    chance, equal = np.random.default_rng(3), dict.fromkeys(["step_ms", "a_ms", "b_ms", "c_ms", "d_ms"], 1)
    found = [settled(pair(chance, "normal", equal, 0.04), rounds).conclusions[0] for _ in range(600)]
    # 5% of 600 tries has a standard deviation of 0.9%.
    assert np.mean([each.overall in ("better", "worse", "mixed") for each in found]) <= 0.06


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize(("count", "tries"), [(1, 300), (4, 150), (16, 100)])
def test_gates_of_5_percent_seldom_cry_wolf_and_catch_20_percent(kind, count, tries):
    chance, equal = np.random.default_rng(4), {f"part{n}_ms": 1 for n in range(count)}

    def failures(ratios):
        gate = ",".join(f"{name}:5%" for name in ratios)
        checks = [settled(pair(chance, kind, ratios, 0.078), gate=gate).gates for _ in range(tries)]
        return np.mean([any(each.fails for each in own) for own in checks])

    assert failures(equal) <= 0.05
    assert failures(equal | {"part0_ms": 1.2}) >= 0.99


@pytest.mark.parametrize("kind", NOISES)
def test_a_race_of_16_rows_finds_the_best_and_ties_none_that_is_far_behind(kind):
    chance, truths = np.random.default_rng(5), 1.06 ** np.arange(16)
    found = []
    for _ in range(120):
        drift = np.cumsum(chance.normal(0, 0.03, MOST))
        times = truths[:, None] * np.exp(drift + 0.1 * noise(chance, kind, 16, MOST))
        found.append(settled([{"step_ms": row} for row in times.tolist()]))
    assert np.mean([each.best.name == "0" for each in found]) >= 0.9
    assert np.mean([sum(bool(r.tied) and truths[int(r.name)] > 1.25 for r in each.ranking) for each in found]) <= 0.1
    assert np.mean([16 * rounds_of(each) for each in found]) <= 130


def test_the_true_best_of_equal_rows_is_seldom_ruled_out():
    chance = np.random.default_rng(6)
    found = [
        settled([{"step_ms": row} for row in np.exp(chance.normal(0, 0.1, (6, MOST))).tolist()]) for _ in range(200)
    ]
    assert np.mean([next(r for r in each.ranking if r.name == "0").tied is False for each in found]) <= 0.05


@pytest.mark.parametrize(("interleaved", "tied"), [(True, False), (False, True)])
def test_cases_that_were_not_interleaved_allow_for_drift(interleaved, tied):
    rows = settled([{"step_ms": [ms, ms + 0.1, ms - 0.1, ms]} for ms in (100, 105, 150)], 4).variants
    rows = [each.model_copy(update={"case_label": each.name}) for each in rows]
    assert [row.tied for row in judge(result(*rows, interleaved=interleaved)).ranking] == [None, tied, False]
