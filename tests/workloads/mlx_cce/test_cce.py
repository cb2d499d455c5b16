"""The loss and its gradients, against the stock loss of the model's own logits."""

import random
from functools import partial

import numpy as np
import pytest
from scipy.special import logsumexp

pytest.importorskip("mlx_lm")

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlflow_bench.workloads.mlx_cce.cce import IGNORED, Head, cut_cross_entropy, pick_block_size, pick_chunk_size
from mlflow_bench.workloads.mlx_cce.head import split_model
from tests.support.mlx_models import HEADS, ON_A_GPU, VOCAB_SIZE, tiny_mlx_model


@pytest.fixture(params=["sweep", "blocks", pytest.param("gpu", marks=ON_A_GPU)])
def cce(request):
    """The CPU's path, and the GPU's on both devices. Blocks of 7 tokens leave a shorter one at the end."""
    with mx.stream(mx.gpu if request.param == "gpu" else mx.cpu), mx.config.scoped_update(MLX_ENABLE_TF32=0):
        yield partial(cut_cross_entropy, block_size=0 if request.param == "sweep" else 7)


@pytest.fixture
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


def add_adapters(model):
    model.freeze()
    linear_to_lora_layers(model, 2, {"rank": 4, "scale": 2.0, "dropout": 0.0})
    # B starts at zero, which would make every gradient of A zero.
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = mx.random.normal(module.lora_b.shape, scale=0.05)
    return model


def masked_mean(logits, labels):
    counted = labels != IGNORED
    losses = nn.losses.cross_entropy(logits.astype(mx.float32), mx.where(counted, labels, 0))
    return (losses * counted).sum() / counted.sum()


def assert_close(actual, expected, tolerance, name=""):
    actual, expected = (np.array(x.astype(mx.float32)) for x in (actual, expected))
    # The floor is for gradients that are zero but for rounding, as that of a key's bias is.
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max() + 1e-8, name


def assert_same_training(cce, model, masked=False, tolerance=1e-4):
    tokens, labels = mx.random.randint(0, VOCAB_SIZE, (2, 3, 11))
    if masked:
        labels = mx.where(mx.random.uniform(shape=labels.shape) < 0.4, IGNORED, labels)
    split = split_model(model)
    expected_loss, expected = nn.value_and_grad(model, lambda: masked_mean(model(tokens), labels))()
    loss, gradients = nn.value_and_grad(
        model, lambda: cce(split.hidden(tokens), split.head(), labels, chunk_size=192)
    )()
    assert_close(loss, expected_loss, tolerance / 10)
    expected, gradients = dict(tree_flatten(expected)), dict(tree_flatten(gradients))
    assert gradients.keys() == expected.keys()
    assert max(mx.abs(each).max().item() for each in expected.values()) > 1e-4
    for name in expected:
        assert gradients[name].dtype == expected[name].dtype
        assert_close(gradients[name], expected[name], tolerance, name)


@pytest.mark.usefixtures("uncompiled")
class TestModels:
    @pytest.mark.parametrize("masked", [False, True], ids=["all labels", "masked"])
    @pytest.mark.parametrize("lora", [True, False], ids=["frozen", "trainable"])
    @pytest.mark.parametrize("head", HEADS)
    def test_each_kind_of_head(self, cce, head, lora, masked):
        model = tiny_mlx_model(head)
        assert_same_training(cce, add_adapters(model) if lora else model, masked)

    @pytest.mark.parametrize("bits", [4, 8])
    # mlx-lm itself cannot run a bare product with a packed weight.
    @pytest.mark.parametrize("head", [head for head in HEADS if head != "bare product"])
    def test_each_kind_of_head_quantized(self, cce, head, bits):
        assert_same_training(cce, add_adapters(tiny_mlx_model(head, bits)), masked=True)

    def test_a_head_quantized_without_biases(self, cce):
        assert_same_training(cce, add_adapters(tiny_mlx_model("untied", 4, mode="mxfp4")))

    def test_a_quantized_head_whose_bias_is_trained(self, cce):
        model = add_adapters(tiny_mlx_model("biased", 4))
        model.lm_head.unfreeze(keys=["bias"])
        assert list(model.lm_head.trainable_parameters()) == ["bias"]
        assert_same_training(cce, model)

    @pytest.mark.parametrize(("bits", "lora"), [(None, False), (None, True), (4, True), (8, True)])
    @pytest.mark.parametrize(("dtype", "tolerance"), [(mx.bfloat16, 0.05), (mx.float16, 0.01)], ids=["bf16", "fp16"])
    @pytest.mark.parametrize("head", ["tied", "untied"])
    def test_16_bits(self, cce, head, dtype, tolerance, bits, lora):
        model = tiny_mlx_model(head, bits)
        model.set_dtype(dtype)
        assert_same_training(cce, add_adapters(model) if lora else model, tolerance=tolerance)


