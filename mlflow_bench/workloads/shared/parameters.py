"""The model, data, LoRA and sampling parameters that several workloads have, each declared once."""

from __future__ import annotations

from typing import Any

from mlflow_bench import Refusal, param

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 1_048_576
# bfloat16 keeps 8 bits, and kernels that add in another order drift apart by a few of its roundings.
LOW_PRECISION_TOLERANCE = 2e-2

_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_DECLARED: dict[str, tuple[object, str]] = {
    "model": (DEFAULT_MODEL, "a hub id or a folder"),
    "revision": (None, "the hub model's branch, tag or commit"),
    "weights": ("pretrained", "random downloads only the model's config and tokenizer"),
    "trust_remote_code": (False, "run Python code that comes with the model"),
    "dataset_config": (None, "the hub dataset's subset"),
    "split": ("train", "the split of a folder or a hub dataset"),
    "text_column": (None, "the column that holds the text, if the row format is not recognised"),
    "lora": (False, "train LoRA adapters, and no other weight"),
    "lora_rank": (8, "the LoRA rank"),
    "lora_alpha": (16.0, "the LoRA alpha; an adapter's output is scaled by alpha / rank"),
    "lora_layers": (0, "give adapters to this many of the last layers; 0 means all layers"),
    "lora_modules": ("all", "the projections that get adapters, such as q_proj,v_proj; or all"),
    "gradient_checkpointing": (False, "recompute each layer's activations in the backward pass"),
    "prompt": (None, "the prompt's text; by default a short passage of English"),
    "new_tokens": (16, "tokens to generate per sequence, even past the end token"),
    "temperature": (0.7, "the sampling temperature; 0 is greedy"),
    "top_k": (40, "sample from this many of the most likely tokens; 0 means all"),
    "top_p": (0.9, "sample from the most likely tokens that make up this probability; 1 means all"),
}
_MINIMUMS = {"lora_rank": 1, "lora_layers": 0, "new_tokens": 1, "temperature": 0, "top_k": 0, "top_p": 0}
_MAXIMUMS = {"new_tokens": MAX_TOKENS, "temperature": 100, "top_p": 1}


def shared_param(name: str, **own: Any) -> Any:
    """Make the field for a shared parameter. A workload's `own` default or fingerprint keeps its runs' history."""
    default, help = _DECLARED[name]
    return param(own.pop("default", default), help, minimum=_MINIMUMS.get(name), maximum=_MAXIMUMS.get(name), **own)


def check_shared(config: object) -> None:
    """Refuse the values that inclusive bounds cannot."""
    if not (alpha := getattr(config, "lora_alpha", 1)) > 0:
        raise Refusal(f"lora_alpha must be above 0, not {alpha:g}")
    if getattr(config, "top_p", 1) == 0:
        raise Refusal("top_p=0 leaves no token to sample; use a value above 0, or temperature=0 for greedy text")


def choose_lora_modules(config: Any, present: set[str]) -> set[str]:
    """The names that `lora_modules` picks among those that the model's layers have."""
    if config.lora_modules.strip().lower() == "all":
        return present
    wanted = {name.strip() for name in config.lora_modules.split(",")}
    if missing := sorted(wanted - present):
        choices = ", ".join(sorted(present))
        raise Refusal(f"lora_modules: the layers of {config.model} have no {missing[0]!r}; choose from {choices}")
    return wanted


def is_on(name: str, text: str, hint: str = "") -> bool:
    """Read an on-or-off option in a workload's `translate`, where values are still text."""
    if (word := text.strip().lower()) not in _WORDS:
        raise Refusal(f"{name} must be true or false, not {text!r}{hint}")
    return _WORDS[word]
