"""The one place that reads facts out of names and sentences, for what was stored by version 0.1.0."""

from collections.abc import Mapping
from typing import Any, TypeVar

from mlflow_bench.record.params import spell
from mlflow_bench.results.model import PastRun, Result, VariantResult

V = TypeVar("V", bound=VariantResult)
_DOUBT = "in doubt: "


def upgraded(result: Result) -> Result:
    """Add the facts that a result states only in words. Nothing that it has is changed."""
    if all("values" in each.model_fields_set for each in result.variants):
        return result
    variants = [_variant(each, searched=result.settings.largest) for each in result.variants]
    compared = [each.model_copy(update={"measured_once": each.note == "measured once"}) for each in result.comparisons]
    return result.model_copy(update={"variants": variants, "comparisons": compared})


def upgraded_run(run: PastRun) -> PastRun:
    """The same for a run in MLflow, whose stages and counts of samples show only in its keys."""
    times = [name for name in run.metrics if f"{name}_p99" in run.metrics]
    observed = [name for name in times if f"{name}_p50" in run.metrics]
    steps = str(run.params.get("steps"))
    counts = dict.fromkeys(times, int(steps) if steps.isdigit() else 0)
    counts |= dict.fromkeys(observed, int(run.metrics.get("request_count", 0)))
    return _variant(
        run,
        stages=[name.removesuffix("_ms") for name in times if name not in (*observed, "step_ms")],
        rounds=[each.model_copy(update={"observed": counts}) for each in run.rounds],
    )


def has_mean_peaks(run: PastRun) -> bool:
    """Whether its peaks of memory are the mean of its rounds, and not the highest."""
    return run.provenance.get("version") == "0.1.0"


def _variant(variant: V, **more: Any) -> V:
    preset, values = _read_name(variant.name, variant.params)
    doubts = [text.removeprefix(_DOUBT) for text in variant.warnings if text.startswith(_DOUBT)]
    ran_out = variant.status != "finished" and "out of memory" in (variant.reason or "").lower()
    found = {"preset": preset, "values": values, "doubts": variant.doubts or doubts, "out_of_memory": ran_out}
    return variant.model_copy(update=found | more)


def _read_name(name: str, params: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """`mlx, quantize=int4` is the named variant `mlx`, with a value from `vary`."""
    values = {key: value for key, value in params.items() if f", {key}=" in f", {name}"}
    values = dict(sorted(values.items(), key=lambda item: f", {name}".index(f", {item[0]}=")))
    if not values:
        return None if name == "default" else name, {}
    start = f", {name}".index(f", {next(iter(values))}=")
    # The params are as they took effect, and the name has what was asked for, such as `auto`.
    texts = f", {name}"[start:]
    for key in reversed(values):
        texts, _, written = texts.rpartition(f", {key}=")
        values[key] = values[key] if spell(values[key]) == written else written
    return name[: max(start - 2, 0)] or None, values
