"""How numbers, problems, verdicts and warnings are said. `worded` adds the sentences that a result file holds."""

import math
import re
from collections.abc import Iterable, Sequence
from statistics import median
from typing import TypeVar

from mlflow_bench.limits import Budget
from mlflow_bench.record.params import case_label, spell
from mlflow_bench.results.model import Agreement, Comparison, Comparisons, Conclusion, GateCheck, Result, VariantResult
from mlflow_bench.results.soundness import Kind, Problem, problems, shared_meanings

Found = TypeVar("Found", Result, Comparisons)

# For each kind of problem: its mark in a table's cell, and its phrase.
_PROBLEMS: dict[Kind, tuple[str, str]] = {
    "unfinished": ("unfinished", "did not finish its rounds ({detail})"),
    "doubt": ("in doubt", "in doubt: {detail}"),
    "nan_loss": ("non-finite loss", "{value} losses were not finite"),
    "missing": ("missing", "{metric} was not measured"),
    "few_samples": ("too few samples", "{metric} needs {detail} samples a round, and has {value}; raise steps"),
    "over_limit": ("does not fit", "not {detail} (it is {value})"),
    "over_in_warmup": ("does not fit", "not {detail} in the warm-up (it is {value})"),
    "unlike_memory": ("unlike sources", "{metric} has unlike sources ({detail}); see peak_rss_mib"),
    "unlike_energy": ("unlike sources", "{metric} has unlike sources ({detail})"),
    "unlike_tokens": ("unlike tokens", "{metric} scored different tokens"),
    "unknown_work": (
        "unknown work",
        "the steps differ in {detail}, and their work is unknown; log samples or tokens, or run with --rank_by step_ms",
    ),
    "not_comparable": ("unlike set-ups", "they were set up differently, which may explain any change: {detail}"),
    "not_interleaved": (
        "not interleaved",
        "the runs were not interleaved, so the intervals allow for a drift of the machine's speed; a shared one may "
        "drift more. Run both sides as variants of one benchmark (--vary git_ref=main,HEAD), or use --gate-history",
    ),
    "unmatched": ("missing", "has no match in {detail}"),
    "one_round": ("one round", "one round gives no verdict"),
    "no_shared_round": ("no shared round", "they have no finished round in common"),
    "from_zero": ("no ratio to 0", "no ratio to 0; give it a budget"),
    "no_baseline": ("no baseline", "the other variants were skipped"),
    "few_earlier": (
        "too few runs",
        "it takes {value} sound earlier runs with this fingerprint; run without the gate until there are",
    ),
    "unread_history": ("no history", "the earlier runs could not be read"),
}
_WIDEST = 100  # An interval's high end over its low end.
_PLAIN_ASPECTS = ("step_ms", "peak_memory_mib", "energy_j_per_step")
OUTPUT_DIFFERS = "output differs"  # The mark of a row, wherever rows are ranked.
# What varies between two warnings that say the same: numbers, and what is in brackets or quotes.
_DETAILS = re.compile(r"[\d.,]+|\([^)]*\)|'[^']*'")


