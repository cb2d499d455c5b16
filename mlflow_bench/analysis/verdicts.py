"""Adding verdicts to a benchmark's result."""

from collections.abc import Mapping, Sequence
from typing import Literal

from mlflow_bench.analysis.agreement import agreements
from mlflow_bench.analysis.comparisons import compare_variants, unjudged
from mlflow_bench.analysis.conclusions import conclude
from mlflow_bench.analysis.gate import check_gates
from mlflow_bench.analysis.settling import still_warming
from mlflow_bench.results.model import Agreement, Comparison, Conclusion, Result, VariantResult


def judge_pair(
    baseline: VariantResult,
    candidate: VariantResult,
    margin: float,
    method: Literal["paired", "separate"] = "paired",
    gated: Sequence[str] = (),
) -> tuple[list[Comparison], list[Agreement], Conclusion]:
    comparisons = compare_variants(baseline, candidate, margin, method, gated)
    agreed = agreements(baseline, candidate)
    return comparisons, agreed, conclude(baseline, candidate, comparisons, agreed)


def judge(result: Result, thresholds: Mapping[str, float], against_history: Sequence[Comparison] = ()) -> Result:
    """Compare each case's variants with its baseline: the first that was not skipped."""
    comparisons, agreed, conclusions, warnings = [], [], [], list(result.warnings)
    gated = list(against_history)
    for variants in result.cases().values():
        baseline, *candidates = [each for each in variants if each.status != "skipped"] or variants[:1]
        for candidate in candidates:
            compared, outputs, conclusion = judge_pair(baseline, candidate, result.margin, gated=list(thresholds))
            gated += compared
            if all(_was_measured(side) for side in (baseline, candidate)):
                comparisons += [each for each in compared if each.ratio is not None]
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
    return result.model_copy(
        update={
            "variants": [_with_warnings(each) for each in result.variants],
            "comparisons": [*comparisons, *(each for each in against_history if each.ratio is not None)],
            "agreements": agreed,
            "conclusions": conclusions,
            "warnings": warnings,
            "gates": check_gates(gated, thresholds, fail_inconclusive=result.settings.get("gate_inconclusive", False)),
        }
    )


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
