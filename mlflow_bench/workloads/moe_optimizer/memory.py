"""Refusing a case that cannot fit in memory, before any trial starts."""

from __future__ import annotations

from mlflow_bench import Case, Refusal, free_host_bytes
from mlflow_bench.workloads.moe_optimizer.config import Config

GIB = 2**30
# The interpreter and torch itself.
PROCESS_BYTES = GIB // 3
# The objects behind one matrix: its views, gradient and state. It counts when matrices are tiny and many.
MATRIX_BYTES = 3_000


def tensor_bytes(config: Config) -> int:
    """Weights, gradients and AdamW's two moments, and the temporaries of its step."""
    item = 4 if config.dtype == "float32" else 2
    sizes = [rows * columns * item for rows, columns in config.shapes]
    weights = sum(sizes) * config.experts * config.layers
    largest = max(sizes) * (config.experts if config.layout == "fused" else 1)
    return 4 * weights + {"foreach": weights, "loop": 3 * largest, "fused": 0}[config.adamw]


def refuse_what_cannot_fit(case: Case[Config]) -> None:
    resident = []
    for variant in case.variants:
        config = variant.config
        device = "cpu" if variant.device == "cpu" else variant.resolve_torch_device()
        host = PROCESS_BYTES + MATRIX_BYTES * len(config.shapes) * config.experts * config.layers
        what = f"{variant.name} with experts={config.experts} and layers={config.layers}"
        fix = "lower experts, layers or rank"
        if device.startswith("cuda"):
            import torch

            _require(what, tensor_bytes(config), torch.cuda.mem_get_info(device)[0], f"memory on {device}", fix)
        else:
            host += tensor_bytes(config)
        _require(what, host, free_host_bytes(), "memory", fix)
        if variant.schedule == "lockstep" or (variant.schedule == "auto" and device == "cpu"):
            resident.append(host)
    what = f"keeping all variants alive in lockstep with experts={config.experts}"
    _require(what, sum(resident), free_host_bytes(), "memory", f"use schedule=sequential, or {fix}")


def _require(what: str, needed: int, free: int, memory: str, fix: str) -> None:
    if needed > free:
        raise Refusal(f"{what} needs about {needed / GIB:,.1f} GiB of {memory}, and {free / GIB:,.1f} is free; {fix}")
