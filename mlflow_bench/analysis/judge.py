"""Adding the answers to a benchmark's result, and deciding at a look which variants need more rounds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from mlflow_bench.analysis.compare import (
    Method,
    agreements,
    compare_variants,
    interval,
    pair_fields,
    unjudged,
    was_logged,
)
from mlflow_bench.analysis.gate import LAST_CHANCE, check_gate, held_to_budgets
from mlflow_bench.analysis.intervals import LOOKS, holm
from mlflow_bench.analysis.rank import RATES, ranked
from mlflow_bench.limits import parse_gate
from mlflow_bench.record.metrics import split_statistic
from mlflow_bench.results.model import (
    Agreement,
    Aspect,
    Comparison,
    Conclusion,
    GateCheck,
    Overall,
    Result,
    VariantResult,
)
from mlflow_bench.results.soundness import Problem, shared_meanings, sizes, unequal_work, work_unit

# With no `rounds` given, a benchmark ends at the first look after so many rounds or minutes.
USUAL_ROUNDS, USUAL_MINUTES = 14, 15
# `rounds=auto` ends here, and each resume after that takes it to one more look.
AUTO_ROUNDS = 162
# A win elsewhere counts only if the time's interval rules out a slowdown of this much.
_TOLERATED_SLOWDOWN = 0.10
_RESTATED = {"step_ms", *RATES, "energy_j_per_step", "energy_j_per_token", "cost_per_million_tokens"}


@dataclass(frozen=True)
class Pair:
    """A candidate against its baseline."""

    sides: tuple[VariantResult, VariantResult]
    comparisons: list[Comparison]
    agreements: list[Agreement]

    @classmethod
    def of(
        cls,
        sides: tuple[VariantResult, VariantResult],
        margin: float,
        gated: Sequence[str],
        method: Method = "paired",
        *,
        same_work: bool = False,
    ) -> "Pair":
        return cls(sides, compare_variants(*sides, margin, method, gated, same_work=same_work), agreements(*sides))


def judge(result: Result, against_history: Sequence[Comparison] = ()) -> Result:
    """Compare each case's variants with its baseline, the first that was not skipped. Check the gate, and rank all."""
    settings, limited = result.settings, list(parse_gate(result.settings.gate).thresholds)
    if price := settings.price_per_hour:
        result = result.model_copy(update={"variants": [_priced(each, price) for each in result.variants]})
    same_work = settings.rank_by == "step_ms"
    measured: list[Pair] = []
    conclusions, checked, gated = [], [], list(against_history)
    for variants in result.cases().values():
        baseline, *candidates = [each for each in variants if each.status != "skipped"] or variants[:1]
        pairs = [Pair.of((baseline, each), result.margin, limited, same_work=same_work) for each in candidates]
        gated += [each for pair in pairs for each in pair.comparisons]
        pairs = [pair for pair in pairs if all(map(_was_measured, pair.sides))]
        measured += pairs
        conclusions += conclude(pairs)
        checked += _checked_outputs(variants, pairs)
        if not (candidates or settings.gate_history):
            gated += unjudged(baseline, baseline, limited, Problem("no_baseline"))
        for variant in variants:
            if variant.status == "skipped" and variant.requested:
                gated += unjudged(baseline, variant, limited, Problem("unfinished", variant.status, variant.name))
    compared = [*(each for pair in measured for each in pair.comparisons), *against_history]
    answers = {
        "comparisons": list(filter(_has_figures, compared)),
        "agreements": checked,
        "conclusions": conclusions,
        "gates": check_gate(gated, held_to_budgets(result), settings),
    }
    result = ranked(result.model_copy(update=answers))
    may_go_on = result.status != "interrupted" and any(each.looks for each in result.variants)
    may_go_on &= all(len(each.rounds) < LOOKS[-1] for each in result.variants)
    return result.model_copy(update={"unsettled": may_go_on and bool(_unsettled(result, result.cases()))})