def number(value: float | None) -> str:
    """Four significant digits."""
    if value is None or math.isnan(value):
        return "missing"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shortened(text: str, most: int = 40) -> str:
    """Paths and model ids differ at either end, so the middle goes."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[1 - most // 2 :]}"


def per(unit: str | None) -> str:
    return f" per {unit.removesuffix('s')}" if unit else ""


def mark(found: Sequence[Problem]) -> str:
    """Say the first problem in a word or two."""
    return _PROBLEMS[found[0].kind][0] if found else ""


def reasons(found: Iterable[Problem], *, named: bool = False) -> str:
    """Say each problem in full, and if `named` whose it is."""
    phrases = []
    for each in found:
        phrase = _PROBLEMS[each.kind][1].format(detail=each.detail, metric=each.metric, value=number(each.value))
        phrases.append(f"{each.of}: {phrase}" if named and each.of else phrase)
    return "; ".join(dict.fromkeys(phrases))


def interval(comparison: Comparison) -> str:
    if comparison.measured_once:
        return "measured once"
    if comparison.difference_ci:
        return f"difference {' to '.join(map(number, comparison.difference_ci))}"
    if comparison.ci is None:
        return ""
    low, high = comparison.ci
    return "too wide to tell" if high > _WIDEST * low else f"{low:.3f} to {high:.3f}"


def is_noise(comparison: Comparison) -> bool:
    """Whether its interval is too wide to show, and says nothing."""
    ci = comparison.ci
    return ci is not None and ci[1] > _WIDEST * ci[0] and comparison.verdict == "inconclusive"


def verdict(comparison: Comparison) -> str:
    why = mark(comparison.problems) or ("" if comparison.ci or comparison.difference_ci else comparison.note)
    if why and not (comparison.ratio or comparison.difference_ci):
        return why
    return f"{comparison.verdict} ({why})" if why else comparison.verdict


def gate(check: GateCheck) -> str:
    where = f" ({check.case_label})" if check.case_label else ""
    if check.relation:
        subject = f"{Budget(check.metric, check.relation, check.threshold)}, {check.candidate}{where}"
    else:
        subject = f"{check.metric}:{100 * check.threshold:g}%, {check.candidate} against {check.baseline}{where}"
    return f"gate {'FAILED' if check.fails else check.outcome} on {subject}: {check.detail}"


def warnings(result: Result) -> list[str]:
    """Give each warning once, however its details vary, with the variants that it is about unless that is all."""
    alike: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
    for variant in result.variants:
        for text in variant.warnings:
            texts, titles = alike.setdefault(_DETAILS.sub("", text), ({}, {}))
            texts[text] = titles[variant.title] = None
    ran = sum(bool(variant.rounds) for variant in result.variants)
    said = list(result.warnings)
    for texts, titles in alike.values():
        names = "; ".join(titles) if len(titles) <= 2 else count(len(titles), "configuration")
        about = f"{names}: " if len(titles) < ran else ""
        said.append(about + next(iter(texts)) + (" (and the like)" if len(texts) > 1 else ""))
    return said


def worded(found: Found) -> Found:
    """Fill in the text of what was judged. No logic reads that text."""
    agreements = [each.model_copy(update={"detail": _agreement(each)}) for each in found.agreements]
    by_pair: dict[tuple[str, str, str], tuple[dict[str, Comparison], list[Agreement]]] = {}
    for each in found.comparisons:
        by_pair.setdefault(_pair(each), ({}, []))[0][each.metric] = each
    for agreement in agreements:
        by_pair.setdefault(_pair(agreement), ({}, []))[1].append(agreement)
    texts: dict[str, object] = {
        "agreements": agreements,
        "comparisons": [
            c.model_copy(update={"note": reasons(c.problems, named=True) or None}) for c in found.comparisons
        ],
        "conclusions": [
            each.model_copy(update={"text": _conclusion(each, *by_pair.get(_pair(each), ({}, [])))})
            for each in found.conclusions
        ],
        "gates": [each.model_copy(update={"detail": _gate_detail(each)}) for each in found.gates],
    }
    if isinstance(found, Result):
        priced = bool(found.settings.price_per_hour)
        texts["variants"] = [v.model_copy(update={"warnings": _warnings_of(v, priced)}) for v in found.variants]
        texts["ranking"] = [row.model_copy(update={"reason": reasons(row.problems) or None}) for row in found.ranking]
    else:
        texts["warnings"] = [*found.warnings, *(reasons([each], named=True) for each in found.problems)]
    return found.model_copy(update=texts)


def _pair(each: Comparison | Agreement | Conclusion) -> tuple[str, str, str]:
    return each.case_label, each.baseline, each.candidate


def _warnings_of(variant: VariantResult, is_priced: bool) -> list[str]:
    found = [Problem("doubt", reason) for reason in variant.doubts]
    found += [each for each in problems(None, variant) if each.kind == "nan_loss"]
    said = [*variant.warnings, *(reasons([each]) for each in found)]
    if share := variant.early_slowness():
        said.append(f"step times were still falling after warm-up (the first were {share:.0%} slower); raise warmup")
    if is_priced and variant.metrics and "cost_per_million_tokens" not in variant.metrics:
        said.append("there is no cost_per_million_tokens, since no tokens were logged")
    return list(dict.fromkeys(said))


def _gate_detail(check: GateCheck) -> str:
    if check.outcome == "unjudged":
        return f"cannot be judged: {reasons(check.problems, named=True)}"
    if check.relation and check.ci:
        return f"it is {check.value:.5g} (95% interval {check.ci[0]:.5g} to {check.ci[1]:.5g})"
    if check.relation:
        return reasons(check.problems) or f"it is {check.value:.5g}"
    assert check.ci
    value, at_worst = (f"{each:.1%}" if check.relative else number(each) for each in (check.value, check.ci[1]))
    if check.outcome == "tripped":
        return f"worse by {value}{per(check.per)}"
    if check.outcome == "passed":
        return f"at most {at_worst} worse{per(check.per)}" if check.ci[1] > 0 else f"not worse{per(check.per)}"
    return f"not confidently over the threshold, but may be up to {at_worst} worse{per(check.per)}"


def _agreement(found: Agreement) -> str:
    name, largest, (differing, rows) = found.output, found.largest_difference, found.rows
    if found.agree:
        how = f"agrees within {largest:.1g}" if largest else "is identical"
        extent = count(found.length, "step" if name == "loss" else "value")
        return f"{name} {how} over {f'{rows:,} rows of ' if rows > 1 else ''}{extent}"
    if found.first_difference is None:
        return f"{name} is empty or has another shape"
    text = f"{name} differs from position {found.first_difference} of {found.length}"
    text += f", in {differing} of {rows} rows" if rows > 1 else ""
    if found.tolerance is None:
        return text
    return text + (" (not finite)" if largest is None else f", by up to {largest:.2g} (tolerance {found.tolerance:g})")


def _conclusion(conclusion: Conclusion, compared: dict[str, Comparison], agreements: Sequence[Agreement]) -> str:
    assert conclusion.sides
    baseline, candidate = conclusion.sides
    sentences = [f"{_subject(baseline, candidate)}: {_aspects(conclusion, compared) or 'not comparable'}."]
    found = [problem for each in conclusion.aspects for problem in compared[each.metric].problems]
    if why := reasons(found, named=True):
        sentences.append(f"No full verdict: {why}.")
    sentences += _quality(baseline, candidate, compared)
    if conclusion.lost:
        sentences.append(f"{candidate.name} has no valid {' or '.join(conclusion.lost)}.")
    mean, typical = compared.get("step_ms"), compared.get("step_ms_median")
    if mean and typical and typical.in_summary and mean.verdict == "inconclusive" != typical.verdict:
        slow = [f"{sum(own):,} of {len(own):,}" for own in map(_slow_steps, (candidate, baseline))]
        sentences.append(
            f"Only the typical step is conclusive: {typical.verdict} (step_ms_median {_change(typical)}). "
            f"Steps over 20% slower than the median: {slow[0]}, against {slow[1]} in the baseline."
        )
    if parted := [each.detail for each in agreements if not each.agree]:
        sentences.append(f"They did NOT compute the same thing: {'; '.join(parted)}.")
    elif agreements:
        # Equal token ids are the result itself. Losses can be close, or even equal, for quite different work.
        exact = all(each.tolerance is None for each in agreements)
        lead = "They computed the same thing where checked" if exact else "Checked"
        sentences.append(f"{lead}: {'; '.join(each.detail for each in agreements)}.")
    return " ".join(sentences)


def _subject(baseline: VariantResult, candidate: VariantResult) -> str:
    """Of two variants from `vary`, only the values that differ are said."""
    ours, theirs = baseline.values, candidate.values
    apart = {name: value for name, value in theirs.items() if value != ours.get(name)}
    if not apart or baseline.preset != candidate.preset or ours.keys() != theirs.keys():
        return f"{candidate.name} against {baseline.name}"
    return f"{case_label(apart)} against {', '.join(spell(ours[name]) for name in apart)}"


def _aspects(conclusion: Conclusion, compared: dict[str, Comparison]) -> str:
    phrases: dict[str, list[str]] = {"better": [], "worse": [], "same": [], "inconclusive": []}
    for aspect in conclusion.aspects:
        own = compared[aspect.metric]
        figures = _change(own) if own.metric in (aspect.name, *_PLAIN_ASPECTS) else f"{own.metric} {_change(own)}"
        if aspect.verdict != "inconclusive":
            phrase = f"{aspect.verdict} {aspect.name} ({figures})"
        elif own.verdict != "inconclusive":
            phrase = f"{aspect.name} looks {own.verdict} ({figures}), which may be chance among so many comparisons"
        elif own.ci and not own.problems and (reach := max(own.ci[1] - 1, 1 - own.ci[0])) < 1:
            phrase = f"{aspect.name} inconclusive ({figures}; no difference beyond {reach + 0.005:.0%})"
        else:
            phrase = f"{aspect.name} inconclusive ({figures})"
        phrases[aspect.verdict].append(phrase)
    return "; ".join(phrase for own in phrases.values() for phrase in own)


def _change(comparison: Comparison) -> str:
    if comparison.ratio is None:
        return f"from {comparison.baseline_value:.3g} to {comparison.candidate_value:.3g}"
    ratio = f"x{comparison.ratio:.2f}" if comparison.ratio >= 0.1 else f"x{comparison.ratio:.2g}"
    return ratio + per(comparison.per)


def _quality(baseline: VariantResult, candidate: VariantResult, compared: dict[str, Comparison]) -> list[str]:
    metrics = shared_meanings(baseline, candidate)
    ours, theirs = ({n: v for n, v in side.metrics.items() if metrics[n].quality} for side in (baseline, candidate))
    if not (ours and theirs):
        return [f"The quality of {(candidate if ours else baseline).name} was not measured."] if ours or theirs else []
    if any(each.kind == "unlike_tokens" for own in compared.values() for each in own.problems):
        return ["Their quality cannot be compared, since they scored different tokens."]
    changes = [f"{name} from {ours[name]:.4g} to {value:.4g}" for name, value in theirs.items() if name in ours]
    return [f"Quality: {', '.join(changes)}."] if changes else []


def _slow_steps(variant: VariantResult) -> list[bool]:
    rounds = [each.series("step_ms") for each in variant.rounds if each.status == "finished"]
    limits = [1.2 * median(times) if times else 0.0 for times in rounds]
    return [time > limit for times, limit in zip(rounds, limits, strict=True) for time in times]
