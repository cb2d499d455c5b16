"""Loading a checkpoint with mlx-lm, and making it ready for fine-tuning."""

from __future__ import annotations

import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlflow_bench import Refusal
from mlflow_bench.workloads.mlx_cce.config import Config
from mlflow_bench.workloads.shared.mlx_loading import (
    FULLY_QUANTIZED,
    LOAD_ERRORS,
    known_difference,
    load_mlx_model,
    quantized_share,
)
from mlflow_bench.workloads.shared.mlx_runtime import cast_weights, main_dtype
from mlflow_bench.workloads.shared.parameters import choose_lora_modules

_ADAPTABLE = (nn.Linear, nn.QuantizedLinear, SwitchLinear, QuantizedSwitchLinear)


def load_for_training(path: str, config: Config, *, on_gpu: bool) -> tuple[nn.Module, dict[str, object]]:
    """The model, with no weight read yet, and the settings that took effect."""
    try:
        model, settings = load_mlx_model(path, random=config.weights == "random")
    except LOAD_ERRORS as error:
        reason = " ".join(str(error).split())[:300]
        raise Refusal(f"mlx-lm cannot load {config.model}: {reason}; choose a text model that it supports") from None
    if difference := known_difference(model, settings, config.seq_len):
        raise Refusal(f"mlx-lm cannot run {config.model} as it was trained: {difference}")

    # On the CPU, only float32 products go through a BLAS.
    dtype = config.dtype if config.dtype != "auto" else "checkpoint" if on_gpu else "float32"
    if dtype != "checkpoint":
        cast_weights(model, dtype)
    bits = sorted({module.bits for module in model.modules() if hasattr(module, "bits")})
    quantization = ", ".join(f"{each}-bit" for each in bits) or "none"
    if bits and (share := quantized_share(model)) < FULLY_QUANTIZED:
        quantization = f"{share:.0%} of the weights in {quantization}"
    effective: dict[str, object] = {"dtype": main_dtype(model), "quantization": quantization}

    if config.lora:
        effective |= add_adapters(model, config)
    elif bits:
        raise Refusal(f"{config.model} is quantized, and such weights cannot be trained; use lora=true")
    elif effective["dtype"] == "float16":
        raise Refusal("Adafactor's statistics underflow in float16; with lora=false use dtype=bfloat16 or float32")
    model.train()
    return model, effective


def count_trainable(model: nn.Module) -> int:
    return sum(array.size for _, array in tree_flatten(model.trainable_parameters()))


def add_adapters(model: nn.Module, config: Config) -> dict[str, object]:
    layers = model.layers[-config.lora_layers :]
    keys = {
        key
        for layer in layers
        for key, module in layer.named_modules()
        if isinstance(module, _ADAPTABLE) or hasattr(module, "to_lora")
    }
    names = choose_lora_modules(config, {key.rpartition(".")[2] for key in keys})
    keys = {key for key in keys if key.rpartition(".")[2] in names}
    model.freeze()
    settings = {"rank": config.lora_rank, "scale": config.lora_alpha / config.lora_rank, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, len(layers), settings)
    if not count_trainable(model):
        raise Refusal(f"the layers of {config.model} have nothing that LoRA can adapt; use lora=false")
    return {"lora_layers": len(layers), "lora_modules": ",".join(sorted(names))}