def conclude(pairs: Sequence[Pair]) -> list[Conclusion]:
    """Give each pair its overall verdict. All that could differ by chance share one level, by Holm's method."""
    aspects = [_aspects(pair) for pair in pairs]
    tested = [each for own in aspects for each in own.values() if each.verdict != "same" and each.p_value is not None]
    firm = holm([each.p_value or 0.0 for each in tested])
    by_chance = {id(each) for each, is_firm in zip(tested, firm, strict=True) if not is_firm}
    return [_conclusion(pair, own, by_chance) for pair, own in zip(pairs, aspects, strict=True)]


def going_on(
    result: Result, labels: Collection[str], done: int, minutes: float, *, is_resumed: bool = False
) -> list[VariantResult]:
    """Pick the variants that need more rounds, at a look after `done` rounds and so many minutes.

    `result` is judged, and `labels` are the cases that are being measured.
    """
    if result.settings.rounds == "auto":
        return _unsettled(result, labels) if done < (LOOKS[-1] if is_resumed else AUTO_ROUNDS) else []
    if done < USUAL_ROUNDS and minutes < USUAL_MINUTES:
        return _unsettled(result, labels)
    broken = {each.case_label for each in _open_checks(result, labels) if each.beyond and done < LAST_CHANCE}
    return [each for each in result.variants if each.case_label in broken and each.status == "finished"]


def _checked_outputs(variants: Sequence[VariantResult], pairs: Sequence[Pair]) -> list[Agreement]:
    """Where the baseline failed, or its steps have another size, the first variant of a size stands in for it."""
    with_baseline = {id(pair.sides[1]): pair.agreements for pair in pairs}
    firsts: dict[str, VariantResult] = {}
    found = []
    for each in filter(_was_measured, variants):
        first = firsts.setdefault(f"{sizes(each)} {each.metrics.get(work_unit(each) or '', 0):.3g}", each)
        found += with_baseline.get(id(each)) or (agreements(first, each) if each is not first else [])
    return found


def _unsettled(result: Result, labels: Collection[str]) -> list[VariantResult]:
    """The question is the gate if there is one, else the verdict, or in a sweep which row is best."""
    running = [each for each in result.variants if each.status == "finished" and each.case_label in labels]
    has_question = running[1:] or result.gates or result.settings.rounds == "auto"
    if has_question and any(len(each.rounds) == 1 for each in running):  # A time limit came before any interval.
        return running
    if _own_checks(result, labels):
        cases = {each.case_label for each in _open_checks(result, labels)}
    elif len(running) == 1:
        ends = interval(running[0], result.rank_by or "step_ms")
        wide = ends and ends[1] - ends[0] > result.margin * abs(ends[1] + ends[0])
        return running if wide and result.settings.rounds == "auto" else []
    elif result.is_sweep:
        return [variant for row, variant in result.ranked() if row.racing and variant.case_label in labels]
    else:
        cases = {each.case_label for each in result.conclusions if not each.settled}
    return [each for each in running if each.case_label in cases]


def _own_checks(result: Result, labels: Collection[str]) -> list[GateCheck]:
    """More rounds cannot settle a check against earlier runs."""
    names = {each.name for each in result.variants}
    return [each for each in result.gates if each.case_label in labels and (each.relation or each.baseline in names)]


def _open_checks(result: Result, labels: Collection[str]) -> list[GateCheck]:
    """None once the gate has failed. A figure that is within its limit, and known to the margin, is left undecided."""
    checks = _own_checks(result, labels)
    if any(each.outcome in ("tripped", "unjudged") for each in checks):
        return []

    def is_wide(check: GateCheck) -> bool:
        scale = 1 if check.relative else abs(check.value or 0)
        return check.ci is not None and check.ci[1] - check.ci[0] > result.margin * scale

    return [each for each in checks if each.outcome == "inconclusive" and (each.beyond or is_wide(each))]


