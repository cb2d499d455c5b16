"""Comparing separate results: matching their cases and variants, and finding what else differs."""

from collections.abc import Mapping, Sequence

from mlflow_bench.analysis.compare import pair_fields, unjudged, with_problem
from mlflow_bench.analysis.gate import check_gate, held_to_budgets
from mlflow_bench.analysis.judge import Pair, conclude
from mlflow_bench.errors import Refusal
from mlflow_bench.limits import parse_gate, percentage
from mlflow_bench.record.params import spell
from mlflow_bench.record.settings import Settings
from mlflow_bench.results.model import Comparison, Comparisons, Difference, Result, VariantResult
from mlflow_bench.results.soundness import Problem

_NOT_WORTH_SHOWING = ("command", "schedule_reason", "python_executable", "git_root")


def compare_results(results: Mapping[str, Result], sources: Mapping[str, str], settings: Settings) -> Comparisons:
    """The first result is the baseline, and the others are held to the gate's budgets.

    The keys are the letters that variants' names get. Of `settings`, the margin and those of the gate apply.
    """
    (first_letter, first), *others = results.items()
    margin, limited = percentage(settings.margin, "margin"), list(parse_gate(settings.gate).thresholds)
    pairs, differences, found = [], [], []
    gated: list[Comparison] = []
    for letter, other in others:
        matched = _match(first, other, f"{first_letter} and {letter}")
        for a in (each for each in first.variants if not any(each is own for own, _ in matched)):
            found.append(Problem("unmatched", letter, f"{first_letter}: {a.title}"))
            # What the baseline measured and the candidate lacks must not slip through a gate.
            if a.metrics and not other.excerpt:
                gated += unjudged(_lettered(first_letter, a), _lettered(letter, a), limited, found[-1])
        lone = [each for each in other.variants if not any(each is own for _, own in matched)]
        found += [Problem("unmatched", first_letter, f"{letter}: {each.title}") for each in lone]
        for a, b in matched:
            if a.status == b.status == "skipped" and not b.requested and any(each.metrics for each in other.variants):
                continue
            interleaved = first.id == other.id and (first.interleaved or a.case_label == b.case_label)
            a, b = _lettered(first_letter, a), _lettered(letter, b)
            pairs.append(Pair.of((a, b), margin, limited, "paired" if interleaved else "separate"))
            differences += _differences(first, a, other, b, letter)
            compared = pairs[-1].comparisons
            if (first.id, a.case_label) != (other.id, b.case_label) and (apart := _not_comparable(a, b)):
                found.append(Problem("not_comparable", apart, f"{a.name} and {b.title}"))
                compared = [with_problem(each, found[-1]) for each in compared]
            gated += compared
    comparisons = [each for pair in pairs for each in pair.comparisons]
    if any(each.method == "separate" for each in comparisons):
        found.append(Problem("not_interleaved"))
    held = [_lettered(letter, each) for letter, other in others for each in held_to_budgets(other)]
    return Comparisons(
        sources=dict(sources),
        problems=list(dict.fromkeys(found)),
        conclusions=[each for pair in pairs for each in conclude([pair])],
        gates=check_gate(gated, held, settings),
        comparisons=comparisons,
        agreements=[each for pair in pairs for each in pair.agreements],
        differences=differences,
    )


def _match(first: Result, other: Result, names: str) -> list[tuple[VariantResult, VariantResult]]:
    """By name and case. Where each side has only one variant, or only one case, that one is meant."""
    one_variant = all(len({v.name for v in result.variants}) == 1 for result in (first, other))
    one_case = all(len(result.cases()) == 1 for result in (first, other))
    pairs = []
    for b in other.variants:
        fitting = [a for a in first.variants if (one_variant or a.name == b.name) and (one_case or _same_case(a, b))]
        if len(fitting) > 1:
            fitting = [a for a in fitting if a.case == b.case]
        pairs += [(a, b) for a in fitting[:1]]
    if not pairs:
        listed = " against ".join(", ".join(v.title for v in result.variants[:6]) for result in (first, other))
        raise Refusal(f"{names} have no case and variant in common ({listed}); give the ids of two variant runs")
    return pairs


def _same_case(a: VariantResult, b: VariantResult) -> bool:
    """An axis of one side may be a fixed parameter of the other."""
    ours, theirs = a.params | a.case, b.params | b.case
    return all(spell(ours[name]) == spell(theirs[name]) for name in a.case | b.case if name in ours and name in theirs)


def _lettered(letter: str, variant: VariantResult) -> VariantResult:
    return variant.model_copy(update={"name": f"{letter}: {variant.name}", "values": {}})


def _not_comparable(a: VariantResult, b: VariantResult) -> str | None:
    if not (a.identity and b.identity):
        return "one of them has no finished round, or no fingerprint"
    if a.identity.get("harness") != b.identity.get("harness"):
        apart = [
            "one was measured by a stand-alone script",
            *_apart(a, b, sorted(a.identity.keys() & b.identity.keys())),
        ]
    else:
        apart = _apart(a, b, sorted(a.identity.keys() | b.identity.keys()))
    return "; ".join(apart) or None


def _apart(a: VariantResult, b: VariantResult, names: Sequence[str]) -> list[str]:
    return [
        f"{name.removeprefix('params.')} is {a.identity.get(name, 'absent')} and {b.identity.get(name, 'absent')}"
        for name in names
        if a.identity.get(name) != b.identity.get(name)
    ]


def _differences(first: Result, a: VariantResult, other: Result, b: VariantResult, source: str) -> list[Difference]:
    ours, theirs = _circumstances(first, a), _circumstances(other, b)
    # A script recorded little, and what it left out is not known to differ.
    whole = not any("imported_from" in result.provenance for result in (first, other))
    return [
        Difference(
            **pair_fields(a, b),
            source=source,
            what=name,
            baseline_value=ours.get(name),
            candidate_value=theirs.get(name),
        )
        for name in ours | theirs
        if ours.get(name) != theirs.get(name) and (whole or (name in ours and name in theirs))
    ]


def _circumstances(result: Result, variant: VariantResult) -> dict[str, str]:
    facts = {
        name: value
        for name, value in (result.provenance | variant.provenance).items()
        if name not in _NOT_WORTH_SHOWING
    }
    params = {f"parameter {name}": spell(value) for name, value in variant.params.items()}
    return params | facts | {f"package {name}": version for name, version in variant.packages.items()}
