"""Whether two variants computed the same thing."""

import math
from typing import Any

from mlflow_bench.analysis.comparisons import pair_fields
from mlflow_bench.results.model import Agreement, Output, VariantResult


def agreements(baseline: VariantResult, candidate: VariantResult) -> list[Agreement]:
    """For each output of both: the first round in which they part, or else the one where they differ most."""
    theirs = {each.round: each for each in candidate.rounds if each.status == "finished"}
    found: dict[str, list[Agreement]] = {}
    for ours in baseline.rounds:
        if ours.status == "finished" and ours.round in theirs:
            for name, output in ours.outputs.items():
                if other := theirs[ours.round].outputs.get(name):
                    found.setdefault(name, []).append(_check(baseline, candidate, name, output, other))
    return [
        next((each for each in rounds if not each.agree), None) or max(rounds, key=lambda a: a.largest_difference or 0)
        for rounds in found.values()
    ]


def _check(baseline: VariantResult, candidate: VariantResult, name: str, a: Output, b: Output) -> Agreement:
    fields: dict[str, Any] = pair_fields(baseline, candidate) | {"output": name}
    tolerances = [each.tolerance for each in (a, b) if each.tolerance is not None]
    tolerance = max(tolerances, default=0.0)
    # Variants may take different numbers of steps, so loss curves are compared as far as both go.
    gaps = [[_gap(x, y) for x, y in zip(p, q, strict=False)] for p, q in zip(a.rows, b.rows, strict=False)]
    length = max(map(len, gaps), default=0)
    parted = [next((at for at, gap in enumerate(row) if gap > tolerance), None) for row in gaps]
    first = min((at for at in parted if at is not None), default=None)
    largest = max((gap for row in gaps for gap in row), default=0.0)
    if tolerances and math.isfinite(largest):
        fields["largest_difference"] = largest
    if first is not None:
        detail = f"{name} differs from position {first} of {length}"
        if len(gaps) > 1:
            detail += f", in {sum(at is not None for at in parted)} of {len(gaps)} rows"
        if tolerances:
            detail += (
                f", by up to {largest:.2g} (tolerance {tolerance:g})" if math.isfinite(largest) else " (not finite)"
            )
        return Agreement(**fields, agree=False, first_difference=first, detail=detail)
    if not length or (name != "loss" and [len(row) for row in a.rows] != [len(row) for row in b.rows]):
        return Agreement(**fields, agree=False, detail=f"{name} is empty or has another shape")
    detail = f"agrees within {largest:.1g}" if tolerances and largest else "is identical"
    count, noun = (length, "step") if name == "loss" else (sum(map(len, gaps)), "value")
    return Agreement(**fields, agree=True, detail=f"{name} {detail} over {count} {noun}{'s' * (count != 1)}")


def _gap(a: float, b: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return math.inf
    return 0.0 if a == b else abs(a - b) / max(abs(a), abs(b))
