"""One verdict over time, memory and energy, in a sentence."""

from collections.abc import Sequence

from mlflow_bench.analysis.comparisons import pair_fields
from mlflow_bench.results.model import Agreement, Comparison, Conclusion, Overall, VariantResult

# For each aspect, the first of these that could be compared speaks.
_ASPECTS = {
    "time": ("step_ms", "optimizer_ms_median"),
    "memory": ("peak_memory_mib", "peak_rss_mib"),
    "energy": ("energy_j_per_step",),
}
_PER_TOKEN = {"time": "tokens_per_s", "energy": "energy_j_per_token"}
_WORDS = {"better": "better on", "worse": "worse on", "same": "the same on", "inconclusive": "inconclusive on"}


def conclude(
    baseline: VariantResult,
    candidate: VariantResult,
    comparisons: Sequence[Comparison],
    agreements: Sequence[Agreement],
) -> Conclusion:
    judged = {each.metric: each for each in comparisons if each.ratio is not None}
    tokens = [side.metrics.get("tokens") for side in (baseline, candidate)]
    # A step that does twice the work is not worse for taking longer.
    per_token = all(tokens) and tokens[0] != tokens[1]
    phrases: dict[str, list[str]] = {}
    for aspect, metrics in _ASPECTS.items():
        names = [_PER_TOKEN[aspect]] if per_token and aspect in _PER_TOKEN else metrics
        if found := next((judged[name] for name in names if name in judged), None):
            phrases.setdefault(found.verdict, []).append(f"{aspect} ({_figures(found)})")
    verdicts = [f"{words} {' and '.join(phrases[verdict])}" for verdict, words in _WORDS.items() if verdict in phrases]
    text = f"Against {baseline.name}, {candidate.name} is {'; '.join(verdicts) or 'not comparable'}."
    for side in (baseline, candidate):
        if count := side.metrics.get("nan_count"):
            text += f" {side.name} had {count:.0f} non-finite losses."
    if parted := [each.detail for each in agreements if not each.agree]:
        text += f" They did NOT compute the same thing: {'; '.join(parted)}."
    elif agreements:
        text += f" They computed the same thing: {'; '.join(each.detail for each in agreements)}."
    return Conclusion(**pair_fields(baseline, candidate), overall=_overall(set(phrases), agree=not parted), text=text)


def _overall(verdicts: set[str], *, agree: bool) -> Overall:
    """Being as fast or faster at something else is no plain win."""
    if "worse" in verdicts:
        return "mixed" if "better" in verdicts else "worse"
    if "better" in verdicts:
        return "better" if agree else "mixed"
    if verdicts == {"same"}:
        return "same" if agree else "mixed"
    return "inconclusive"


def _figures(comparison: Comparison) -> str:
    text = f"{comparison.metric} x{comparison.ratio:.3f}"
    if comparison.rounds_needed:
        return f"{text}, would need about {comparison.rounds_needed} rounds"
    return f"{text}, {comparison.note}" if comparison.verdict == "inconclusive" and comparison.note else text
