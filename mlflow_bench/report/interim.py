"""A case's result in a line for each variant, for the time while other cases still run."""

from mlflow_bench.record.params import values_apart
from mlflow_bench.report import figures
from mlflow_bench.results.model import Result

_SHOWN = ("step_ms", "tokens_per_s", "peak_memory_mib")


def case_lines(result: Result) -> list[str]:
    """`result` is judged, and has one case. A variant without a finished round has had its line when it ended."""
    overall = {each.candidate: each for each in result.conclusions}
    shown = dict.fromkeys([*_SHOWN, result.settings.rank_by or _SHOWN[0]])
    lines = []
    for variant in result.variants:
        if variant.status == "finished" and variant.rounds:
            values = [f"{name} {figures.number(variant.metrics[name])}" for name in shown if name in variant.metrics]
            if searched := result.settings.largest:
                values.insert(0, f"{searched}={variant.params[searched]}")
            verdict = ""
            if found := overall.get(variant.name):
                baseline, _ = values_apart(found.baseline, variant.name) or (found.baseline, "")
                verdict = f"; against {baseline}: {found.overall}"
            lines.append(f"done  {variant.case_label}, {variant.name}: {', '.join(values)}{verdict}")
    return lines