def _aspects(pair: Pair) -> dict[str, Comparison]:
    """What the overall verdict rests on, by the name that the sentence gives it."""
    metrics, (baseline, candidate) = shared_meanings(*pair.sides), pair.sides
    judged = {each.metric: each for each in pair.comparisons if each.ratio is not None or each.difference_ci}
    # A step that does twice the work is not worse for taking longer.
    unit = work_unit(*pair.sides) if metrics.is_under_load else unequal_work(*pair.sides)
    speakers = {
        "time": [f"{unit}_per_s" if unit else "step_ms"],
        "memory": ["peak_memory_mib", "peak_rss_mib"],
        "energy": ["energy_j_per_token" if unit == "tokens" else "energy_j_per_step"],
    }
    found = {}
    for aspect, names in speakers.items():
        usable = [name for name in names if name in judged and metrics[names[0]].headline]
        if aspect == "time" and not usable:
            # The workload's own time stands in. A script's file may have no more than a median.
            times = [name for name in judged if metrics[name].is_time and name != "step_ms"]
            usable = [name for name in times if metrics[name].headline] or [
                name for name in times if split_statistic(name)[1] == "median" and metrics["step_ms"].headline
            ]
        if usable:
            found[aspect] = judged[usable[0]]
    if (searched := candidate.searched) and baseline.params.get(searched) != candidate.params.get(searched):
        # The search took each to the same limits. Whichever got further is not worse for filling them.
        return {aspect: each for aspect, each in found.items() if aspect != "memory"}
    spoken = {each.metric for each in found.values()} | _RESTATED | {name for name in judged if metrics[name].quality}
    return found | {name: each for name, each in judged.items() if metrics[name].headline and name not in spoken}


def _conclusion(pair: Pair, compared: Mapping[str, Comparison], by_chance: Collection[int]) -> Conclusion:
    metrics, (baseline, candidate) = shared_meanings(*pair.sides), pair.sides
    verdicts = {name: "inconclusive" if id(each) in by_chance else each.verdict for name, each in compared.items()}
    absent = [name for name in baseline.metrics if metrics[name].headline and name not in candidate.metrics]
    lost = [name for name in absent if was_logged(candidate, name)]
    # Quality can spoil a win, but never makes one: a lower score on one text may be luck.
    poorer = any(each.verdict == "worse" and metrics[each.metric].quality for each in pair.comparisons)
    agree = all(each.agree for each in pair.agreements) and not (lost or poorer)
    overall = _overall(set(verdicts.values()), agree=agree, fast_enough=_is_fast_enough(compared.get("time")))
    undecided = [name for name, each in compared.items() if verdicts[name] == "inconclusive" and not each.problems]
    return Conclusion(
        **pair_fields(*pair.sides),
        overall=overall,
        aspects=[Aspect(name=name, metric=each.metric, verdict=verdicts[name]) for name, each in compared.items()],
        lost=lost,
        settled=not undecided or ("time" not in undecided and overall != "inconclusive"),
        sides=pair.sides,
    )


def _is_fast_enough(time: Comparison | None) -> bool:
    if time is None or time.ci is None or time.problems:
        return False
    return (time.ci[1] if time.lower_is_better else 1 / time.ci[0]) - 1 <= _TOLERATED_SLOWDOWN


def _overall(verdicts: Collection[str], *, agree: bool, fast_enough: bool) -> Overall:
    """Being as fast or faster at something else is no plain win."""
    if "worse" in verdicts:
        return "mixed" if "better" in verdicts else "worse"
    if "better" in verdicts and fast_enough:
        return "better" if agree else "mixed"
    if verdicts == {"same"}:
        return "same" if agree else "mixed"
    return "inconclusive"


def _priced(variant: VariantResult, price_per_hour: float) -> VariantResult:
    def with_cost(metrics: dict[str, float]) -> dict[str, float]:
        rate = metrics.get("tokens_per_s")
        return metrics | {"cost_per_million_tokens": price_per_hour / 3600 / rate * 1e6} if rate else metrics

    rounds = [each.model_copy(update={"metrics": with_cost(each.metrics)}) for each in variant.rounds]
    return variant.model_copy(update={"metrics": with_cost(variant.metrics), "rounds": rounds})


def _has_figures(comparison: Comparison) -> bool:
    """Of figures that have no ratio, only the summary's are kept, with the reason."""
    has_both = comparison.baseline_value is not None and comparison.candidate_value is not None
    return has_both and (bool(comparison.in_summary) or not any(each.leaves_no_ratio for each in comparison.problems))


def _was_measured(variant: VariantResult) -> bool:
    return variant.status != "failed" and any(each.status == "finished" for each in variant.rounds)
