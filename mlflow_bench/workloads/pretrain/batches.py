"""One rank's part of each step's global batch."""

from __future__ import annotations

from typing import Any

from mlflow_bench.workloads.pretrain.config import Config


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
