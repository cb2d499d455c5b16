import json
from dataclasses import replace

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.llama import Model, TransformerBlock

from mlflow_bench import Refusal
from mlflow_bench.workloads.mlx_cce.config import Config
from mlflow_bench.workloads.mlx_cce.model import count_trainable, load_for_training
from mlflow_bench.workloads.mlx_cce.training import TrainingStep, make_loss, preflight, require_compile
from tests.support.mlx_models import save_mlx_model

pytestmark = pytest.mark.usefixtures("uncompiled")
CONFIG = Config(batch_size=2, seq_len=15, learning_rate=1e-3, compile=False, gradient_checkpointing=False)
BATCH = mx.arange(3, 35).reshape(2, 16)


@pytest.fixture(autouse=True)
def undo_checkpointing(monkeypatch):
    monkeypatch.setattr(TransformerBlock, "__call__", TransformerBlock.__call__)


def load(folder, on_gpu=False, **settings):
    mx.random.seed(1)
    return load_for_training(str(folder), replace(CONFIG, **settings), on_gpu=on_gpu)


def trainer(folder, **settings):
    config, (model, _) = replace(CONFIG, **settings), load(folder, **settings)
    return model, TrainingStep(model, make_loss(model, config, BATCH)[0], config)


def curve(folder, **settings):
    train = trainer(folder, **settings)[1]
    return [train(BATCH).item() for _ in range(4)]


@pytest.mark.parametrize(("bits", "lora"), [(None, True), (None, False), (4, True), (8, True)])
def test_both_losses_train_alike(tmp_path, bits, lora):
    folder = save_mlx_model(tmp_path, bits=bits)
    stock = curve(folder, lora=lora)
    assert stock[-1] < stock[0] - 0.1
    assert curve(folder, lora=lora, loss="cce", gradient_checkpointing=True) == pytest.approx(stock, rel=1e-5)


@pytest.mark.parametrize("learning_rate", [1e-4, 1e-2])
def test_the_learning_rate_is_the_size_of_an_update(tmp_path, learning_rate):
    model, train = trainer(save_mlx_model(tmp_path), lora=False, learning_rate=learning_rate)
    before = np.array(model.model.norm.weight)
    train(BATCH)
    assert np.abs(np.array(model.model.norm.weight) - before) == pytest.approx(learning_rate, rel=1e-2)


@pytest.mark.parametrize(("checkpointing", "passes"), [(False, 1), (True, 2)])
def test_checkpointing_runs_each_layer_again(tmp_path, monkeypatch, checkpointing, passes):
    calls, call = [], TransformerBlock.__call__
    monkeypatch.setattr(TransformerBlock, "__call__", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs))
    trainer(save_mlx_model(tmp_path), gradient_checkpointing=checkpointing)[1](BATCH)
    assert len(calls) == 2 * passes


def test_a_compile_that_does_nothing_is_refused():
    with pytest.raises(Refusal, match=r"mx.compile does nothing here.*compile=false"):
        require_compile()
    mx.enable_compile()
    require_compile()


def test_lora_adapts_the_seven_projections_of_the_last_layers(tmp_path):
    model, effective = load(save_mlx_model(tmp_path), lora_layers=1, lora_rank=4, lora_alpha=12)
    assert effective["lora_modules"] == "down_proj,gate_proj,k_proj,o_proj,q_proj,up_proj,v_proj"
    assert all(name.startswith("model.layers.1.") for name, _ in tree_flatten(model.trainable_parameters()))
    assert count_trainable(model) == 4 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128))
    assert model.layers[1].mlp.up_proj.scale == 3


@pytest.mark.parametrize("layers", [0, 9])
def test_the_layers_and_projections_that_were_adapted_are_logged(tmp_path, layers):
    model, effective = load(save_mlx_model(tmp_path), lora_layers=layers, lora_modules="v_proj, q_proj")
    assert (effective["lora_layers"], effective["lora_modules"]) == (2, "q_proj,v_proj")
    assert count_trainable(model) == 2 * 8 * (64 + 64 + 64 + 32)


@pytest.mark.parametrize(
    ("dtype", "on_gpu", "expected"),
    [("auto", False, "float32"), ("auto", True, "bfloat16"), ("checkpoint", False, "bfloat16")],
)
def test_dtype_never_unpacks_quantized_weights(tmp_path, dtype, on_gpu, expected):
    model, effective = load(save_mlx_model(tmp_path, bits=4, dtype=mx.bfloat16), on_gpu, dtype=dtype)
    assert (effective["dtype"], effective["quantization"]) == (expected, "4-bit")
    assert model.model.embed_tokens.weight.dtype == mx.uint32
    assert model(BATCH).dtype == getattr(mx, expected)


