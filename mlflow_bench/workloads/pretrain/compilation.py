"""Keeping torch.compile's own time out of the steps, and noticing when that failed."""

from __future__ import annotations

import time
from collections.abc import Callable

from mlflow_bench import Refusal, Trial


def graph_count() -> int:
    """Graphs compiled in this process so far, whoever asked: flex_attention compiles by itself."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def compile_now(trial: Trial, first_pass: Callable[[], object]) -> None:
    """Run the pass that compiles. Its time with torch's disk cache warm is another quantity, under another key."""
    from torch._dynamo.utils import counters

    before, start_s = graph_count(), time.perf_counter()
    first_pass()
    elapsed_s = time.perf_counter() - start_s
    if graph_count() == before:
        raise Refusal("compile=true, but torch compiled nothing; unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
    # Equal subgraphs hit the cache within one cold compile, so hits alone do not tell.
    cached = counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]
    trial.record(**{"compile_cached_s" if cached else "compile_s": elapsed_s})
