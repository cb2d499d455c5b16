import pytest

from mlflow_bench import Metric, Refusal
from mlflow_bench.commands.compare import compare
from mlflow_bench.report.document import Line, comparison_blocks
from mlflow_bench.results.model import Output, Round
from tests.support.results import judge, result, timed, variant

STEADY = [100, 101, 99, 100]


def scaled(*factors):
    return [value * factor for value, factor in zip(STEADY, factors * (4 // len(factors)), strict=True)]


def by_metric(found):
    return {each.metric: each for each in found.comparisons}


@pytest.mark.parametrize(
    ("metric", "factors", "expected"),
    [
        ("step_ms", (0.8, 0.81), "better"),
        ("step_ms", (1.2, 1.21), "worse"),
        ("tokens_per_s", (1.2, 1.21), "better"),
        ("step_ms", (1.01, 1.011), "same"),
        ("step_ms", (0.9, 1.1), "inconclusive"),
        ("peak_memory_mib", (0.5,), "better"),
        ("peak_memory_mib", (1,), "same"),
    ],
)
def test_verdicts(metric, factors, expected):
    [found] = judge(
        result(variant("a", **{metric: STEADY}), variant("b", **{metric: scaled(*factors)})), {}
    ).comparisons
    assert found.verdict == expected
    assert found.ratio == pytest.approx((factors[0] * factors[-1]) ** 0.5)


def test_one_sentence_covers_time_memory_and_energy():
    nvml = {"energy_source": "nvml"}
    a = variant("a", nvml, step_ms=STEADY, peak_memory_mib=STEADY, energy_j_per_step=STEADY)
    b = variant("b", nvml, step_ms=scaled(1.5), peak_memory_mib=scaled(0.5), energy_j_per_step=STEADY)
    [conclusion] = judge(result(a, b), {}).conclusions
    assert conclusion.overall == "mixed"
    assert conclusion.text == "b against a: better memory (x0.50); worse time (x1.50); same energy (x1.00)."


def test_steps_of_different_size_are_judged_per_token():
    a = variant("a", step_ms=STEADY, tokens=[10] * 4, tokens_per_s=STEADY)
    b = variant("b", step_ms=scaled(1.6), tokens=[20] * 4, tokens_per_s=scaled(1.25))
    assert judge(result(a, b), {}).conclusions[0].overall == "better"


def test_only_like_sources_are_compared():
    values = {"peak_memory_mib": STEADY, "peak_rss_mib": STEADY, "energy_j_per_step": STEADY}
    a = variant("a", {"memory_source": "mlx allocator", "energy_source": "rapl"}, **values)
    judged = judge(result(a, variant("b", {"energy_source": "nvml"}, **values)), {"peak_memory_mib": 0.02})
    assert [each.metric for each in judged.comparisons if each.ratio] == ["peak_rss_mib"]
    assert "unlike sources (mlx allocator and rss)" in by_metric(judged)["peak_memory_mib"].note
    assert "peak_rss_mib" in judged.conclusions[0].text
    assert [(each.outcome, each.fails) for each in judged.gates] == [("unjudged", True)]


def test_an_interrupted_benchmark_gets_no_verdict():
    stopped = {"status": "interrupted"}
    [found] = judge(
        result(variant("a", stopped, step_ms=STEADY), variant("b", stopped, step_ms=scaled(2))), {}
    ).comparisons
    assert (found.ratio, found.verdict) == (2, "inconclusive")


@pytest.mark.parametrize(
    ("gate", "factors", "strict", "expected"),
    [
        ("step_ms", (1.2, 1.21), False, ("tripped", True)),
        ("step_ms", (1.03, 1.031), False, ("passed", False)),
        ("step_ms", (0.5,), True, ("passed", False)),
        ("step_ms", (0.9, 1.5), False, ("inconclusive", False)),
        ("step_ms", (0.9, 1.5), True, ("inconclusive", True)),
        ("tokens_per_s", (0.8, 0.81), False, ("tripped", True)),
        ("tokens_per_s", (1.2, 1.21), False, ("passed", False)),
        ("energy_j_per_step", (1,), False, ("unjudged", True)),
    ],
)
def test_gates(gate, factors, strict, expected):
    a = variant("a", step_ms=STEADY, tokens_per_s=STEADY)
    b = variant("b", step_ms=scaled(*factors), tokens_per_s=scaled(*factors))
    [check] = judge(result(a, b, settings={"gate_inconclusive": strict}), {gate: 0.05}).gates
    assert (check.outcome, check.fails) == expected


def test_a_gate_whose_candidate_was_skipped_fails():
    skipped = variant("b", {"status": "skipped", "rounds": [], "metrics": {}}, step_ms=STEADY)
    assert [each.fails for each in judge(result(variant("a", step_ms=STEADY), skipped), {"step_ms": 0.05}).gates] == [
        True
    ]


def test_tokens_give_their_first_difference():
    def said(name, rows):
        trial = Round(round=0, status="finished", outputs={"tokens": Output(rows=rows)})
        return variant(name, {"rounds": [trial]}, step_ms=[1])

    [found] = judge(result(said("a", [[1, 2, 3], [4, 5, 6]]), said("b", [[1, 2, 3], [4, 5, 7]])), {}).agreements
    assert (found.agree, found.first_difference) == (False, 2)
    assert found.detail == "tokens differs from position 2 of 3, in 1 of 2 rows"


@pytest.mark.parametrize(("second", "warned"), [([14, 13, 12, 10, 10, 10], True), ([10, 10, 11, 10, 10, 10], False)])
def test_step_times_that_still_fall_in_every_round_are_a_warning(second, warned):
    series = ([15, 13, 11, 10, 10, 10], second)
    rounds = [Round(round=n, status="finished", steps={"time_ms": times}) for n, times in enumerate(series)]
    assert bool(judge(result(variant("a", {"rounds": rounds}, step_ms=[1]))).variants[0].warnings) == warned


def compared(first, second, **thresholds):
    gate = ",".join(f"{name}:{100 * share}%" for name, share in thresholds.items())
    return compare([first, second.model_copy(update={"id": "two"})], gate=gate)


def test_separate_benchmarks_are_matched_by_case_and_name_and_say_what_differs():
    def case(size, name, factor, **fields):
        return variant(name, {"case": {"size": size}, "case_label": f"size={size}", **fields}, step_ms=scaled(factor))

    first = result(case(1, "x", 1), case(1, "y", 2), case(2, "x", 3, packages={"torch": "1"}))
    found = compared(first, result(case(2, "x", 6, packages={"torch": "2"}), case(1, "y", 2)), step_ms=0.1)
    assert [(c.case_label, c.candidate, round(c.ratio, 6), c.method) for c in found.comparisons] == [
        ("size=2", "B: x", 2, "separate"),
        ("size=1", "B: y", 1, "separate"),
    ]
    assert [(d.what, d.baseline_value, d.candidate_value) for d in found.differences] == [("package torch", "1", "2")]
    assert sorted(each.outcome for each in found.gates) == ["passed", "tripped", "unjudged"]
    assert "A: x (size=1): has no match in B" in found.warnings
    assert all(words in found.warnings[-1] for words in ("drift", "git_ref", "--gate-history"))


def test_separate_benchmarks_take_no_drift_for_a_change_in_time_but_memory_does_not_drift():
    sides = (result(variant("a", step_ms=scaled(each), peak_memory_mib=scaled(each))) for each in (1, 1.06))
    found = compared(*sides, step_ms=0.02, peak_memory_mib=0.02)
    assert {name: each.verdict for name, each in by_metric(found).items()} == {
        "step_ms": "inconclusive",
        "peak_memory_mib": "worse",
    }
    assert [each.outcome for each in found.gates] == ["inconclusive", "tripped"]


def test_runs_that_are_not_comparable_are_named_so_and_fail_a_gate():
    a = variant("x", {"identity": {"params.seq_len": "128"}}, step_ms=STEADY, forward_ms=STEADY)
    found = compared(
        result(a), result(variant("x", {"identity": {"params.seq_len": "64"}}, step_ms=STEADY)), step_ms=0.05
    )
    assert "may explain any change: seq_len is 128 and 64" in found.warnings[0]
    assert [(each.outcome, each.fails) for each in found.gates] == [("unjudged", True)]
    assert (by_metric(found)["forward_ms"].ratio, by_metric(found)["forward_ms"].note) == (
        None,
        "B: x: forward_ms was not measured",
    )


def test_results_with_nothing_in_common_are_refused():
    with pytest.raises(Refusal, match="no case and variant in common"):
        compared(result(variant("a", step_ms=[1]), variant("b", step_ms=[1])), result(variant("c", step_ms=[1])))


@pytest.mark.parametrize("factor", [0.5, 1])
def test_non_finite_losses_pass_no_gate(factor):
    broken = variant("b", step_ms=scaled(factor), nan_count=[1] * 4)
    assert [each.outcome for each in judge(result(variant("a", step_ms=STEADY), broken), {"step_ms": 0.05}).gates] == [
        "unjudged"
    ]


def test_no_gate_passes_over_what_is_missing():
    skipped = variant("c", {"status": "skipped", "requested": True, "rounds": [], "metrics": {}}, step_ms=STEADY)
    a, b = variant("a", step_ms=STEADY), variant("b", step_ms=STEADY)
    assert [each.fails for each in judge(result(a, b, skipped), {"step_ms": 0.05}).gates] == [False, True]
    assert [each.fails for each in compared(result(skipped), result(skipped), step_ms=0.05).gates] == [True]
    assert sorted(each.fails for each in compared(result(a, b), result(a), step_ms=0.05).gates) == [False, True]
    assert [each.fails for each in compared(result(a, b), result(a, excerpt=True), step_ms=0.05).gates] == [False]


def test_compare_repeats_the_warnings_of_its_runs():
    sides = {
        "A": result(variant("a", step_ms=STEADY)),
        "B": result(variant("a", {"warnings": ["busy"]}, step_ms=STEADY), id="two"),
    }
    [repeated] = [each for each in compare(list(sides.values())).warnings if "busy" in each]
    assert repeated.startswith("B: ")


@pytest.mark.parametrize(("rounds", "noted"), [(scaled(0.5), False), ([50, 50, 50, 400], True)])
def test_a_ratio_that_is_not_that_of_the_values_is_explained(rounds, noted):
    judged = judge(result(variant("a", step_ms=STEADY), variant("b", step_ms=rounds)), {})
    notes = [each.text for each in comparison_blocks(judged.comparisons) if isinstance(each, Line)]
    assert ["uneven in step_ms" in each for each in notes] == [True] * noted


@pytest.mark.parametrize(
    ("metric", "factors", "expected"),
    [
        ("step_ms", (1.0, 3.5), "inconclusive"),
        ("step_ms", (0.97, 1.04), "better"),
        ("tokens_per_s", (0.8, 1.15), "inconclusive"),
        ("tokens_per_s", (0.97, 1.04), "better"),
    ],
)
def test_less_memory_is_better_only_if_a_slowdown_is_ruled_out(metric, factors, expected):
    tokens = 20 if metric == "tokens_per_s" else 10
    a = variant("a", **{metric: STEADY}, peak_memory_mib=STEADY, tokens=[10] * 4)
    b = variant("b", **{metric: scaled(*factors)}, peak_memory_mib=scaled(0.97), tokens=[tokens] * 4)
    [conclusion] = judge(result(a, b), {}).conclusions
    assert conclusion.overall == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, "mixed"), ({"declared": {"ttft_ms": Metric(headline=False)}}, "better"), ({"stages": ["ttft"]}, "better")],
)
def test_a_headline_that_is_worse_makes_a_win_mixed_and_is_named(fields, expected):
    a = variant("a", fields, step_ms=STEADY, ttft_ms=STEADY)
    [conclusion] = judge(result(a, variant("b", fields, step_ms=scaled(0.5), ttft_ms=scaled(3))), {}).conclusions
    assert (conclusion.overall, "worse ttft_ms (x3.00)" in conclusion.text) == (expected, expected == "mixed")