def test_weights_that_the_model_keeps_precise_are_not_cast(tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "cast_predicate", staticmethod(lambda path: path != "model.norm.weight"), raising=False)
    model, _ = load(save_mlx_model(tmp_path), dtype="bfloat16")
    assert (model.model.norm.weight.dtype, model.model.embed_tokens.weight.dtype) == (mx.float32, mx.bfloat16)


@pytest.mark.parametrize(
    ("checkpoint", "settings", "message"),
    [
        ({"bits": 4}, {"lora": False}, "quantized.*use lora=true"),
        ({}, {"lora": False, "dtype": "float16"}, "underflow in float16"),
        ({}, {"lora_modules": "q_proj,qkv"}, "have no 'qkv'; choose from down_proj"),
        ({"vocab_size": 20}, {}, "gives token 34, and the model has only 20"),
        ({"vocab_size": 4096}, {"loss": "cce", "chunk_size": 1}, "use 2 or more"),
        ({}, {"queue_mb": 50}, "queue_mb is for MLX on an NVIDIA card"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_any_trial(tmp_path, checkpoint, settings, message):
    np.save(tmp_path / "tokens.npy", BATCH)
    folder = save_mlx_model(tmp_path, **checkpoint)
    with pytest.raises(Refusal, match=message):
        preflight(str(folder), str(tmp_path / "tokens.npy"), replace(CONFIG, **settings), "cpu")


@pytest.mark.parametrize(("file", "text"), [("config.json", '{"model_type": "bert"}'), ("model.safetensors", "cut")])
def test_a_checkpoint_that_mlx_lm_cannot_load_is_refused(tmp_path, file, text):
    (save_mlx_model(tmp_path) / file).write_text(text)
    with pytest.raises(Refusal, match="mlx-lm cannot load"):
        load(tmp_path)


def test_shards_are_read_whatever_the_index_calls_them(tmp_path):
    expected = load(save_mlx_model(tmp_path))[0](BATCH)
    weights = mx.load(str(tmp_path / "model.safetensors"))
    mx.eval(expected, weights)
    (tmp_path / "model.safetensors").unlink()
    files = {name: "layers-0.safetensors" if "layers" in name else "outside.safetensors" for name in weights}
    for file in set(files.values()):
        mx.save_safetensors(str(tmp_path / file), {name: weights[name] for name in files if files[name] == file})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert mx.array_equal(load(tmp_path)[0](BATCH), expected)


def test_a_checkpoint_with_few_packed_weights_is_not_called_4_bit(tmp_path):
    folder = save_mlx_model(tmp_path, hidden_size=48, intermediate_size=80, quantization={"group_size": 32, "bits": 4})
    # Of 66,288 weights, groups of 32 fit only the two o_proj, of 64 x 48 each.
    assert load(folder, weights="random")[1]["quantization"] == "9% of the weights in 4-bit"


def stand_in_kernel(
    hidden, weight, targets, *, scales=None, biases=None, group_size=64, bits=4, ignore_index=-100, logit_softcap=0.0
):
    """The signature that the mlx-cce package documents."""
    logits = hidden @ (weight if scales is None else mx.dequantize(weight, scales, biases, group_size, bits)).T
    return nn.losses.cross_entropy(
        mx.tanh(logits / logit_softcap) * logit_softcap if logit_softcap else logits, targets
    )


@pytest.mark.parametrize(("head", "bits"), [("tied", 8), ("multiplied", None), ("soft-capped", None)])
def test_the_fast_kernel_is_given_the_whole_head(tmp_path, monkeypatch, head, bits):
    monkeypatch.setattr(mx.fast, "cce_loss", stand_in_kernel, raising=False)
    folder = save_mlx_model(tmp_path, head, bits)
    assert curve(folder, loss="fast_cce") == pytest.approx(curve(folder), rel=1e-5)


def test_the_fast_kernel_is_refused_for_a_biased_head_and_where_it_is_missing(tmp_path, monkeypatch):
    folder = save_mlx_model(tmp_path, "biased")
    monkeypatch.setattr(mx.fast, "cce_loss", stand_in_kernel, raising=False)
    with pytest.raises(Refusal, match="no head bias"):
        trainer(folder, loss="fast_cce")
    monkeypatch.delattr(mx.fast, "cce_loss")
    with pytest.raises(Refusal, match="pip install mlx-cce"):
        trainer(folder, loss="fast_cce")
