"""Noticing that warm-up was too short."""

from statistics import median

from mlflow_bench.results.model import VariantResult
from mlflow_bench.results.steps import present

_FEWEST_STEPS = 12
_TYPICAL_FALL = 1.15
_LEAST_FALL = 1.05


def still_warming(variant: VariantResult) -> str | None:
    """A warning if the first third of the steps is slower than the last third in every round."""
    rounds = [present(each.steps.get("time_ms", [])) for each in variant.rounds if each.status == "finished"]
    if sum(map(len, rounds)) < _FEWEST_STEPS or min(map(len, rounds)) < 2:
        return None
    falls = []
    for times in rounds:
        third = max(1, len(times) // 3)
        falls.append(sum(times[:third]) / max(sum(times[-third:]), 1e-9))
    if min(falls) > _LEAST_FALL and median(falls) > _TYPICAL_FALL:
        return (
            f"step times were still falling after warm-up (the first were {median(falls) - 1:.0%} slower); raise warmup"
        )
    return None
