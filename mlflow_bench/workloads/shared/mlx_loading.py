"""Loading a checkpoint with mlx-lm, so that it computes what transformers would.

mlx-lm reads config.json as transformers 4 wrote it, and transformers 5 has moved some keys. mlx-lm ignores those
that it does not know and takes a default, so without the old keys a model would load and silently compute
something else.
"""

from __future__ import annotations

import math
import tempfile
from pathlib import Path
from typing import Any

from mlflow_bench.workloads.shared.mlx_runtime import cast_weights
from mlflow_bench.workloads.shared.models import weight_files

Settings = dict[str, Any]

# What mlx-lm raises for a checkpoint that it cannot load.
LOAD_ERRORS = (OSError, ValueError, TypeError, LookupError, RuntimeError, SystemExit)
# With fewer of its weights packed, a model has neither the size nor the errors of that format.
FULLY_QUANTIZED = 0.9
# In these, transformers applies a `sliding_window` without being told to by `use_sliding_window`.
_ALWAYS_WINDOWED = ("gemma2", "mistral", "mixtral", "phi3", "phimoe", "starcoder2")
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}


def load_mlx_model(path: str, *, random: bool = False, trust_remote_code: bool = False) -> tuple[Any, Settings]:
    """The model, with no weight read or drawn yet, and its config. With `random`, only config.json is needed."""
    from mlx_lm.utils import load_config, load_model

    config = _with_old_keys(load_config(Path(path)))
    if random:
        return _random_model(config), config
    # MLX keeps the files open, so the links may go before the weights are read.
    with tempfile.TemporaryDirectory() as scratch:
        folder = as_mlx_lm_names_it(Path(path), Path(scratch))
        return load_model(folder, lazy=True, model_config=config, trust_remote_code=trust_remote_code)


def as_mlx_lm_names_it(folder: Path, scratch: Path) -> Path:
    """mlx-lm reads model*.safetensors, and no index. Where that would be wrong, this fills `scratch` with links."""
    shards = [each for each in weight_files(folder) if each.suffix == ".safetensors"]
    if shards == sorted(folder.glob("model*.safetensors")):
        return folder
    links = {each.name: each for each in folder.iterdir() if ".safetensors" not in each.suffixes}
    links |= {f"model-{number}.safetensors": each for number, each in enumerate(shards)}
    scratch.mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        (scratch / name).unlink(missing_ok=True)
        (scratch / name).symlink_to(target.absolute())
    return scratch


