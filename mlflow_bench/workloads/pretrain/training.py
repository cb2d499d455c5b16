"""The parts of a training step: its batch, its passes, and compiling them outside the clock."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mlflow_bench import Refusal, Trial
from mlflow_bench.workloads.pretrain.config import Config

Stage = Callable[[str], AbstractContextManager[object]]
# torch starts at 65536 and skips updates until it has come down, which can outlast a benchmark.
FIRST_LOSS_SCALE = 256.0


def no_stage(name: str) -> AbstractContextManager[object]:
    return nullcontext()


def mixed_precision(config: Config, device: Any) -> AbstractContextManager[object]:
    import torch

    return nullcontext() if config.autocast == "off" else torch.autocast(device.type, getattr(torch, config.autocast))


class Training:
    """A `batch` has the shape (grad_accum, batch_size, seq_len)."""

    def __init__(self, config: Config, model: Any, device: Any, adamw: str) -> None:
        import torch

        self.model = model
        mode = {"fused": True} if adamw == "fused" else {"foreach": adamw == "foreach"}
        trained = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=config.learning_rate, **mode)
        self.scaler = torch.amp.GradScaler(device.type, FIRST_LOSS_SCALE, enabled=config.autocast == "float16")
        self._autocast = mixed_precision(config, device)

    def step(self, batch: Any, stage: Stage = no_stage) -> Any:
        """Returns the mean loss as a tensor, since reading it would wait for the device."""
        loss = self.accumulate(batch, stage)
        with stage("optimizer"):
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss

    def accumulate(self, batch: Any, stage: Stage = no_stage) -> Any:
        total = 0.0
        for position, input_ids in enumerate(batch, start=1):
            # DDP averages the gradients over the ranks once, in the last pass.
            waits = position < len(batch) and hasattr(self.model, "no_sync")
            with self.model.no_sync() if waits else nullcontext():
                with stage("forward"):
                    loss = self._loss(input_ids) / len(batch)
                with stage("backward"):
                    self.scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def forward_only(self, batch: Any) -> None:
        """Records the graph as in a step, and drops it."""
        self.optimizer.zero_grad()
        for input_ids in batch:
            self._loss(input_ids)

    def forward_and_backward(self, batch: Any) -> None:
        self.optimizer.zero_grad()
        self.accumulate(batch)

    def update_only(self) -> None:
        """Keeps the gradients, so that it can be repeated. At a scale of 1, unscaling leaves them as they are."""
        self.scaler.step(self.optimizer)
        self.scaler.update(1.0)

    def _loss(self, input_ids: Any) -> Any:
        with self._autocast:
            return self.model(input_ids=input_ids, labels=input_ids).loss


class Batches:
    """A step's global batch depends on its size alone, not on how ranks and accumulation divide it."""

    def __init__(self, config: Config, *, tokens_path: str | None, vocab_size: int, seed: int, ranks: int) -> None:
        import numpy as np

        self._shape = (ranks, config.grad_accum, config.batch_size, config.seq_len)
        self._text = np.load(tokens_path, mmap_mode="r").reshape(-1, *self._shape) if tokens_path else None
        self._vocab_size = vocab_size
        self._seed = seed

    def get(self, index: int, rank: int) -> Any:
        """Token ids of shape (grad_accum, batch_size, seq_len)."""
        import numpy as np
        import torch

        if self._text is not None:
            tokens = self._text[index]
        else:
            tokens = np.random.default_rng([abs(self._seed), index]).integers(self._vocab_size, size=self._shape)
        return torch.from_numpy(tokens[rank].astype(np.int64))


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
