"""mlx-lm's models, caches and sampling filters, in a loop shaped like its `generate_step` but over a batch."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal, Trial, Variant
from mlflow_bench.workloads.generate import checkpoint
from mlflow_bench.workloads.generate.config import Config
from mlflow_bench.workloads.generate.engines import Arrived, Sampling, Unsupported, require
from mlflow_bench.workloads.generate.prompts import Batch
from mlflow_bench.workloads.shared.mlx_loading import (
    FULLY_QUANTIZED,
    LOAD_ERRORS,
    known_difference,
    load_mlx_model,
    quantized_share,
)
from mlflow_bench.workloads.shared.mlx_runtime import cast_weights, import_mlx_lm, main_dtype, start_mlx
from mlflow_bench.workloads.shared.models import ModelFiles, explain

GROUP_SIZE = 64
_BITS = {"int4": 4, "int8": 8}
# mlx-lm's own default.
_PREFILL_CHUNK = 2048
# Well above what 16-bit kernels of two batch sizes differ by. Padding that gets in changes most of a state.
_STATE_TOLERANCE = 0.05


def check_machine(variant: Variant[Config]) -> None:
    for module in ("mlx", "mlx_lm"):
        require(module, "run `pip install 'mlflow-bench[mlx-cce]'`")
    try:
        import mlx.core as mx
    except ImportError as error:
        raise Refusal(f"MLX cannot start ({error}); on Linux, run `pip install 'mlx[cpu]'`") from None

    has = {"mps": mx.metal.is_available(), "cuda": mx.cuda.is_available()}
    kind = variant.device.partition(":")[0]
    if kind == "cpu" or has.get(kind, any(has.values())):
        return
    if kind != "auto":
        raise Refusal(f"device={variant.device}, but this build of MLX finds no such device; use --mlx.device cpu")
    if not variant.named and importlib.util.find_spec("torch") and variant.resolve_torch_device() != "cpu":
        raise Refusal("this build of MLX has no GPU, and the other engines have; name it in variants to run it anyway")


def prepare(variant: Variant[Config], model: ModelFiles, longest_prompt: int, cache: Path) -> None:
    from mlx_lm.models.cache import make_prompt_cache

    config = variant.config
    try:
        network, settings = _load_lazily(config, model)
    except LOAD_ERRORS as error:
        raise Unsupported(f"mlx-lm cannot load {config.model}: {explain(error)}") from None
    if difference := known_difference(network, settings, longest_prompt + config.new_tokens - 1):
        raise Unsupported(f"mlx-lm cannot run {config.model} as it was trained: {difference}")
    if config.batch_size > 1 and not all(hasattr(layer, "merge") for layer in make_prompt_cache(network)):
        raise Unsupported(f"mlx-lm cannot batch {config.model}; use batch_size=1")


@contextmanager
def start(config: Config, trial: Trial, model: ModelFiles) -> Iterator[MlxEngine]:
    # torch keeps float32 products exact, so TF32 here would pass for a faster engine.
    on_gpu = start_mlx(trial, tf32=False)
    dtype = checkpoint.choose_dtype(config, model, on_gpu=on_gpu)
    import_mlx_lm()

    import mlx.core as mx
    from mlx_lm.generate import wired_limit
    from mlx_lm.utils import get_total_parameters

    with trial.timed("load"):
        network, settings = _load_lazily(config, model)
        # Many quantized checkpoints hold float16 scales under the config.json of a bfloat16 original.
        if on_gpu and not config.asked_dtype and (quantized_share(network) or main_dtype(network) == dtype):
            dtype = main_dtype(network)
        else:
            cast_weights(network, dtype)
        if config.quantization:
            _quantize(config, trial, network, settings)
        mx.eval(network.parameters())
    mx.clear_cache()
    trial.record(parameters=get_total_parameters(network))
    trial.effective(dtype=dtype)
    # Only a file has prompts of several lengths.
    pads = not (config.batch_size > 1 and config.prompt_file and takes_in_padding(network))
    if not pads:
        trial.warn(
            f"mlx-lm lets padding into the recurrent state of {config.model}, so prompts of unlike lengths are "
            "prefilled one at a time, which lengthens ttft_ms"
        )
    with wired_limit(network):
        yield MlxEngine(network, queue_ahead=on_gpu, pads=pads)


def _load_lazily(config: Config, model: ModelFiles) -> tuple[Any, dict[str, Any]]:
    return load_mlx_model(model.path, random=config.weights == "random", trust_remote_code=config.trust_remote_code)


def _quantize(config: Config, trial: Trial, network: Any, settings: dict[str, Any]) -> None:
    from mlx_lm.utils import quantize_model

    quantize_model(network, settings, GROUP_SIZE, _BITS[config.quantize])
    share = quantized_share(network)
    partly = (
        f"quantize={config.quantize} reaches only {share:.0%} of the weights of {config.model}, "
        f"as MLX needs a width that {GROUP_SIZE} divides"
    )
    if share < 0.5:
        raise Refusal(f"{partly}; remove quantize")
    if share < FULLY_QUANTIZED:
        trial.doubt(partly)


class MlxEngine:
    """`queue_ahead` queues a position before the last is read, as mlx-lm does, so that a GPU never waits for Python.

    On the CPU, queueing blocks until most of the work is done: it gains nothing, and tokens would be seen late.
    `pads` is whether prompts of unlike lengths may be padded and prefilled together.
    """

    def __init__(self, network: Any, *, queue_ahead: bool, pads: bool = True) -> None:
        self.pads = pads
        self._network = network
        self._queue_ahead = queue_ahead

    def generate(self, prompts: Batch, new_tokens: int, sampling: Sampling, arrived: Arrived) -> None:
        import mlx.core as mx

        rows = [prompt[:-1] for prompt in prompts]
        if self.pads or len(set(map(len, rows))) == 1:
            cache = _prefill(self._network, rows)
        else:
            alone = [_prefill(self._network, [row]) for row in rows]
            cache = [layers[0].merge(layers) for layers in zip(*alone, strict=True)]

        def after(tokens: Any) -> Any:
            return sample(self._network(tokens[:, None], cache=cache)[:, -1], sampling)

        first = after(mx.array([prompt[-1] for prompt in prompts]))
        arrived(first.tolist())
        if new_tokens == 1:
            return
        tokens = after(first)
        for _ in range(new_tokens - 2):
            mx.async_eval(tokens)
            following = after(tokens)
            if self._queue_ahead:
                mx.async_eval(following)
            arrived(tokens.tolist())
            tokens = following
        arrived(tokens.tolist())

    def logits(self, tokens: list[int]) -> Any:
        import mlx.core as mx
        import numpy as np
        from mlx_lm.models.cache import make_prompt_cache

        mx.clear_cache()
        logits = self._network(mx.array([tokens]), cache=make_prompt_cache(self._network))[0].astype(mx.float32)
        mx.eval(logits)
        return np.asarray(logits)


def _prefill(network: Any, rows: Batch) -> list[Any]:
    """Only the cache is evaluated, so no logits are computed for these tokens."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache

    cache = make_prompt_cache(network)
    lengths = [len(row) for row in rows]
    padding = [max(lengths) - length for length in lengths]
    if len(rows) > 1:
        cache = [layer.merge([layer] * len(rows)) for layer in cache]
    if any(padding):
        for layer in cache:
            layer.prepare(lengths=lengths, right_padding=padding)
    ids = mx.array([row + [0] * count for row, count in zip(rows, padding, strict=True)])
    for start in range(0, max(lengths), _PREFILL_CHUNK):
        network(ids[:, start : start + _PREFILL_CHUNK], cache=cache)
        mx.eval([layer.state for layer in cache])
        mx.clear_cache()
    if any(padding):
        for layer in cache:
            layer.finalize()
    return cache


