"""Adding verdicts to a benchmark's result."""

from collections.abc import Mapping, Sequence

from mlflow_bench.analysis.agreement import agreements
from mlflow_bench.analysis.comparisons import FROM_ZERO, ONE_ROUND, Method, compare_variants, unjudged
from mlflow_bench.analysis.conclusions import conclude
from mlflow_bench.analysis.gate import check_budgets, check_gates, refuse_unknown
from mlflow_bench.analysis.ranking import rank
from mlflow_bench.analysis.settling import still_warming
from mlflow_bench.limits import parse_gate, parse_within, ranking_limits
from mlflow_bench.results.model import Agreement, Comparison, Conclusion, Result, VariantResult


def judge_pair(
    baseline: VariantResult,
    candidate: VariantResult,
    margin: float,
    method: Method = "paired",
    gated: Sequence[str] = (),
) -> tuple[list[Comparison], list[Agreement], Conclusion]:
    comparisons = compare_variants(baseline, candidate, margin, method, gated)
    agreed = agreements(baseline, candidate)
    return comparisons, agreed, conclude(baseline, candidate, comparisons, agreed)


def judge(result: Result, thresholds: Mapping[str, float], against_history: Sequence[Comparison] = ()) -> Result:
    """Compare each case's variants with its baseline: the first that was not skipped. Then rank them all.

    `thresholds` are the gate's limits against a baseline. Its budgets, and what ranks, are in the result's settings.
    """
    settings = result.settings
    if price := settings.price_per_hour:
        result = result.model_copy(update={"variants": [_priced(each, price) for each in result.variants]})
    comparisons: list[Comparison] = []
    agreed, conclusions, warnings = [], [], list(result.warnings)
    gated = list(against_history)
    for variants in result.cases().values():
        baseline, *candidates = [each for each in variants if each.status != "skipped"] or variants[:1]
        for candidate in candidates:
            compared, outputs, conclusion = judge_pair(baseline, candidate, result.margin, gated=list(thresholds))
            gated += compared
            if all(_was_measured(side) for side in (baseline, candidate)):
                comparisons += filter(_has_figures, compared)
                agreed += outputs
                conclusions.append(conclusion)
                warnings += [
                    f"{candidate.title}: {each.metric} is not compared: {each.note}"
                    for each in compared
                    if _unlike(each)
                ]
                warnings += [
                    f"{candidate.title} did NOT compute what {baseline.name} did: {o.detail}"
                    for o in outputs
                    if not o.agree
                ]
        if not candidates and not against_history:
            gated += unjudged(baseline, baseline, thresholds, "the other variants were skipped")
        for variant in variants:
            if variant.status == "skipped" and variant.requested:
                gated += unjudged(baseline, variant, thresholds, f"{variant.name} was skipped")
    strict = settings.gate_inconclusive
    gates = check_gates(gated, thresholds, fail_inconclusive=strict)
    gates += check_budgets(held_to_budgets(result), parse_gate(settings.gate).budgets, fail_inconclusive=strict)
    ranking = rank(result.variants, result.margin, settings.rank_by, ranking_limits(settings))
    return result.model_copy(
        update={
            **dict(ranking),
            "variants": [_with_warnings(each) for each in result.variants],
            "comparisons": [*comparisons, *filter(_has_figures, against_history)],
            "agreements": agreed,
            "conclusions": conclusions,
            "warnings": warnings,
            "gates": gates,
        }
    )


def held_to_budgets(result: Result) -> list[VariantResult]:
    """Every variant that was meant to run. An older commit is not held, or no change could bring it back in."""
    held = []
    for variants in result.cases().values():
        meant = [each for each in variants if each.status != "skipped" or each.requested] or variants[:1]
        commits = [each.params.get("git_ref") for each in meant]
        held += [each for each in meant if len(set(commits)) == 1 or each.params.get("git_ref") != commits[0]]
    return held


def check_names(result: Result) -> None:
    """Refuse a misspelt metric in a setting. After one round, the workload has shown what it logs."""
    if any(each.status == "failed" for each in result.variants):  # It may be the one that logs the metric.
        return
    settings = result.settings
    refuse_unknown(parse_gate(settings.gate).metrics, result.variants, "gate")
    # A later case may log what the first does not, and a ranking needs the metric only where it is logged.
    sure = len(result.cases()) == 1
    refuse_unknown([each.metric for each in parse_within(settings.within)], result.variants, "within", sure=sure)
    refuse_unknown(filter(None, [settings.rank_by]), result.variants, "rank_by", sure=sure)


def _priced(variant: VariantResult, price_per_hour: float) -> VariantResult:
    def with_cost(metrics: dict[str, float]) -> dict[str, float]:
        rate = metrics.get("tokens_per_s")
        return metrics | {"cost_per_million_tokens": price_per_hour / 3600 / rate * 1e6} if rate else metrics

    rounds = [each.model_copy(update={"metrics": with_cost(each.metrics)}) for each in variant.rounds]
    unpriced = _was_measured(variant) and not variant.metrics.get("tokens_per_s")
    warnings = [*variant.warnings, *["there is no cost_per_million_tokens, since no tokens were logged"] * unpriced]
    return variant.model_copy(update={"metrics": with_cost(variant.metrics), "rounds": rounds, "warnings": warnings})


def _has_figures(comparison: Comparison) -> bool:
    """A value that rose from 0 has no ratio, and is shown all the same."""
    from_zero = comparison.note in (None, ONE_ROUND, FROM_ZERO)
    return comparison.ratio is not None or comparison.difference_ci is not None or from_zero


def _was_measured(variant: VariantResult) -> bool:
    return variant.status != "failed" and any(each.status == "finished" for each in variant.rounds)


def _unlike(comparison: Comparison) -> bool:
    headline = comparison.metric in ("peak_memory_mib", "energy_j_per_step")
    return headline and (comparison.note or "").startswith("unlike sources")


def _with_warnings(variant: VariantResult) -> VariantResult:
    found = [still_warming(variant)]
    if count := variant.metrics.get("nan_count"):
        found.append(f"{count:.0f} losses were not finite")
    return variant.model_copy(update={"warnings": [*variant.warnings, *filter(None, found)]})
