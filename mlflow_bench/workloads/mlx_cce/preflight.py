"""What would stop a trial, found before the first one. No weight is read, so it is quick for any model."""

from __future__ import annotations

import mlx.core as mx
import numpy as np

from mlflow_bench import Refusal
from mlflow_bench.workloads.mlx_cce.config import Config
from mlflow_bench.workloads.mlx_cce.head import split_model
from mlflow_bench.workloads.mlx_cce.model import load_for_training
from mlflow_bench.workloads.mlx_cce.training import require_compile

# Every chunk adds some twenty operations to the step's graph.
MAX_CHUNKS = 2048


def preflight(model_path: str, tokens_path: str, config: Config, device: str) -> None:
    has_gpu = mx.metal.is_available() or mx.cuda.is_available()
    if device not in ("auto", "cpu") and not has_gpu:
        raise Refusal(f"device={device}, but this build of MLX finds no GPU here; use device=cpu or auto")
    on_gpu = has_gpu and device != "cpu"
    with mx.stream(mx.gpu if on_gpu else mx.cpu):
        if config.compile:
            require_compile()
        model, _ = load_for_training(model_path, config, on_gpu=on_gpu)
        # MLX checks no index: past the end of a table it reads whatever memory is there.
        vocab_size, highest = model(mx.zeros((1, 2), mx.int32)).shape[-1], np.load(tokens_path, mmap_mode="r").max()
        if highest >= vocab_size:
            raise Refusal(
                f"the tokenizer of {config.model} gives token {highest}, and the model has only {vocab_size}; "
                "put the model's own tokenizer beside it"
            )
        if config.loss == "cce" and 0 < config.chunk_size * MAX_CHUNKS < vocab_size:
            raise Refusal(
                f"chunk_size={config.chunk_size} cuts a vocabulary of {vocab_size:,} into more than {MAX_CHUNKS} "
                f"chunks; use {-(-vocab_size // MAX_CHUNKS)} or more, or 0 to have it picked"
            )
        if config.loss != "stock":
            split_model(model)