def takes_in_padding(network: Any) -> bool:
    """Whether a short row, padded in a batch, leaves the first recurrent layer in another state than it does alone."""
    import mlx.core as mx
    from mlx_lm.models.cache import ArraysCache, make_prompt_cache

    def recurrent(cache: list[Any]) -> list[Any]:
        parts = (part for layer in cache for part in getattr(layer, "caches", [layer]))
        return [part for part in parts if isinstance(part, ArraysCache)]

    if not recurrent(make_prompt_cache(network)):
        return False
    short, long = list(range(10, 14)), list(range(20, 36))
    alone, padded = (recurrent(_prefill(network, rows))[0].cache for rows in ([short], [short, long]))
    pairs = [(a[0].astype(mx.float32), b[0]) for a, b in zip(alone, padded, strict=True) if a is not None]
    return any((mx.abs(a - b).max() > _STATE_TOLERANCE * mx.abs(a).max()).item() for a, b in pairs)


def sample(logits: Any, sampling: Sampling) -> Any:
    """mlx-lm's `make_sampler` filters in the opposite order to the other engines, which keeps other tokens."""
    import mlx.core as mx
    from mlx_lm.sample_utils import apply_top_k, apply_top_p

    if sampling.greedy:
        return mx.argmax(logits, axis=-1)
    logits = logits.astype(mx.float32) / sampling.temperature
    if sampling.top_k:
        logits = apply_top_k(logits, sampling.top_k)
    if sampling.top_p < 1:
        logits = apply_top_p(logits - mx.logsumexp(logits, axis=-1, keepdims=True), sampling.top_p)
    return mx.random.categorical(logits)
