"""The losses that are compared, one training step, and what would stop one."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
from mlx_lm.tuner.trainer import default_loss, grad_checkpoint

from mlflow_bench import Refusal
from mlflow_bench.workloads.mlx_cce.cce import Head, cut_cross_entropy, pick_block_size, pick_chunk_size
from mlflow_bench.workloads.mlx_cce.config import NO_FAST_KERNEL, Config
from mlflow_bench.workloads.mlx_cce.head import check_loss, split_model
from mlflow_bench.workloads.mlx_cce.model import load_for_training
from mlflow_bench.workloads.shared.text import check_token_ids

Loss = Callable[[mx.array], mx.array]
# Every chunk adds some twenty operations to the step's graph.
MAX_CHUNKS = 2048


def make_loss(
    model: nn.Module, config: Config, sample: mx.array, *, check: bool = True
) -> tuple[Loss, dict[str, object]]:
    """The loss of a batch of `seq_len + 1` tokens a row, and the settings that took effect.

    With `check`, any loss but the stock one is first checked against the model on the batch `sample`.
    """
    if config.loss == "stock":
        return lambda batch: default_loss(model, batch, mx.array([[1, config.seq_len]] * len(batch)))[0], {}

    split = split_model(model)
    effective: dict[str, object] = {"head": split.describe()}
    head_loss: Callable[..., mx.array] = fast_cross_entropy
    if config.loss == "cce":
        sizes = _cce_sizes(config, split.head(), split.hidden(sample[:1, :-1]).shape[-1])
        head_loss = partial(cut_cross_entropy, **sizes)
        effective |= sizes
    if check:
        # Its few tokens must make several blocks too.
        check_loss(split, partial(head_loss, block_size=8) if "block_size" in effective else head_loss, sample)
    return lambda batch: head_loss(split.hidden(batch[:, :-1]), split.head(), batch[:, 1:]), effective


def _cce_sizes(config: Config, head: Head, hidden_size: int) -> dict[str, Any]:
    """On a GPU, `chunk_size` is the width of a tile that has as many logits as a block."""
    tokens = config.batch_size * config.seq_len
    if mx.default_device().type == mx.gpu:
        block_size = pick_block_size(tokens, head, config.chunk_size)
        return {"block_size": block_size, "chunk_size": -(-block_size * head.vocab_size // tokens)}
    picked = pick_chunk_size(tokens, head.vocab_size, hidden_size)
    return {"chunk_size": min(config.chunk_size, head.vocab_size) or picked}


def has_fast_kernel() -> bool:
    return hasattr(mx.fast, "cce_loss")


def fast_cross_entropy(hidden: mx.array, head: Head, labels: mx.array) -> mx.array:
    """`mx.fast.cce_loss`, for batches in which every label counts."""
    if not has_fast_kernel():
        raise Refusal(NO_FAST_KERNEL)
    if head.bias is not None or (head.quantization and head.quantization["mode"] != "affine"):
        raise Refusal("mx.fast.cce_loss takes no head bias, and only affine quantization; use variants=baseline,cce")
    weight, options = head.weight, {"logit_softcap": head.softcap or 0.0}
    if head.quantization:
        options |= {name: getattr(head, name).astype(hidden.dtype) for name in ("scales", "biases")}
        options |= {name: head.quantization[name] for name in ("group_size", "bits")}
    else:
        weight = weight.astype(hidden.dtype)
    hidden = hidden if head.scale == 1 else hidden * head.scale
    losses = mx.fast.cce_loss(hidden.reshape(-1, hidden.shape[-1]), weight, labels.reshape(-1), **options)
    return losses.astype(mx.float32).mean()


def require_compile() -> None:
    """Where mx.compile cannot work it silently runs the function as it is, each time."""
    calls: list[None] = []

    @mx.compile
    def probe(x: mx.array) -> mx.array:
        calls.append(None)
        return x + 1

    probe(mx.array(0.0))
    probe(mx.array(1.0))
    if len(calls) > 1:
        raise Refusal(
            "mx.compile does nothing here; install g++ (it builds the CPU's kernels) and unset MLX_DISABLE_COMPILE, "
            "or use compile=false"
        )


class TrainingStep:
    """Forward, backward and Adafactor's update. Calling it waits for all three, and returns the loss.

    Attributes:
        traces: How often the step's Python has run: once, if it is compiled.
        build_s, run_s: For each call, the time to build the graph and the time to evaluate it.
    """

    def __init__(self, model: nn.Module, loss: Loss, config: Config) -> None:
        if config.gradient_checkpointing:
            # This patches the layer's class, and a model may have several.
            for layer in {type(layer): layer for layer in model.layers}.values():
                grad_checkpoint(layer)
        # With either of these on, Adafactor sets a learning rate of its own.
        optimizer = mlx.optimizers.Adafactor(config.learning_rate, relative_step=False, scale_parameter=False)
        # State that first appeared during a step would have the next one compiled again.
        optimizer.init(model.trainable_parameters())
        loss_and_gradients = nn.value_and_grad(model, loss)

        def step(batch: mx.array) -> mx.array:
            self.traces += 1
            value, gradients = loss_and_gradients(batch)
            optimizer.update(model, gradients)
            return value

        self.traces = 0
        self.build_s: list[float] = []
        self.run_s: list[float] = []
        self._state = [model.state, optimizer.state, mx.random.state]
        self._step = mx.compile(step, inputs=self._state, outputs=self._state) if config.compile else step
        mx.eval(self._state)

    def __call__(self, batch: mx.array) -> mx.array:
        start_s = time.perf_counter()
        loss = self._step(batch)
        built_s = time.perf_counter()
        mx.eval(loss, self._state)
        self.build_s.append(built_s - start_s)
        self.run_s.append(time.perf_counter() - built_s)
        return loss

    @property
    def compile_s(self) -> float:
        """Tracing, plus building the kernels. MLX builds them as the first step runs, so that part is its excess."""
        return self.build_s[0] + max(0.0, self.run_s[0] - statistics.median(self.run_s[1:]))


def preflight(model_path: str, tokens_path: str, config: Config, device: str) -> None:
    """Refuse what would stop a trial, before the first one. No weight is read, so it is quick for any model."""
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
