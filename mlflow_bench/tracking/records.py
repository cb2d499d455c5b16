"""What a result looks like in MLflow: tags, params and metric points. It needs no mlflow itself."""

import math
from collections.abc import Iterator

from mlflow_bench.keys import lower_is_better, spell
from mlflow_bench.report import document, markdown
from mlflow_bench.results.model import Result, VariantResult

Point = tuple[str, float, int, int]
_TAGGED_PACKAGES = ("torch", "transformers", "mlx", "mlx-lm", "tensorrt-llm", "speculators", "flash-attn", "numpy")
_LONGEST_TAG = 5000
_LONGEST_PARAM = 6000
RUN_STATUS = {"finished": "FINISHED", "skipped": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(1000 * seconds)


def parent_tags(result: Result) -> dict[str, str]:
    tags = _common_tags(result) | {"bench.role": "benchmark", "bench.status": result.status}
    lines: list[document.Block] = []
    for label in result.cases():
        if verdicts := document.verdict_lines(result, label):
            lines += [document.Heading(label or "Verdict"), *verdicts]
    lines += document.gate_lines(result.gates)
    if warnings := result.all_warnings():
        tags["bench.warnings"] = "\n".join(warnings)
        lines += [document.Heading("Warnings"), *map(document.Line, warnings)]
    if not result.conclusions:
        lines.append(document.Line("No two variants were compared, so there is no verdict."))
    return _cut(tags | {"mlflow.note.content": markdown.render(lines)})


def opening_tags(result: Result) -> dict[str, str]:
    return _cut(_common_tags(result) | {"bench.role": "benchmark"})


def variant_tags(result: Result, variant: VariantResult) -> dict[str, str]:
    conclusions = [c for c in result.conclusions if (c.case_label, c.candidate) == (variant.case_label, variant.name)]
    own = variant.provenance | {
        "role": "variant",
        "variant": variant.name,
        "case": variant.case_label,
        "status": variant.status,
        "reason": variant.reason,
        "fingerprint": variant.fingerprint,
        "memory": variant.memory_source,
        "energy": variant.energy_source or f"none: {variant.no_energy_reason or 'not measured'}",
        "warnings": "\n".join(variant.warnings),
        "verdict": conclusions[0].overall if conclusions else None,
        **{f"package.{name}": variant.packages.get(name) for name in _TAGGED_PACKAGES},
    }
    return _cut(_common_tags(result) | {f"bench.{name}": value for name, value in own.items() if value})


def params(variant: VariantResult) -> dict[str, str]:
    return {name: spell(value)[:_LONGEST_PARAM] for name, value in variant.params.items()}


def points(result: Result, variant: VariantResult) -> Iterator[Point]:
    """Key, value, time and step. They depend on the result alone, so sending them again changes nothing."""
    began = milliseconds(result.started_at) or 0
    ended = milliseconds(result.ended_at) or began
    for name, value in variant.metrics.items():
        yield name, value, ended, 0
    per_round = variant.params.get("steps") or max((len(each.steps_at) for each in variant.rounds), default=0)
    sampled: dict[str, int] = {}
    for each in variant.rounds:
        for name, value in each.metrics.items() if each.status == "finished" else ():
            if lower_is_better(name) is not None and "/" not in name:
                yield f"round/{name}", value, milliseconds(each.ended_at) or ended, each.round
        times = [milliseconds(at) or began for at in each.steps_at]
        for name, column in each.steps.items():
            for index, logged in enumerate(column):
                if logged is not None:
                    # MLflow would store an infinity as 1.8e308, which reads like a measurement.
                    value = logged if math.isfinite(logged) else math.nan
                    yield f"step/{name}", value, times[index] if times else began, each.round * per_round + index
        for name, samples in each.system.items():
            for at, value in samples:
                sampled[name] = sampled.get(name, -1) + 1
                yield f"system/{name}", value, milliseconds(at) or began, sampled[name]


def _common_tags(result: Result) -> dict[str, str]:
    tags = {f"bench.{name}": value for name, value in result.provenance.items()}
    tags |= {"bench.schema": str(result.schema_version), "bench.id": result.id, "bench.workload": result.workload}
    for ours, theirs in (("user", "mlflow.user"), ("git_commit", "mlflow.source.git.commit")):
        if ours in result.provenance:
            tags[theirs] = result.provenance[ours]
    return tags


def _cut(tags: dict[str, str]) -> dict[str, str]:
    more = " ... (see result.json)"
    return {
        name: text if len(text) <= _LONGEST_TAG else text[: _LONGEST_TAG - len(more)] + more
        for name, text in tags.items()
    }
