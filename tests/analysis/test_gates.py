"""Budgets, percentiles and values of zero, on rounds with chosen values."""

import random

import pytest

from mlflow_bench import Refusal
from mlflow_bench.analysis.history import against_past
from mlflow_bench.commands.compare import compare
from mlflow_bench.commands.sources import load_path
from mlflow_bench.limits import Budget, parse_gate, parse_within
from mlflow_bench.plan.planner import plan_from_arguments
from mlflow_bench.record.metrics import Metrics
from mlflow_bench.report import document, terminal
from mlflow_bench.results.model import PastRun, Round
from mlflow_bench.results.summary import summarize, summarize_steps
from tests.support.bench import TOY
from tests.support.results import STORED, judge, result, timed, variant

STEADY = [100, 101, 99, 100]


def gated(gate, *variants, **settings):
    return judge(
        result(*variants, settings={"gate": gate, **settings}),
    )


def outcomes(judged):
    return [each.outcome for each in judged.gates]


def test_gates_are_read_as_people_write_them():
    gate = parse_gate(" step_ms_p99 : 10% , peak_memory_mib <= 8e3,tokens_per_s>900; a:b_ms:1%,error_percent≤1%,")
    assert gate.thresholds == {"step_ms_p99": 0.1, "a:b_ms": 0.01}
    assert list(map(str, gate.budgets)) == ["peak_memory_mib<=8000", "tokens_per_s>900", "error_percent<=1"]
    assert [Budget("x", relation, 1).keeps(1) for relation in ("<=", "<", ">=", ">")] == [True, False, True, False]


def test_any_text_is_read_or_refused():
    chance = random.Random(0)
    for _ in range(3000):
        text = "".join(chance.choices(["x_ms", "<=", ">", "=", ":", "%", ",", " ", "5", ".", "-", "inf"], k=4))
        try:
            budgets = parse_gate(text).budgets
        except Refusal:
            continue
        assert parse_within(",".join(map(str, budgets))) == budgets


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--gate=step_ms_p98:5%", "did you mean 'step_ms_p9"),
        ("--gate=step_ms_p50:5%", "did you mean 'step_ms_median'"),
        ("--gate=step_ms_p98<=5", "did you mean 'step_ms_p9"),
        ("--gate=peak_memory_mb:5%", "did you mean 'peak_memory_mib'"),
        ("--gate=final_loss:5%", "give it a budget"),
        ("--gate=peak_memory_mib<=8GB", "plain number"),
        ("--gate=peak_memory_mib<=8,000", "a comma separates limits"),
        ("--gate=peak_memory_mib", "in quotes"),
        ("--within=step_ms:5%", "METRIC<=N"),
        ("--rank_by=token_per_sec", "did you mean 'tokens_per_s'"),
        ("--rank_by=cost_per_million_tokens", "price_per_hour"),
    ],
)
def test_what_is_wrong_on_its_face_is_refused_before_anything_runs(option, words):
    with pytest.raises(Refusal, match=words):
        plan_from_arguments([TOY, option])


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        ("step_ms<=102", "passed"),
        ("step_ms<=101", "inconclusive"),
        ("step_ms<=99", "inconclusive"),
        ("step_ms<=98", "tripped"),
        ("step_ms>=98", "passed"),
        ("step_ms>=102", "tripped"),
        ("error_percent<=0", "passed"),
        ("ttft_ms<=5", "unjudged"),
    ],
)
def test_a_budget_is_held_against_the_interval(gate, expected):
    alone = variant("a", step_ms=STEADY, error_percent=[0] * 4)  # 98.7 to 101.3
    assert outcomes(gated(gate, alone)) == [expected]
    assert gated(gate, alone, gate_inconclusive=True).gates[0].fails == (expected != "passed")


def test_a_budget_holds_every_variant_but_an_older_commit():
    def sides(*commits):
        return [variant("ab"[n], {"params": {"git_ref": each}}, step_ms=STEADY) for n, each in enumerate(commits)]

    assert [each.candidate for each in gated("step_ms<=50", *sides(None, None)).gates] == ["a", "b"]
    assert [each.candidate for each in gated("step_ms<=50", *sides("main", "HEAD")).gates] == ["b"]


