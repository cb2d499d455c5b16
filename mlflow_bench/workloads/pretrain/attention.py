"""Which attention implementations can train this model on this device."""

from __future__ import annotations

from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.pretrain.hardware import Hardware

_MODEL_FLAGS = {
    "sdpa": "_supports_sdpa",
    "flex_attention": "_supports_flex_attn",
    "flash_attention_2": "_supports_flash_attn",
    "flash_attention_3": "_supports_flash_attn",
}
_INSTALL = {
    "flash_attention_2": "pip install flash-attn --no-build-isolation",
    "flash_attention_3": "build it from the hopper folder of the flash-attention repository",
}


def choose_attention(wanted: str, model: Any, hardware: Hardware, compute_dtype: str) -> str:
    if wanted != "auto":
        if problem := _problem(wanted, model, hardware, compute_dtype):
            raise Refusal(f"attention={wanted} cannot run here: {problem}")
        return wanted
    # Version 3 runs on Ampere too, but is only the faster one on Hopper.
    best_first = ["flash_attention_3"] * (hardware.major == 9) + ["flash_attention_2", "sdpa", "eager"]
    return next(name for name in best_first if not _problem(name, model, hardware, compute_dtype))


def is_installed(name: str) -> bool:
    from transformers import utils

    return getattr(utils, f"is_flash_attn_{name[-1]}_available")()


def _problem(name: str, model: Any, hardware: Hardware, compute_dtype: str) -> str | None:
    if name == "eager":
        return None
    if name == "flex_attention" and not hardware.is_card:
        return f"torch has no backward pass for it on the {hardware.name}; use sdpa or eager"
    unsupported = not getattr(model, _MODEL_FLAGS[name], False)
    if name in _INSTALL:
        if name == "flash_attention_2" and not hardware.has_bfloat16_units:
            return f"it needs an NVIDIA GPU (Ampere or newer) or an AMD one, and this is the {hardware.name}; use sdpa"
        if name == "flash_attention_3" and hardware.major not in (8, 9):
            return f"it needs an NVIDIA GPU (Ampere to Hopper), and this is the {hardware.name}; use sdpa"
        if compute_dtype == "float32":
            return "it has no float32 kernels; use dtype=bfloat16 or autocast=bfloat16"
        if not is_installed(name):
            return f"its package is not installed; {_INSTALL[name]}"
        unsupported |= name not in (getattr(model, "_compatible_flash_implementations", None) or [name])
    return f"{type(model).__name__} does not support it; use attention=auto" if unsupported else None
