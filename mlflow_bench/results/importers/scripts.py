"""The four scripts' result files as results.

A value gets one of our keys only where it means what that key means. The rest is kept under `script/`.
Each script ran one process, so an imported variant has one round, and gets ratios but no verdict.
"""

import math
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from mlflow_bench.errors import Refusal
from mlflow_bench.record.params import case_label, spell
from mlflow_bench.results.model import Result, Round, VariantResult
from mlflow_bench.results.summary import fingerprint

_SPECULATOR_TIMES = {"fwd_ms": "forward_ms", "bwd_ms": "backward_ms", "opt_ms": "optimizer_ms"}
_STATISTICS = {"mean": "", "std": "_sd", "min": "_min", "max": "_max", "median": "_median"}
_STAGES = ("forward", "backward", "optimizer")


def _speculator(data: dict[str, Any], id: str) -> Result:
    version = str(data["benchmark_version"])
    if version.partition(".")[0] != "1":
        raise Refusal(f"it has the newer benchmark_version {version}, and this version reads 1.x; upgrade mlflow-bench")
    config, facts, rows = data["config"], data.get("provenance", {}), data.get("per_step") or []
    ranks = int(config.get("num_gpus_used", 1))
    metrics: dict[str, Any] = {}
    for name, summary in data["timing"].items():
        ours = _SPECULATOR_TIMES.get(name, name) if name.endswith("_ms") else f"script/{name}"
        metrics |= {ours + suffix: summary.get(statistic) for statistic, suffix in _STATISTICS.items()}
    rate = data.get("aggregate", {}).get("effective_rank0_tokens_per_s")
    if rate is None and rows:
        rate = sum(row["tokens_per_s"] * row["step_ms"] for row in rows) / sum(row["step_ms"] for row in rows)
    metrics["tokens_per_s" if ranks == 1 else "rank/0/tokens_per_s"] = rate
    memory = data.get("memory", {})
    for theirs, ours in (("peak_allocated_mb", "peak_memory_mib"), ("peak_reserved_mb", "peak_reserved_mib")):
        peaks = {int(each.get("rank", 0)): each.get(theirs) for each in memory.get("per_rank") or [memory]}
        if len(peaks) == ranks:
            metrics[ours] = max(peak or 0 for peak in peaks.values())
        if ranks > 1:
            metrics |= {f"rank/{rank}/{ours}": peak for rank, peak in peaks.items()}
    timed = [name for name in (rows[0] if rows else ()) if name.endswith("_ms")]
    series = _SPECULATOR_TIMES | {"step_ms": "time_ms"}
    renamed = {
        "measured_steps": "steps",
        "warmup_steps": "warmup",
        "num_gpus_used": "nproc",
        "synthetic_data": "synthetic",
    }
    provenance = {
        "host": facts.get("hostname"),
        "git_commit": facts.get("git_sha"),
        "python": facts.get("python_version"),
        "cuda": facts.get("cuda_version"),
        "accelerators_used": ", ".join(card["name"] for card in facts.get("gpu_info", [])[:ranks]),
    }
    packages = {
        "torch": "pytorch_version",
        "speculators": "speculators_version",
        "transformers": "transformers_version",
    }
    variant = _variant(
        "speculator",
        "default",
        {renamed.get(name, name): value for name, value in config.items()},
        metrics,
        steps={series.get(name, name): [row.get(name) for row in rows] for name in timed},
        stages=["fetch", *_STAGES],
        memory_source="torch allocator",
        provenance=_known(provenance),
        packages=_known({name: facts.get(key) for name, key in packages.items()}),
    )
    at = datetime.fromisoformat(facts["timestamp"]).timestamp() if facts.get("timestamp") else None
    return _result(id, "speculator", [variant], provenance=_known(provenance), started_at=at, ended_at=at)


def _moe_optimizer(data: dict[str, Any], id: str) -> Result:
    config = data["config"]
    names = {"hidden_size": "hidden", "intermediate_size": "intermediate", "lora_rank": "rank", "num_layers": "layers"}
    names |= {"torch_threads": "threads", "warmup": "warmup", "iters": "steps"}
    # Its `step_ms` is the optimizer's minimum, without clipping.
    keys = {"step_ms": "optimizer_ms_min", "step_median_ms": "optimizer_ms_median", "clip_ms": "clip_ms_min"}
    keys |= {"n_params": "tensors", "n_elements": "elements"}
    variants = []
    for row in (*data.get("results_foreach", []), *data.get("results_no_foreach", [])):
        case = {"experts": row["experts"], "adamw": "foreach" if row["foreach"] else "loop"}
        for layout in ("fragmented", "fused"):
            params = (
                {ours: config[theirs] for theirs, ours in names.items()}
                | case
                | {"layout": layout, "dtype": "bfloat16"}
            )
            metrics = {ours: row[f"{layout}_{theirs}"] for theirs, ours in keys.items()}
            packages = _known({"torch": config.get("torch_version")})
            variants.append(
                _variant(
                    "moe_optimizer", layout, params, metrics, case=case, case_label=case_label(case), packages=packages
                )
            )
    return _result(id, "moe_optimizer", variants)


