"""Refusing a case that cannot fit in memory, and keeping freed memory in the process."""

from __future__ import annotations

import ctypes
import platform

from mlflow_bench import Case, Refusal, free_host_bytes
from mlflow_bench.workloads.moe_optimizer.config import Config

GIB = 2**30
# The interpreter and torch itself.
PROCESS_BYTES = GIB // 3
# The objects behind one matrix: its views, gradient and state. It counts when matrices are tiny and many.
MATRIX_BYTES = 3_000
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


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


def keep_freed_memory(wanted: bool | None, on_cpu: bool) -> bool:
    """Keep freed memory, and return whether that is in effect. None asks for it wherever it applies.

    glibc hands AdamW's large temporaries back to the kernel or not, depending on what else is on the heap. When it
    does, each step pays for their page faults, which can outweigh the layout. A GPU's allocator keeps them too.
    """
    applies = on_cpu and platform.libc_ver()[0] == "glibc"
    if wanted is False or (wanted is None and not applies):
        return False
    libc = ctypes.CDLL(None)
    if applies and libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1):
        return True
    raise Refusal("keep_freed_memory needs the CPU and glibc's malloc; set it to false")