def quantized_share(model: Any) -> float:
    """The share of the weights that are packed. MLX leaves out each layer whose width its groups do not divide."""
    from mlx_lm.utils import get_total_parameters

    packed = sum(module.weight.size * 32 // module.bits for module in model.modules() if hasattr(module, "bits"))
    return packed / get_total_parameters(model)


def known_difference(model: Any, config: Settings, length: int) -> str | None:
    """What mlx-lm would compute otherwise than the checkpoint says, over sequences of this length."""
    text = config.get("text_config") or config
    kind = text.get("model_type")
    understood = {
        name: value
        for module in model.modules()
        for name, value in getattr(getattr(module, "args", None), "__dict__", {}).items()
    }
    if not understood:
        return None
    rope = _rope_type(text.get("rope_scaling") or {})
    if rope != "default" and not {"rope_scaling", "rope_parameters"} & understood.keys():
        return f"it would ignore the {rope} scaling of RoPE in a {kind} model"
    window = text.get("sliding_window") or length
    if window < length and (kind in _ALWAYS_WINDOWED or text.get("use_sliding_window")):
        wanted = "sliding_attention" in (text.get("layer_types") or ["sliding_attention"])
        if wanted and "sliding_attention" not in (understood.get("layer_types") or ()):
            return f"it would ignore the sliding window of {window:,} tokens in sequences of {length:,}; shorten them"
    if kind == "jamba" and text.get("num_experts", 1) > text.get("num_experts_per_tok", 1):
        return "it normalises the weights of Jamba's experts, and transformers does not"
    return None


def _random_model(config: Settings) -> Any:
    """In the dtype and with the quantization that the config states, as those decide its speed and size."""
    import mlx.nn as nn
    from mlx_lm.utils import _get_classes

    packing = config.get("quantization")
    if config.get("model_file") or (config.get("quantization_config") and not packing):
        raise ValueError("weights=random takes neither a model's own code nor a quantization other than MLX's")
    model_class, settings_class = _get_classes(config)
    model = model_class(settings_class.from_dict(config))
    sections = (config, config.get("text_config") or {})
    stated = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    cast_weights(model, next(filter(None, stated), "float32"))
    if packing:

        def packed(path: str, module: Any) -> Any:
            fits = hasattr(module, "to_quantized") and module.weight.shape[-1] % packing["group_size"] == 0
            return packing.get(path, fits)

        mode = packing.get("mode", "affine")
        nn.quantize(model, packing["group_size"], packing["bits"], mode=mode, class_predicate=packed)
    return model.eval()


def _with_old_keys(config: Settings) -> Settings:
    if isinstance(text := config.get("text_config"), dict):
        config = config | {"text_config": _with_old_keys(text)}
    # As in transformers, `rope_parameters` outranks an old key that stands beside it.
    return _known(_old_size_keys(config)) | config | _known(_old_rope_keys(config)) | _old_layer_names(config)


def _known(keys: Settings) -> Settings:
    return {key: value for key, value in keys.items() if value is not None}


def _old_rope_keys(config: Settings) -> Settings:
    if not isinstance(by_layer := config.get("rope_parameters"), dict):
        return {}
    rope = by_layer.get("full_attention") or by_layer
    old = dict.fromkeys(("rope_theta", "rotary_emb_base"), rope.get("rope_theta"))
    old |= dict.fromkeys(("partial_rotary_factor", "rotary_pct"), rope.get("partial_rotary_factor"))
    old["rope_local_base_freq"] = (by_layer.get("sliding_attention") or {}).get("rope_theta")
    if (kind := _rope_type(rope)) == "default" or config.get("rope_scaling"):
        return old
    scaling = _known(rope) | {"type": kind, "rope_theta": None}
    wanted, factor = rope.get("attention_factor"), rope.get("factor") or 1
    if kind == "yarn" and wanted and factor > 1 and not rope.get("mscale_all_dim"):
        # mlx-lm's attention factor is 1 + 0.1 x mscale x ln(factor).
        scaling["mscale"] = (wanted - 1) / (0.1 * math.log(factor))
    return old | {"rope_scaling": _known(scaling)}


def _rope_type(rope: Settings) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def _old_size_keys(config: Settings) -> Settings:
    kind, layers = config.get("model_type"), config.get("layer_types") or []
    if kind == "lfm2":
        return {"block_dim": config.get("hidden_size")}
    if kind in ("qwen3_moe", "falcon_h1"):
        head_dim = config["hidden_size"] // config["num_attention_heads"]
        return {"head_dim": head_dim, "num_experts": config.get("num_local_experts")}
    if "full_attention" not in layers:
        return {}
    period = layers.index("full_attention") + 1
    if kind == "gemma4_text":
        by_index = {int(index): sizes for index, sizes in (config.get("per_layer_config") or {}).items()}
        sizes = by_index.get(period - 1, {})
        return {
            "global_head_dim": sizes.get("head_dim"),
            "num_global_key_value_heads": sizes.get("num_key_value_heads"),
        }
    if all((layer == "full_attention") == (number % period == 0) for number, layer in enumerate(layers, 1)):
        return dict.fromkeys(("sliding_window_pattern", "full_attention_interval"), period)
    return {}


def _old_layer_names(config: Settings) -> Settings:
    if config.get("model_type") != "granitemoehybrid" or not config.get("layer_types"):
        return {}
    return {"layer_types": [_GRANITE_LAYERS.get(layer, layer) for layer in config["layer_types"]]}
