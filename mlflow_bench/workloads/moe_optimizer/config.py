"""The workload's parameters, and the sizes that follow from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mlflow_bench import Gpu, GpuDefaults, Refusal, param
from mlflow_bench.workloads.shared.parameters import is_on


@dataclass(frozen=True)
class Config:
    layout: Literal["fragmented", "fused"] = param(
        "fragmented", "fragmented has separate tensors for each expert; fused stacks all experts of a layer"
    )
    experts: int = param(8, "experts in a layer", minimum=1)
    adamw: Literal["foreach", "loop", "fused"] = param(
        "loop", "AdamW's implementation; loop is foreach=False, torch's default on a CPU"
    )
    layers: int = param(2, "MoE layers", minimum=1)
    hidden: int = param(7168, "the model's hidden size", minimum=1)
    intermediate: int = param(2048, "an expert's intermediate size", minimum=1)
    rank: int = param(8, "the LoRA rank", minimum=1)
    dtype: Literal["bfloat16", "float32"] = param(
        "bfloat16", "the dtype of the weights, the gradients and AdamW's state"
    )
    keep_freed_memory: bool | None = param(
        None, "stop malloc from returning freed memory to the kernel; by default true on a CPU with glibc"
    )

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """LoRA's A and B for one expert's gate, up and down projections."""
        widen = [(self.rank, self.hidden), (self.intermediate, self.rank)]
        return [*widen, *widen, (self.rank, self.intermediate), (self.hidden, self.rank)]


def translate(options: dict[str, str]) -> dict[str, str]:
    """`foreach=true|false`, or both with a comma, picks `adamw`."""
    if "foreach" not in options:
        return options
    options = dict(options)
    given = options.pop("foreach")
    if "adamw" in options:
        raise Refusal("foreach and adamw both choose AdamW's implementation; give only one of them")
    chosen = [is_on("foreach", word, "; for torch's fused AdamW use adamw=fused") for word in given.split(",")]
    return options | {"adamw": ",".join("foreach" if each else "loop" for each in chosen)}


def _for_gpu(gpu: Gpu) -> dict[str, int]:
    """One case: with a sensor, each trial also loops three windows for energy."""
    return {"experts": 64, "steps": 30} | ({} if gpu.kind == "mps" else {"energy_window": 2})


GPU_DEFAULTS = GpuDefaults(_for_gpu, unless=("layers", "hidden", "intermediate", "rank"))