def _generate(data: list[dict[str, Any]], id: str) -> Result:
    variants = []
    for row in data:
        engine = "transformers" if row["engine"] == "pytorch" else row["engine"]
        metrics = {"step_ms": 1000 * float(row["time_s"]), "tokens": row["tokens"], "tokens_per_s": row["tok_per_sec"]}
        tables = {"generated": [{"text": row["output"]}]} if "output" in row else {}
        variants.append(
            _variant("generate", engine, {"engine": engine, "new_tokens": row["tokens"]}, metrics, tables=tables)
        )
    return _result(id, "generate", variants)


def _pretrain(data: dict[str, Any], id: str) -> Result:
    steps = data["num_steps"]
    metrics = {
        "step_ms": data["total_duration_ms"] / steps,
        "tokens": data["total_tokens"] / steps,
        "tokens_per_s": data["total_tokens_per_second"],
        "script/energy_j_per_step": (data.get("total_energy_joules") or 0) / steps,
        "script/energy_j_per_token": data.get("total_energy_per_token"),
        # One reading of the whole card after each step, which the script repeats for every stage.
        "script/device_memory_gb": data["forward"].get("peak_memory_gb"),
        "script/gpu_utilization_percent": data["forward"].get("avg_gpu_util_percent"),
    }
    for stage in _STAGES:
        own = data[stage]
        metrics |= {
            f"{stage}_ms": own["duration_ms"] / steps,
            f"{stage}_tokens_per_s": own.get("tokens_per_second"),
            f"script/{stage}_energy_j": (own.get("energy_joules") or 0) / steps,
            f"script/{stage}_power_w": own.get("avg_power_watts"),
        }
    names = {"model_name": "model", "attention_implementation": "attention", "sequence_length": "seq_len"}
    params = {
        ours: data[theirs] for theirs, ours in (names | {"batch_size": "batch_size", "num_steps": "steps"}).items()
    }
    variant = _variant(
        "pretrain",
        "default",
        params,
        metrics,
        stages=list(_STAGES),
        provenance=_known({"accelerators_used": data.get("gpu_name")}),
        no_energy_reason="the script read its sensor at the ends of short stages; its figures are under script/",
    )
    return _result(id, "pretrain", [variant])


def _known(facts: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in facts.items() if value not in (None, "", "unknown", "none")}


def _variant(
    workload: str,
    name: str,
    params: dict[str, Any],
    metrics: Mapping[str, Any],
    steps: dict[str, list[Any]] | None = None,
    **fields: Any,
) -> VariantResult:
    # The scripts write 0 for what they did not measure.
    measured = {key: float(value) for key, value in metrics.items() if value and 0 < abs(float(value)) < math.inf}
    if "peak_memory_mib" not in measured:
        fields.pop("memory_source", None)
    identity = {"workload": workload, "harness": "script", **{f"params.{key}": spell(v) for key, v in params.items()}}
    if cards := fields.get("provenance", {}).get("accelerators_used"):
        identity["accelerators_used"] = cards
    return VariantResult(
        name=name,
        preset=None if name == "default" else name,
        status="finished",
        params=params,
        metrics=measured,
        identity=identity,
        fingerprint=fingerprint(identity),
        rounds=[Round(round=0, status="finished", metrics=measured, steps=steps or {})],
        **fields,
    )


def _result(id: str, workload: str, variants: list[VariantResult], **fields: Any) -> Result:
    if not variants:
        raise Refusal("it holds no measurement; run the script again")
    if len({each.title for each in variants}) < len(variants):
        raise Refusal("it has the same variant twice; keep one script run to a file")
    fields["provenance"] = fields.get("provenance", {}) | {"imported_from": f"the {workload} script"}
    return Result(id=id, workload=workload, status="finished", variants=variants, **fields)


def _has(*keys: str) -> Callable[[Any], bool]:
    return lambda data: isinstance(data, dict) and all(key in data for key in keys)


FORMATS: list[tuple[Callable[[Any], bool], Callable[[Any, str], Result]]] = [
    (_has("benchmark_version"), _speculator),
    (_has("config", "results_foreach"), _moe_optimizer),
    (_has("model_name", "total_duration_ms"), _pretrain),
    (lambda data: isinstance(data, list) and all(map(_has("engine", "tok_per_sec"), data)), _generate),
]
