"""The results of llama-bench, vllm bench serve, SGLang's bench_serving and AIPerf under our keys.

A value gets its key by formula, not by name: AIPerf's "inter-token latency" is our `tpot_ms`, and vLLM's is not.
The workload `command` and the importer both read through here.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

Report = dict[str, Any]


class NoMeasurement(ValueError):
    """The tool ran, and its report holds nothing that can be used."""


@dataclass(frozen=True)
class ToolResult:
    """One configuration that another tool measured.

    Attributes:
        params: The configuration.
        load: The parameters that say how much work was asked for, such as the prompt's length.
        facts: Provenance, such as the tool's version.
        doubts: Why its figures should not be believed, as for `Trial.doubt`.
    """

    tool: str
    params: dict[str, Any]
    load: dict[str, Any]
    metrics: dict[str, float]
    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def read_tool_results(values: Sequence[Any]) -> list[ToolResult]:
    """`values` are the JSON values of one file. Those of no known tool give nothing.

    A report with a field missing raises KeyError, and one that holds no measurement `NoMeasurement`, a ValueError.
    """
    reports = [each for value in values for each in (value if isinstance(value, list) else [value])]
    for keys, read in _TOOLS:
        if theirs := [each for each in reports if isinstance(each, dict) and keys <= each.keys()]:
            return read(theirs)
    return []


_LLAMA_SIZES = ("n_prompt", "n_gen", "n_depth")
_LLAMA_FIGURES = ("test_time", "avg_ns", "stddev_ns", "avg_ts", "stddev_ts", "samples_ns", "samples_ts")
_LLAMA_FACTS = {"build_commit": "llama_cpp_commit", "cpu_info": "cpu", "gpu_info": "accelerators_used"}
_LLAMA_DERIVED = ("build_number", "model_size", "model_n_params")


def _llama_bench(reports: list[Report]) -> list[ToolResult]:
    """It reports each test apart. A configuration's prompt test and generation test become one result."""
    groups: dict[str, list[Report]] = {}
    for report in reports:
        groups.setdefault(repr((_llama_params(report), report.get("n_depth"))), []).append(report)
    results = []
    for tests in groups.values():
        kinds = {(bool(test["n_prompt"]), bool(test["n_gen"])) for test in tests}
        is_pair = len(tests) == 2 and kinds == {(True, False), (False, True)}
        for joined in [tests] if is_pair else [[test] for test in tests]:
            results.append(
                ToolResult(
                    "llama-bench",
                    _llama_params(joined[0]),
                    {name: max(test.get(name, 0) for test in joined) for name in _LLAMA_SIZES},
                    _numbers({key: value for test in joined for key, value in _llama_metrics(test).items()}),
                    _facts({ours: joined[0].get(theirs) for theirs, ours in _LLAMA_FACTS.items()}),
                )
            )
    return results


def _llama_params(test: Report) -> dict[str, Any]:
    others = {*_LLAMA_SIZES, *_LLAMA_FIGURES, *_LLAMA_FACTS, *_LLAMA_DERIVED}
    return {"model" if name == "model_filename" else name: test[name] for name in test if name not in others}


def _llama_metrics(test: Report) -> dict[str, float]:
    """Its own `avg_ts` is a mean of rates, which the slow repetitions count too little in."""
    time_ms, prompt, new = test["avg_ns"] / 1e6, test["n_prompt"], test["n_gen"]
    if not time_ms > 0:
        raise NoMeasurement("a test of llama-bench took no time")
    if not new:
        return {"ttft_ms": time_ms, "prefill_tokens_per_s": 1000 * prompt / time_ms}
    rate = 1000 * new / time_ms
    if prompt:
        return {"latency_ms": time_ms, "tokens_per_s": rate}
    return {"tpot_ms": time_ms / new, "decode_tokens_per_s": rate, "tokens_per_s": rate}


