"""Before any trial: fetch, settle each `auto`, and refuse what cannot run."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from mlflow_bench import Case, Refusal, Variant
from mlflow_bench.workloads.pretrain.config import BUILT_IN_TEXT, SYNTHETIC, Config, Prepared
from mlflow_bench.workloads.pretrain.flops import flops_per_token
from mlflow_bench.workloads.pretrain.fused_loss import check_loss, choose_chunk_size
from mlflow_bench.workloads.pretrain.hardware import Hardware, choose_attention, choose_dtype, look_at
from mlflow_bench.workloads.pretrain.model import add_adapters, choose_parallel, layers, skeleton, text_parameters
from mlflow_bench.workloads.shared.models import ModelFiles, fetch_model
from mlflow_bench.workloads.shared.text import check_token_ids, pack_tokens

_GIB = 2**30
_fetch = cache(fetch_model)


def prepare(case: Case[Config]) -> None:
    # Weights come last: a refusal should not wait for a download.
    settled = {variant: _settle(variant, case.folder) for variant in case.variants}
    for variant, prepared in settled.items():
        files = _files(variant.config, weights=variant.config.weights == "pretrained")
        variant.share(**asdict(replace(prepared, path=files.path)))
        variant.describe(model_revision=files.revision)
    _warn_of_unused(case)


def _warn_of_unused(case: Case[Config]) -> None:
    """A variant may ignore a parameter that another one uses."""
    configs = [each.config for each in case.variants]
    needs = {} if any(each.loss == "chunked" for each in configs) else {"chunk_size": "loss=chunked"}
    if not any(each.lora for each in configs):
        needs |= dict.fromkeys(("lora_rank", "lora_alpha", "lora_layers", "lora_modules"), "lora=true")
    for variant in case.variants:
        for name, needed in needs.items():
            if getattr(variant.config, name) != getattr(Config(), name):
                variant.warn(f"{name} has no effect without {needed}")


def _files(config: Config, *, weights: bool) -> ModelFiles:
    return _fetch(config.model, revision=config.revision, cache_dir=config.cache_dir, weights=weights)


def _settle(variant: Variant[Config], folder: Path) -> Prepared:
    config = variant.config
    parallel = choose_parallel(config.parallel, variant.world_size)
    files = _files(config, weights=False)
    if files.config.get("quantization_config") and config.weights == "pretrained":
        raise Refusal(f"the weights of {config.model} are quantized and cannot be trained; use weights=random")
    hardware = look_at(variant.resolve_torch_device())
    dtype = choose_dtype(config, hardware)
    compute_dtype = dtype if config.autocast == "off" else config.autocast
    check_loss(config.loss, hardware, compute_dtype)
    model = skeleton(config, files)
    if config.lora:
        variant.effective(**add_adapters(model, config))
    attention = choose_attention(config.attention, model, hardware, compute_dtype)
    if attention == "flex_attention" and config.seq_len < 128:
        variant.warn("under 128 tokens flex_attention uses its decoding kernel, which may not compile; raise seq_len")
    _check_model(variant, model, parallel)
    _check_memory(variant, model, hardware, dtype, parallel)

    vocab_size = model.config.get_text_config().vocab_size
    flops = flops_per_token(model, config.seq_len)
    if flops is None:
        variant.warn(f"there is no mfu: the config of {config.model} does not tell which weights a token uses")
    adamw = config.adamw if config.adamw != "auto" else "foreach" if hardware.is_card else "fused"
    variant.effective(attention=attention, dtype=dtype, parallel=parallel, adamw=adamw)
    chunk_size = choose_chunk_size(config, hardware)
    if config.loss == "chunked":
        variant.effective(chunk_size=chunk_size)
    return Prepared(
        path=files.path,
        attention=attention,
        dtype=dtype,
        parallel=parallel,
        adamw=adamw,
        exact=compute_dtype == "float32" and not config.tf32,
        flops_per_token=flops,
        peak_tflops=config.peak_tflops or (hardware.peak_tflops if compute_dtype != "float32" else None),
        vocab_size=vocab_size,
        chunk_size=chunk_size,
        tokens_path=_pack_text(variant, files, folder, vocab_size),
    )


def _check_model(variant: Variant[Config], model: Any, parallel: str) -> None:
    config, kind = variant.config, type(model).__name__
    if config.gradient_checkpointing and not model.supports_gradient_checkpointing:
        raise Refusal(f"{kind} does not support gradient checkpointing; leave it out")
    if parallel == "fsdp" and not layers(model):
        raise Refusal(f"{kind} does not name its layers (_no_split_modules), which FSDP shards; use parallel=ddp")
    settings = model.config.get_text_config()
    positions = getattr(settings, "max_position_embeddings", None) or 0
    if 0 < positions < config.seq_len:
        too_long = f"seq_len={config.seq_len} is beyond the {positions} positions of {config.model}"
        if not (getattr(settings, "rope_parameters", None) or getattr(settings, "rope_theta", None)):
            raise Refusal(f"{too_long}; lower it")
        variant.warn(f"{too_long}: the times hold, but the loss says little")


def _check_memory(variant: Variant[Config], model: Any, hardware: Hardware, dtype: str, parallel: str) -> None:
    """A lower bound, without activations. On a CPU, running out would mean swapping or a kill."""
    count = sum(each.numel() * (4 if each.requires_grad else 1) for each in text_parameters(model).values())
    needed: float = count * (4 if dtype == "float32" else 2)
    needed /= variant.world_size if parallel == "fsdp" else 1
    needed *= 1 if hardware.is_card else variant.nproc
    if needed > hardware.memory_bytes:
        raise Refusal(
            f"{variant.config.model} needs {needed / _GIB:.1f} GiB for {dtype} weights, gradients and AdamW state, "
            f"and the {hardware.name} has {hardware.memory_bytes / _GIB:.1f} GiB; "
            "choose a smaller model, lora=true, or parallel=fsdp over more GPUs"
        )


def _pack_text(variant: Variant[Config], files: ModelFiles, folder: Path, vocab_size: int) -> str | None:
    config = variant.config
    if config.dataset.lower() == SYNTHETIC:
        return None
    packed = pack_tokens(
        None if config.dataset.lower() == BUILT_IN_TEXT else config.dataset,
        files.path,
        rows=(variant.n_warmup + variant.n_steps) * variant.world_size * config.grad_accum * config.batch_size,
        length=config.seq_len,
        folder=folder,
        split=config.split,
        column=config.text_column,
        name=config.dataset_config,
        warn=variant.warn,
        trust_remote_code=config.trust_remote_code,
    )
    check_token_ids(packed.path, vocab_size, config.model)
    variant.describe(data_digest=packed.digest, data_source=config.dataset)
    return packed.path
