"""The gate: limits on how much worse than a baseline a metric may be, and budgets."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from mlflow_bench.analysis.compare import interval, round_values
from mlflow_bench.analysis.intervals import holm
from mlflow_bench.errors import Refusal, suggest
from mlflow_bench.limits import Budget, parse_gate, parse_within
from mlflow_bench.record.metrics import BUILT_IN, split_statistic
from mlflow_bench.record.settings import Settings
from mlflow_bench.results.model import Comparison, GateCheck, Outcome, Result, VariantResult
from mlflow_bench.results.soundness import Problem, breaches, problems, shared_meanings

# With no `rounds` given, a limit that still looks broken after so many rounds fails.
LAST_CHANCE = 32


def check_gate(comparisons: Sequence[Comparison], held: Sequence[VariantResult], settings: Settings) -> list[GateCheck]:
    """Check the comparisons against the gate's percentages, and the `held` variants against its budgets.

    A limit that cannot be judged fails too.
    """
    gate, bounded = parse_gate(settings.gate), settings.rounds is None
    checks = _against_baselines(comparisons, gate.thresholds, bounded)
    checks += [_against_budget(variant, budget, bounded) for variant in held for budget in gate.budgets]
    failing = {"tripped", "unjudged"} | ({"inconclusive"} if settings.gate_inconclusive else set())
    return [each.model_copy(update={"fails": each.outcome in failing}) for each in checks]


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


def refuse_unknown(names: Iterable[str], variants: Sequence[VariantResult], setting: str, *, sure: bool = True) -> None:
    """Refuse a name that neither the harness nor the workload defines, and that no finished trial has logged.

    Unless it is `sure` that the name must have been logged by now, only a near miss of another is refused.
    """
    rounds = [each for variant in variants for each in variant.rounds if each.status == "finished"]
    seen = [name for each in variants for name in each.metrics] + [name for each in rounds for name in each.metrics]
    # These may lack a figure only because a value was not finite, which a warning has said.
    logged = {name for each in rounds for name in (*each.steps, *each.observed) if name not in seen} - {"loss"}
    metrics = shared_meanings(*variants)
    for name in names if rounds else ():
        if name in seen or split_statistic(name)[0] in logged or metrics.is_known(name) or metrics.source(name):
            continue
        if sure or get_close_matches(name, seen, cutoff=0.85):
            near = get_close_matches(name.lower(), [*seen, *BUILT_IN], n=1)
            hint = suggest(name, near or [each for each in seen if not split_statistic(each)[1]])
            raise Refusal(f"{setting} names {name!r}, which was not measured; {hint}")


def _against_baselines(
    comparisons: Sequence[Comparison], limits: Mapping[str, float], bounded: bool
) -> list[GateCheck]:
    """A limit trips if its ratio is beyond it and significant by Holm's method, or if its whole interval is beyond."""
    gated = [each for each in comparisons if each.metric in limits]
    checks = []
    for each, significant in zip(gated, holm([1.0 if c.p_value is None else c.p_value for c in gated]), strict=True):
        fields: dict[str, Any] = each.model_dump(
            include={"case", "case_label", "baseline", "candidate", "metric", "per"}
        )
        fields |= {"threshold": limits[each.metric], "problems": each.problems}
        limit, sign = limits[each.metric], 1 if each.lower_is_better else -1
        if each.p_value is not None and each.ci and each.ratio:
            worse_by, ends = sign * (each.ratio - 1), [sign * (end - 1) for end in each.ci]
        elif each.p_value is not None and each.difference_ci:
            ends = [sign * end for end in each.difference_ci]
            worse_by, limit = sum(ends) / 2, limit * abs(each.values[0] or 0)
        else:
            checks.append(GateCheck(**fields, outcome="unjudged"))
            continue
        beyond, out_of_rounds = worse_by > limit, bounded and each.method == "paired" and each.rounds >= LAST_CHANCE
        trips = min(ends) > limit or (beyond and (significant or out_of_rounds))
        fields |= {"value": worse_by, "ci": sorted(ends), "relative": bool(each.ratio), "beyond": beyond}
        checks.append(GateCheck(**fields, outcome=_outcome(trips, max(ends) <= limit, each.problems)))
    return checks


def _against_budget(variant: VariantResult, budget: Budget, bounded: bool) -> GateCheck:
    """A budget trips if its whole interval or every round breaks it. A peak and a measure of quality are exact."""
    name, found = budget.metric, problems(budget.metric, variant)
    fields: dict[str, Any] = {"case": variant.case, "case_label": variant.case_label, "candidate": variant.name}
    fields |= {"baseline": "", "metric": name, "threshold": budget.bound, "relation": budget.relation}
    if not all(each.only_flatters for each in found):
        return GateCheck(**fields, outcome="unjudged", problems=found)
    broken = [each for each in breaches([budget], variant) if each not in found]
    fields |= {"value": variant.metrics[name], "beyond": bool(broken)}
    if variant.meanings[name].quality or variant.meanings.is_peak(name):
        return GateCheck(**fields, outcome=_outcome(bool(broken), True, found), problems=broken + found)
    if (ends := interval(variant, name)) is None:
        return GateCheck(**fields, outcome="unjudged", problems=[*found, Problem("one_round")])
    rounds = round_values(variant, name).values()
    trips = not any(map(budget.keeps, ends)) or not any(map(budget.keeps, rounds))
    trips |= bool(broken) and bounded and len(rounds) >= LAST_CHANCE
    return GateCheck(**fields, outcome=_outcome(trips, all(map(budget.keeps, ends)), found), ci=ends, problems=found)


def _outcome(trips: bool, passes: bool, found: Sequence[Problem]) -> Outcome:
    if trips:
        return "tripped"
    if found:
        return "unjudged"
    return "passed" if passes else "inconclusive"