_SERVING_TIMES = {"ttft": "ttft_ms", "tpot": "tpot_ms", "e2el": "latency_ms", "e2e_latency": "latency_ms"}
_SERVING_STATISTICS = {"mean": "", "median": "_median", "std": "_sd", "p90": "_p90", "p95": "_p95", "p99": "_p99"}
# Any other text in a report is the user's own, as from vLLM's --metadata.
_NO_METADATA = {"date", "model_id", "tokenizer_id", "endpoint_type", "dataset_name", "request_rate", "ramp_up_strategy"}
_SGLANG_SERVER = ("tp_size", "dp_size", "quantization", "kv_cache_dtype", "attention_backend", "speculative_algorithm")
_SAME_LENGTH = 0.05
_FAILED = "requests failed (see error_percent)"
_QUEUE = (
    "the tool had both a request rate and a limit on concurrency, and its clock starts after its own queue; "
    "if requests waited there, ttft_ms and latency_ms are lower than a user would see"
)


def _serving(tool: str, reports: list[Report]) -> list[ToolResult]:
    """SGLang's tool began as a copy of vLLM's. Both can append the runs of a sweep to one file."""
    if not any(report["completed"] and 0 < report["duration"] < math.inf for report in reports):
        raise NoMeasurement(f"no request of {'vllm bench serve' if tool == 'vllm' else 'bench_serving'} succeeded")
    results = [_served(tool, report) for report in reports]
    # The lengths are measured, so those of like work differ a little.
    for name in ("prompt_tokens", "new_tokens"):
        seen: list[int] = []
        for place, result in enumerate(results):
            if length := result.load.get(name):
                like = next((each for each in seen if math.isclose(each, length, rel_tol=_SAME_LENGTH)), length)
                seen += [] if like in seen else [like]
                results[place] = replace(result, load=result.load | {name: like})
    return results


def _served(tool: str, report: Report) -> ToolResult:
    completed, duration_s = report["completed"], report["duration"]
    if "failed" in report:
        sent = completed + report["failed"]
    else:
        sent = report.get("num_prompts") or len(report.get("errors") or ()) or None
    metrics = {"error_percent": 100 * (sent - completed) / sent if sent else None}
    lengths = {}
    if completed:
        metrics |= {
            "tokens_per_s": report["total_output_tokens"] / duration_s,
            "requests_per_s": completed / duration_s,
            # Older versions have a colon in that name.
            "goodput_per_s": report.get("request_goodput", report.get("request_goodput:")),
        }
        for theirs, ours in _SERVING_TIMES.items():
            # It writes 0 for a time that no request had.
            if report.get(f"mean_{theirs}_ms") or report.get(f"median_{theirs}_ms"):
                metrics |= {
                    ours + end: report.get(f"{start}_{theirs}_ms") for start, end in _SERVING_STATISTICS.items()
                }
        totals = {"prompt_tokens": report.get("total_input_tokens"), "new_tokens": report["total_output_tokens"]}
        lengths = {name: _round_length(total / completed) for name, total in totals.items() if total}
    rate = report.get("request_rate") or "inf"
    rate = rate if rate == "trace" else float(rate)
    arrivals = _given(concurrency=int(report.get("max_concurrency") or 0), rate=rate != math.inf and rate)
    load = arrivals | _given(
        burstiness="rate" in arrivals and report.get("burstiness") != 1 and report.get("burstiness"),
        **{name: report.get(name) for name in ("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps")},
        dataset=report.get("dataset_name"),
        requests=int(sent or completed),
        **lengths,
    )
    server = report.get("server_info") or {}
    metadata = {
        re.sub(r"\W+", "_", name): value
        for name, value in report.items()
        if isinstance(value, str) and value and name not in _NO_METADATA
    }
    params = _given(model=report.get("model_id") or server.get("model_path"))
    return ToolResult(
        tool,
        metadata | params | _given(**{name: server.get(name) for name in _SGLANG_SERVER}),
        load,
        _numbers(metrics),
        _facts({"sglang_version": server.get("version")}),
        [_QUEUE] if len(arrivals) == 2 else [],
        [_FAILED] if metrics["error_percent"] or not completed else [],
    )


def _round_length(mean: float) -> int:
    """Round a measured length to two digits or to a power of two, so that like work has one fingerprint."""
    if mean < 100:
        return round(mean)
    return min(int(float(f"{mean:.2g}")), 2 ** round(math.log2(mean)), key=lambda each: abs(each - mean))