@pytest.mark.parametrize(("bits", "trainable"), [(None, False), (None, True), (4, False), (8, False)])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=["bf16", "fp16"])
def test_compiled_in_16_bits_the_gradient_of_a_label_that_the_model_is_sure_of_is_not_noise(
    cce, dtype, bits, trainable
):
    mx.random.seed(0)
    weight, labels = mx.random.normal((256, 64), scale=1 / 8).astype(dtype), mx.arange(0, 256, 16)
    head = Head(weight, trainable=trainable)
    if bits:
        packed, scales, biases = mx.quantize(weight, bits=bits)
        head = Head(packed, scales=scales, biases=biases, quantization={"bits": bits})
    hidden = (14 * weight[labels] / mx.square(weight[labels]).sum(axis=1, keepdims=True)).astype(dtype)

    # In float64, from the logits as the model rounds them.
    logits = np.array(head.logits(hidden), np.float64)
    error = np.exp(logits - logsumexp(logits, axis=1, keepdims=True)) - np.eye(256)[np.array(labels)]
    assert np.abs(error).max() < 0.01
    gradient = mx.compile(mx.grad(lambda hidden: cce(hidden, head, labels, 128) * labels.size))(hidden)
    assert_close(gradient, mx.array(error @ np.array(head.dense())), 0.03)


@pytest.mark.usefixtures("uncompiled")
def test_a_16_bit_gradient_of_the_head_keeps_its_precision_over_many_tokens(cce):
    mx.random.seed(0)
    hidden = (1 + mx.random.normal((16_384, 8))).astype(mx.bfloat16)
    weight, labels = mx.random.normal((16, 8), scale=0.1).astype(mx.bfloat16), mx.zeros(16_384, mx.int32)
    wide = hidden.astype(mx.float32)
    expected = mx.grad(lambda w: nn.losses.cross_entropy(wide @ w.T, labels).mean())(weight.astype(mx.float32))
    # The most blocks that any chunk_size gives.
    block_size = cce.keywords["block_size"] and pick_block_size(16_384, Head(weight, trainable=True), chunk_size=1)
    actual = mx.grad(lambda w: cce(hidden, Head(w, trainable=True), labels, block_size=block_size))(weight)
    assert mx.abs(actual - expected).max() < 0.02 * mx.abs(expected).max()


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_heads(cce, seed):
    choose = random.Random(seed)
    mx.random.seed(seed)
    tokens, vocab_size, width = choose.randint(1, 20), choose.randint(2, 90), choose.randint(1, 12)
    scale, softcap = choose.choice([1.0, 0.2, -1.5]), choose.choice([None, 3.0])
    trainable, chunk_size = choose.random() < 0.5, choose.choice([0, 1, 7, vocab_size, vocab_size + 5])
    # Logits in the hundreds overflow a softmax that keeps no maximum.
    hidden = mx.random.normal((tokens, width), scale=choose.choice([1.0, 1.0 if softcap else 60.0]))
    arrays = hidden, mx.random.normal((vocab_size, width)), mx.random.normal((vocab_size,))
    labels = mx.array([choose.choice([0, vocab_size - 1, choose.randrange(vocab_size)]) for _ in range(tokens)])

    def stock(hidden, weight, bias):
        logits = (hidden @ weight.T + bias) * scale
        return 3 * masked_mean(softcap * mx.tanh(logits / softcap) if softcap else logits, labels)

    def ours(hidden, weight, bias):
        return 3 * cce(hidden, Head(weight, bias, scale, softcap, trainable=trainable), labels, chunk_size)

    argnums = (0, 1, 2) if trainable else 0
    expected, actual = (tree_flatten(mx.value_and_grad(loss, argnums)(*arrays)) for loss in (stock, ours))
    for (name, a), (_, b) in zip(actual, expected, strict=True):
        assert_close(a, b, 1e-4, name)


