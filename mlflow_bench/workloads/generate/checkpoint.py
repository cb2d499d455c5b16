"""What a model's files say about it, read the same way for every engine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.generate.config import Config
from mlflow_bench.workloads.shared.models import ModelFiles, auto_tokenizer, explain, weight_files

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")


def _setting(model: ModelFiles, *keys: str) -> Any:
    """A multimodal model keeps its language model's settings in `text_config`."""
    sections = (model.config.get("text_config") or {}, model.config)
    return next((section[key] for section in sections for key in keys if section.get(key)), None)


def context_length(model: ModelFiles) -> int | None:
    """None for a model that states no limit, such as a recurrent one."""
    length = _setting(model, *_CONTEXT_KEYS)
    rope = _setting(model, "rope_parameters", "rope_scaling") or {}
    if length and rope.get("rope_type", rope.get("type")) == "yarn":
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length


def sliding_window(model: ModelFiles) -> int | None:
    return _setting(model, "sliding_window")


def vocab_size(model: ModelFiles) -> int | None:
    return _setting(model, "vocab_size")


def stored_dtype(model: ModelFiles) -> str | None:
    return _setting(model, "dtype", "torch_dtype")


def choose_dtype(config: Config, model: ModelFiles, *, on_gpu: bool) -> str:
    """Half-precision products are many times slower than float32 on most CPUs."""
    return config.asked_dtype or ((stored_dtype(model) or "bfloat16") if on_gpu else "float32")


def choose_quantization(config: Config, model: ModelFiles) -> str:
    """`none`, what was asked for, or `checkpoint` for weights that come quantized."""
    if not (
        _setting(model, "quantization_config", "quantization") or Path(model.path, "hf_quant_config.json").exists()
    ):
        return config.quantization or "none"
    if config.quantize != "none":
        raise Refusal(f"{config.model} is quantized already, so quantize={config.quantize} cannot apply; remove it")
    return "checkpoint"


def check_weights(config: Config, model: ModelFiles) -> None:
    """Reads only the headers, which is enough to notice a copy that was cut short or is a Git LFS pointer."""
    from safetensors import safe_open

    for path in (each for each in weight_files(model.path) if each.suffix == ".safetensors"):
        try:
            with safe_open(path, "np"):
                pass
        except Exception as error:
            raise Refusal(f"cannot load {path.name} of {config.model} ({explain(error)}); download it again") from None


def load_tokenizer(config: Config, model: ModelFiles) -> Any:
    return auto_tokenizer(model.path, config.model, trust_remote_code=config.trust_remote_code)


def load_decoder(config: Config, model: ModelFiles) -> Callable[[list[int]], str]:
    """tokenizer.json comes first, because an engine's older transformers may not know the tokenizer's class."""
    from tokenizers import Tokenizer

    if (path := Path(model.path, "tokenizer.json")).is_file():
        return partial(Tokenizer.from_file(str(path)).decode, skip_special_tokens=False)
    return load_tokenizer(config, model).decode
