"""LLM benchmarks as MLflow Projects. The names here are the public API, and nothing else is.

They are imported on first use, so that a worker loads only the standard library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlflow_bench.api import BenchmarkResult, ComparisonResult, compare, run
    from mlflow_bench.errors import Refusal
    from mlflow_bench.inline.callback import BenchCallback as BenchCallback
    from mlflow_bench.inline.session import track
    from mlflow_bench.probes.cards import nvidia_cards
    from mlflow_bench.programs import ProgramError
    from mlflow_bench.record.metrics import Metric
    from mlflow_bench.record.tool_results import read_tool_results
    from mlflow_bench.worker.definition import Asked, Workload, param, workload
    from mlflow_bench.worker.gpu_defaults import Gpu, GpuDefaults
    from mlflow_bench.worker.host_memory import free_host_bytes
    from mlflow_bench.worker.overlap import Call, Finished, Load, Outcome
    from mlflow_bench.worker.recorder import Case, Variant
    from mlflow_bench.worker.step import Step
    from mlflow_bench.worker.trial import Trial

__version__ = "0.2.0"
# BenchCallback is public too. It needs transformers, which `import *` and `help` must not.
__all__ = [
    "Asked",
    "BenchmarkResult",
    "Call",
    "Case",
    "ComparisonResult",
    "Finished",
    "Gpu",
    "GpuDefaults",
    "Load",
    "Metric",
    "Outcome",
    "ProgramError",
    "Refusal",
    "Step",
    "Trial",
    "Variant",
    "Workload",
    "compare",
    "free_host_bytes",
    "nvidia_cards",
    "param",
    "read_tool_results",
    "run",
    "track",
    "workload",
]

_MODULES = {
    "Asked": "worker.definition",
    "BenchCallback": "inline.callback",
    "BenchmarkResult": "api",
    "Call": "worker.overlap",
    "Case": "worker.recorder",
    "ComparisonResult": "api",
    "Finished": "worker.overlap",
    "Gpu": "worker.gpu_defaults",
    "GpuDefaults": "worker.gpu_defaults",
    "Load": "worker.overlap",
    "Metric": "record.metrics",
    "Outcome": "worker.overlap",
    "ProgramError": "programs",
    "Refusal": "errors",
    "Step": "worker.step",
    "Trial": "worker.trial",
    "Variant": "worker.recorder",
    "Workload": "worker.definition",
    "compare": "api",
    "free_host_bytes": "worker.host_memory",
    "nvidia_cards": "probes.cards",
    "param": "worker.definition",
    "read_tool_results": "record.tool_results",
    "run": "api",
    "track": "inline.session",
    "workload": "worker.definition",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
