"""A variant's summaries, from its finished rounds."""

import hashlib
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from mlflow_bench.results.model import Round
from mlflow_bench.results.steps import finite, mean

FINGERPRINT_VERSION = 1


def summarize(rounds: Sequence[Round], samples: Mapping[str, list[float]]) -> dict[str, float]:
    """The mean over rounds of what every finished round has; rates are total work over total time."""
    finished = [each for each in rounds if each.status == "finished"]
    shared = [name for name in (finished[0].metrics if finished else ()) if all(name in r.metrics for r in finished)]
    metrics = {name: mean(each.metrics[name] for each in finished) for name in shared}
    for name in shared:
        timer = "step_ms" if name in ("tokens_per_s", "tflops_per_s", "mfu") else name.replace("_tokens_per_s", "_ms")
        if timer != name and timer in shared:
            total = sum(each.metrics[timer] for each in finished)
            metrics[name] = sum(each.metrics[name] * each.metrics[timer] for each in finished) / total
    if counts := [each.metrics["nan_count"] for each in rounds if "nan_count" in each.metrics]:
        metrics["nan_count"] = sum(counts)
    for column in dict.fromkeys(name for each in finished for name in each.steps if name.endswith("_ms")):
        if times := sorted(value for each in finished for value in finite(each.steps.get(column, []))):
            metrics |= _spread("step_ms" if column == "time_ms" else column, times)
    for name, values in samples.items():
        if ordered := sorted(filter(math.isfinite, values)):
            metrics |= {f"{name}_p{rank}": percentile(ordered, rank) for rank in (50, 90, 95, 99)}
    return metrics


def percentile(ordered: Sequence[float], rank: float) -> float:
    """Interpolated linearly, as NumPy's is. Importing NumPy here would slow every command."""
    low, part = divmod((len(ordered) - 1) * rank / 100, 1)
    return ordered[int(low)] + part * (ordered[min(int(low) + 1, len(ordered) - 1)] - ordered[int(low)])


def fingerprint(identity: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{FINGERPRINT_VERSION}-{digest[:16]}"


def _spread(name: str, ordered: list[float]) -> dict[str, float]:
    found = {"median": percentile(ordered, 50), "min": ordered[0], "max": ordered[-1], "p95": percentile(ordered, 95)}
    if len(ordered) > 1:
        found["sd"] = statistics.stdev(ordered)
    return {f"{name}_{statistic}": value for statistic, value in found.items()}