def test_a_headline_that_was_lost_to_infinities_is_no_plain_win():
    a, b = variant("a", step_ms=STEADY, ttft_ms=STEADY), variant("b", step_ms=scaled(0.5))
    b.rounds[0].observed["ttft_ms"] = 5
    [conclusion] = judge(result(a, b), {}).conclusions
    assert (conclusion.overall, "b has no valid ttft_ms" in conclusion.text) == ("mixed", True)


def test_a_median_that_alone_is_conclusive_is_said_with_the_slow_steps():
    a = timed("a", [[10] * 9 + [last] for last in (10, 40, 10, 30)])
    b = timed("b", [[11] * 9 + [last] for last in (50, 11, 11, 11)])
    [conclusion] = judge(result(a, b), {}).conclusions
    assert conclusion.overall == "inconclusive"
    assert "Only the typical step is conclusive: worse (step_ms_median x1.10)" in conclusion.text
    assert "1 of 40, against 2 of 40" in conclusion.text


def test_an_agreement_says_what_was_checked_and_no_more():
    trial = Round(round=0, status="finished", outputs={"loss": Output(rows=[[2, 1]], tolerance=1e-3)})
    sides = [variant(name, {"rounds": [trial]}, step_ms=[1]) for name in ("full", "lora")]
    assert judge(result(*sides), {}).conclusions[0].text.endswith(". Checked: loss is identical over 2 steps.")
    trial = Round(round=0, status="finished", outputs={"ids": Output(rows=[[2, 1]])})
    sides = [variant(name, {"rounds": [trial]}, step_ms=[1]) for name in ("eager", "compiled")]
    text = judge(result(*sides), {}).conclusions[0].text
    assert text.endswith("They computed the same thing where checked: ids is identical over 2 values.")


def test_a_sentence_names_only_what_differs():
    points = [{"attention": "eager", "checkpointing": value} for value in (False, True)]
    sides = [variant(str(point), {"values": point}, step_ms=STEADY) for point in points]
    assert judge(result(*sides), {}).conclusions[0].text == "checkpointing=true against false: same time (x1.00)."
