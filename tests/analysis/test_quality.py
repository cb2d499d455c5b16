"""Measures of quality in verdicts, gates and rankings, on chosen values."""

import pytest

from mlflow_bench.report import words
from mlflow_bench.report.ranking import Sweep
from mlflow_bench.workloads.generate.quality import METRICS
from tests.support.results import judge, result, variant


def scored(name, step_ms, digest="same", rounds=3, **quality):
    steady = variant(name, step_ms=[step_ms] * rounds, peak_memory_mib=[100] * rounds)
    fields = {"metrics": steady.metrics | quality, "declared": METRICS, "provenance": {"quality_digest": digest}}
    return steady.model_copy(update=fields)


def judged(*variants, **settings):
    return judge(result(*variants, settings=settings))


BASELINE = scored("a", 10, perplexity=20, kl_divergence=0, top1_agreement_percent=100)


@pytest.mark.parametrize(
    ("step_ms", "perplexity", "top1", "overall"),
    [(5, 20.1, 99, "better"), (5, 25, 99, "mixed"), (5, 20, 80, "mixed"), (10, 15, 100, "same"), (20, 15, 99, "worse")],
)
def test_quality_can_spoil_a_win_and_never_makes_one(step_ms, perplexity, top1, overall):
    candidate = scored("b", step_ms, perplexity=perplexity, kl_divergence=1e-9, top1_agreement_percent=top1)
    [conclusion] = judged(BASELINE, candidate).conclusions
    assert conclusion.overall == overall
    assert conclusion.text.endswith(
        f"Quality: perplexity from 20 to {perplexity}, kl_divergence from 0 to 1e-09, "
        f"top1_agreement_percent from 100 to {top1}."
    )


def test_gates_need_only_one_round():
    found = judged(
        scored("a", 10, rounds=1, perplexity=20, kl_divergence=0),
        scored("b", 5, rounds=1, perplexity=20.5, kl_divergence=0.01),
        scored("c", 5, rounds=1, perplexity=22, kl_divergence=0.03),
        scored("d", 5, rounds=1),
        gate="perplexity:5%,kl_divergence<=0.02",
    )
    outcomes = {name: [each.outcome for each in found.gates if each.candidate == name] for name in "abcd"}
    assert outcomes == {"a": ["passed"], "b": ["passed"] * 2, "c": ["tripped"] * 2, "d": ["unjudged"] * 2}
    assert "The quality of d was not measured." in found.conclusions[-1].text
    assert {words.interval(each) for each in found.comparisons if each.metric == "perplexity"} == {"measured once"}


def test_a_percentage_of_no_divergence_cannot_be_judged():
    [gate] = judged(BASELINE, scored("b", 5, kl_divergence=1e-9), gate="kl_divergence:5%").gates
    assert (gate.fails, gate.detail) == (True, "cannot be judged: no ratio to 0; give it a budget")


def test_perplexities_over_other_tokens_are_neither_compared_nor_ranked():
    found = judged(BASELINE, scored("b", 5, "other", perplexity=40), gate="perplexity:5%", rank_by="perplexity")
    assert found.conclusions[0].overall == "better"
    assert "they scored different tokens" in found.conclusions[0].text
    assert [each.outcome for each in found.gates] == ["unjudged"]
    assert found.best is None


def test_a_ranking_shows_what_its_best_gives_up():
    variants = BASELINE, scored("b", 8, perplexity=20.1, kl_divergence=0.001), scored("c", 5, perplexity=25)
    assert Sweep.of(judged(*variants)).answer().text == "Best: c (step_ms 5, perplexity 25)."
    assert judged(*variants, within="kl_divergence<=0.02").best.name == "b"
    gated = Sweep.of(judged(*variants, gate="step_ms:50%,perplexity<=21"))
    assert gated.answer().text.startswith("Best within perplexity<=21: b ")
    by_quality = Sweep.of(judged(*variants, rank_by="perplexity"))
    assert by_quality.answer().text.endswith("Row 2 cannot be told from it.")
    assert "3 rounds each" in by_quality.title
