"""What would stop a trial, found before the first one. No weight is read, so it is quick for any model."""

from __future__ import annotations

import mlx.core as mx

from mlflow_bench import Refusal
from mlflow_bench.workloads.mlx_cce.config import Config
from mlflow_bench.workloads.mlx_cce.head import split_model
from mlflow_bench.workloads.mlx_cce.model import load_for_training
from mlflow_bench.workloads.mlx_cce.training import require_compile
from mlflow_bench.workloads.shared.text import check_token_ids

# Every chunk adds some twenty operations to the step's graph.
MAX_CHUNKS = 2048


def preflight(model_path: str, tokens_path: str, config: Config, device: str) -> None:
    has_gpu = mx.metal.is_available() or mx.cuda.is_available()
    if device not in ("auto", "cpu") and not has_gpu:
        raise Refusal(f"device={device}, but this build of MLX finds no GPU here; use device=cpu or auto")
    on_gpu = has_gpu and device != "cpu"
    if config.queue_mb and not (on_gpu and mx.cuda.is_available()):
        raise Refusal("queue_mb is for MLX on an NVIDIA card; leave it out, or on a Mac set MLX_MAX_MB_PER_BUFFER")
    with mx.stream(mx.gpu if on_gpu else mx.cpu):
        if config.compile:
            require_compile()
        model, _ = load_for_training(model_path, config, on_gpu=on_gpu)
        vocab_size = model(mx.zeros((1, 2), mx.int32)).shape[-1]
        check_token_ids(tokens_path, vocab_size, config.model)
        if config.loss == "cce" and 0 < config.chunk_size * MAX_CHUNKS < vocab_size:
            raise Refusal(
                f"chunk_size={config.chunk_size} cuts a vocabulary of {vocab_size:,} into more than {MAX_CHUNKS} "
                f"chunks; use {-(-vocab_size // MAX_CHUNKS)} or more, or 0 to have it picked"
            )
        if config.loss != "stock":
            split_model(model)