def test_compare_holds_one_run_or_the_later_ones_to_a_budget():
    slow, fast = result(variant("a", step_ms=STEADY)), result(variant("a", step_ms=[10, 11, 10]), id="two")
    assert outcomes(compare([slow], gate="step_ms<=50")) == ["tripped"]
    assert outcomes(compare([slow, fast], gate="step_ms<=50")) == ["passed"]
    with pytest.raises(Refusal, match="did you mean 'step_ms'"):
        compare([slow, fast], gate="stepp_ms:5%")


def noisy(name, chance, steps, slow_share=0.0):
    def step():
        return chance.lognormvariate(2, 0.03) * (5 if chance.random() < slow_share else 1)

    return timed(name, [[step() for _ in range(steps)] for _ in range(6)])


@pytest.mark.parametrize("seed", range(5))
def test_rare_slow_steps_trip_the_percentile_and_not_the_median(seed):
    chance, gate = random.Random(seed), "step_ms_p99:20%,step_ms_median:20%"
    a, same, slow = noisy("a", chance, 400), noisy("b", chance, 400), noisy("b", chance, 400, 0.03)
    assert outcomes(gated(gate, a, same)) == ["passed", "passed"]
    assert {each.metric: each.outcome for each in gated(gate, a, slow).gates} == {
        "step_ms_median": "passed",
        "step_ms_p99": "tripped",
    }


def test_a_percentile_of_too_few_samples_gets_no_verdict_and_says_how_many_it_needs():
    chance = random.Random(0)
    judged = gated("step_ms_p99:20%,step_ms_p99<=999", noisy("a", chance, 20), noisy("b", chance, 20, 1))
    verdicts = {each.metric: each.verdict for each in judged.comparisons}
    assert (verdicts["step_ms_p95"], verdicts["step_ms_p99"]) == ("worse", "inconclusive")
    assert outcomes(judged) == ["unjudged"] * 3
    assert all("needs 100 samples a round, and has 20" in each.detail for each in judged.gates)
    assert "needs 100 steps a round" in plan_from_arguments([TOY, "--gate=step_ms_p99:20%"]).warnings[0]


def test_observed_values_count_as_samples():
    def side(name, factor):
        samples = {"gap_ms": [factor * n for n in range(1, 101)]}
        metrics = summarize_steps({"time_ms": [1.0]}, samples, Metrics())
        rounds = [Round(round=n, status="finished", metrics=metrics, observed={"gap_ms": 100}) for n in range(3)]
        return variant(name, {"rounds": rounds, "metrics": summarize(rounds, samples, Metrics())}, step_ms=[1])

    assert outcomes(gated("gap_ms_p99:20%", side("a", 1), side("b", 2))) == ["tripped"]


def test_a_file_whose_rounds_have_no_median_is_gated_on_its_steps():
    stored = load_path(STORED / "toy" / "sweep.json")
    assert "step_ms_median" not in stored.variants[0].rounds[0].metrics
    assert "unjudged" not in outcomes(compare([stored, stored], gate="step_ms_median:5%"))


def test_one_off_times_are_gated():
    a, b = variant("a", step_ms=STEADY, load_s=STEADY), variant("b", step_ms=STEADY, load_s=[150, 151, 149, 150])
    assert outcomes(gated("load_s:10%", a, b)) == ["tripped"]


@pytest.mark.parametrize(
    ("before", "after", "verdict", "outcome"),
    [
        ([0] * 4, STEADY, "worse", "tripped"),
        (STEADY, [0] * 4, "better", "passed"),
        ([0] * 4, [0] * 4, "same", "passed"),
    ],
)
def test_values_of_zero_are_judged_by_their_difference(before, after, verdict, outcome):
    judged = gated("stall_ms:5%", variant("a", stall_ms=before), variant("b", stall_ms=after))
    assert ([(each.ratio, each.verdict) for each in judged.comparisons], outcomes(judged)) == (
        [(None, verdict)],
        [outcome],
    )
    assert "difference" in terminal.render(document.summary(judged))
    fields = {"run_id": "", "workload": "w", "started_at": 0, "name": "b", "fingerprint": "f"}
    past = [PastRun(benchmark=str(n), **fields, metrics={"stall_ms": v}) for n, v in enumerate(before)]
    assert against_past(variant("b", stall_ms=after), past, "stall_ms", 0.02, 10).verdict == verdict
