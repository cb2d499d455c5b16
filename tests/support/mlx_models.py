"""Tiny random models of mlx-lm's own classes, one for each kind of head."""

import importlib
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import MODEL_REMAPPING

from tests.support.models import VOCAB_SIZE, tiny_tokenizer

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "max_position_embeddings": 256,
}
_GRANITE = {"attention_multiplier": 0.25, "embedding_multiplier": 2.0, "residual_multiplier": 0.5}
_MINICPM = {"dim_model_base": 32, "scale_depth": 1.0, "scale_emb": 1.0}
_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
HEADS = {
    "tied": {"model_type": "llama", "tie_word_embeddings": True},
    "untied": {"model_type": "llama", "tie_word_embeddings": False},
    "bare product": {"model_type": "minicpm", "tie_word_embeddings": True, **_MINICPM},
    "biased": {"model_type": "phi", "partial_rotary_factor": 0.5},
    "multiplied": {"model_type": "cohere", "logit_scale": 0.3},
    "divided": {"model_type": "granite", "logits_scaling": 8.0, **_GRANITE, **_NO_BIAS},
    # A cap this low bends a tiny model's logits.
    "soft-capped": {"model_type": "gemma2", "final_logit_softcapping": 1.5},
}
_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 64}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
# Those of projects/mlx_cce/full.yaml.
ARCHITECTURES = {
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "llama": {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": _LLAMA3_ROPE},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "phi3": {"model_type": "phi3", "rope_scaling": _LONG_ROPE, "original_max_position_embeddings": 64},
    "mistral": {"model_type": "mistral", "tie_word_embeddings": False},
}
HAS_GPU = mx.metal.is_available() or mx.cuda.is_available()
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="MLX finds no GPU")]


def tiny_mlx_model(head="tied", bits=None, mode="affine", **config):
    config = SIZES | HEADS[head] | config
    module = importlib.import_module(f"mlx_lm.models.{MODEL_REMAPPING.get(config['model_type'], config['model_type'])}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    if bits:
        nn.quantize(model, group_size=32, bits=bits, mode=mode)
    return model


def save_mlx_model(folder, head="tied", bits=None, dtype=mx.float32, **config):
    """A checkpoint as `mlx_lm.convert` writes one."""
    model = tiny_mlx_model(head, bits, **config)
    model.set_dtype(dtype)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    quantization = {"quantization": {"group_size": 32, "bits": bits}} if bits else {}
    (folder / "config.json").write_text(json.dumps(SIZES | HEADS[head] | config | quantization | {"eos_token_id": 2}))
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    return folder