@pytest.mark.usefixtures("on_the_cpu")
def test_the_loss_over_a_large_vocabulary_is_that_of_float64():
    generator = np.random.default_rng(0)
    hidden, weight = (generator.standard_normal(shape, np.float32) for shape in ((16, 16), (50_000, 16)))
    labels = generator.integers(0, 50_000, 16)
    logits = hidden.astype(np.float64) @ weight.T
    expected = (logsumexp(logits, axis=1) - logits[np.arange(16), labels]).mean()
    loss = cut_cross_entropy(mx.array(hidden), Head(mx.array(weight)), mx.array(labels))
    assert loss.item() == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize("trainable", [False, True])
def test_with_every_label_ignored_there_is_no_loss_and_no_gradient(cce, trainable):
    head, labels = Head(mx.ones((40, 8)), trainable=trainable), mx.full((5,), IGNORED)
    loss, gradient = mx.value_and_grad(lambda hidden: cce(hidden, head, labels))(mx.ones((5, 8)))
    assert loss.item() == 0
    assert not gradient.any().item()


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("trainable", [False, True])
def test_compiled_it_is_right_and_never_holds_the_full_logits(trainable):
    tokens, vocab_size = 256, 32_768
    mx.random.seed(0)
    arrays = mx.random.normal((tokens, 8)), mx.random.normal((vocab_size, 8))
    labels = mx.random.randint(0, vocab_size, (tokens,))
    mx.eval(arrays, labels)

    def cce(hidden, weight):
        return cut_cross_entropy(hidden, Head(weight, trainable=trainable), labels, chunk_size=256)

    argnums = (0, 1) if trainable else 0
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(actual := mx.compile(mx.value_and_grad(cce, argnums))(*arrays))
    assert mx.get_peak_memory() - before < tokens * vocab_size * 4 / 3
    expected = mx.value_and_grad(lambda hidden, weight: masked_mean(hidden @ weight.T, labels), argnums)(*arrays)
    for (name, a), (_, b) in zip(tree_flatten(actual), tree_flatten(expected), strict=True):
        assert_close(a, b, 1e-4, name)


def test_the_chunk_follows_the_shape():
    assert pick_chunk_size(256, 49_152, 576) > pick_chunk_size(2048, 49_152, 576) >= 576
    assert pick_chunk_size(8192, 128_256, 3072) == 3072
    assert pick_chunk_size(4, 512, 64) == 128
    assert pick_chunk_size(4, 10, 64) == 10


@pytest.mark.parametrize(
    ("tokens", "chunk_size", "trainable", "block_size"),
    [
        (100, 0, False, 100),
        (8192, 0, False, 512),
        (20_000, 0, True, 1280),
        (8192, 1024, False, 256),
        (8192, 1024, True, 512),
        (8192, 10**6, False, 8192),
        (4, 1, False, 1),
    ],
)
def test_the_block_follows_the_shape_or_the_chunk(tokens, chunk_size, trainable, block_size):
    assert pick_block_size(tokens, Head(mx.zeros((32_768, 8)), trainable=trainable), chunk_size) == block_size