_AIPERF_TIMES = {"time_to_first_token": "ttft_ms", "inter_token_latency": "tpot_ms", "request_latency": "latency_ms"}
_AIPERF_STATISTICS = {"avg": "", "p50": "_median", "std": "_sd"} | {
    name: f"_{name}" for name in ("p90", "p95", "p99", "min", "max")
}
_AIPERF_MEANS = {
    "output_token_throughput": "tokens_per_s",
    "request_throughput": "requests_per_s",
    "goodput": "goodput_per_s",
    "request_error_rate": "error_percent",
    "overall_usage_prompt_cache_read_pct": "cached_percent",
}


def _aiperf(report: Report) -> ToolResult:
    if report.get("was_cancelled") or report.get("is_complete") is False:
        raise NoMeasurement("AIPerf was stopped before it finished")
    if not report.get("request_latency"):
        raise NoMeasurement("no request of AIPerf succeeded")
    metrics = {ours: (report.get(theirs) or {}).get("avg") for theirs, ours in _AIPERF_MEANS.items()}
    for theirs, ours in _AIPERF_TIMES.items():
        if times := report.get(theirs):
            if times["unit"] != "ms":
                raise NoMeasurement(f"AIPerf gave {theirs} in {times['unit']}, where ms is expected")
            metrics |= {ours + end: times.get(name) for name, end in _AIPERF_STATISTICS.items()}
    failed = _at(report, "error_request_count", "avg") or sum(
        each["count"] for each in report.get("error_summary") or ()
    )
    if failed and not metrics["error_percent"] and (served := _at(report, "request_count", "avg")):
        metrics["error_percent"] = 100 * failed / (failed + served)
    config = report.get("input_config") or {}
    # Older versions have `loadgen` in place of phases, and later ones say which phase is the warm-up in two ways.
    phases = [
        each
        for each in config.get("phases") or ()
        if each.get("kind", each.get("name")) != "warmup" and not each.get("exclude_from_results")
    ]
    phase: Report = phases[-1] if phases else config.get("loadgen") or {}
    models = [each["name"] for each in _at(config, "models", "items") or ()] or _at(config, "endpoint", "model_names")
    arrivals = _given(concurrency=phase.get("concurrency"), rate=phase.get("rate") or phase.get("request_rate"))
    load = arrivals | _given(
        requests=phase.get("requests") or phase.get("request_count"),
        duration_s=phase.get("duration") or phase.get("benchmark_duration"),
        prompt_tokens=_aiperf_length(report, "isl", "input"),
        new_tokens=_aiperf_length(report, "osl", "output"),
    )
    return ToolResult(
        "aiperf",
        _given(model=", ".join(models or ()), endpoint=_at(config, "endpoint", "type")),
        load,
        _numbers(metrics),
        _facts({"aiperf_version": report["aiperf_version"]}),
        [_QUEUE] if len(arrivals) == 2 else [],
        [_FAILED] if failed or metrics["error_percent"] else [],
    )


def _aiperf_length(report: Report, short: str, side: str) -> float | None:
    """The length that was asked for, or else the one that was measured, as for a file of prompts."""
    dataset = (_at(report, "input_config", "datasets") or [{}])[0]
    asked = _at(dataset, "prompts", short)
    asked = asked.get("mean") if isinstance(asked, dict) else asked
    if older := _at(report, "input_config", "input"):
        asked = None if older.get("file") else _at(older, "prompt", f"{side}_tokens", "mean")
    measured = _at(report, f"{side}_sequence_length", "avg")
    return asked or (measured and _round_length(measured))


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = (value or {}).get(key)
    return value


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: float(value) for key, value in metrics.items() if value is not None and math.isfinite(value)}


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _facts(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value}


# The keys by which a tool's report is known, and its reader.
_TOOLS: list[tuple[set[str], Callable[[list[Report]], list[ToolResult]]]] = [
    ({"n_prompt", "n_gen", "avg_ns"}, _llama_bench),
    ({"completed", "total_output_tokens_retokenized"}, partial(_serving, "sglang")),
    ({"completed", "total_output_tokens", "request_throughput"}, partial(_serving, "vllm")),
    ({"aiperf_version"}, lambda reports: list(map(_aiperf, reports))),
]
