"""What makes the GPU's path lean and quick, checked on its graph and its streams, with no GPU."""

from unittest.mock import Mock

import pytest

pytest.importorskip("mlx_lm")

import mlx.core as mx

from benchmarks.mlx_traffic import PRODUCTS, count, trace
from mlflow_bench.workloads.mlx_cce import cce
from mlflow_bench.workloads.mlx_cce.cce import Head, cut_cross_entropy, pick_block_size
from mlflow_bench.workloads.shared.mlx_runtime import shorten_queue

TOKENS, VOCAB_SIZE, WIDTH = 8192, 151_936, 1024
MB, OPS = "MLX_MAX_MB_PER_BUFFER", "MLX_MAX_OPS_PER_BUFFER"


def qwen3_head(trainable):
    """A loss and its arguments. None of them is ever evaluated."""

    def loss(hidden, labels, weight):
        head = Head(weight, trainable=trainable)
        return cut_cross_entropy(hidden, head, labels, block_size=pick_block_size(TOKENS, head))

    hidden, weight = (mx.zeros((rows, WIDTH), mx.bfloat16) for rows in (TOKENS, VOCAB_SIZE))
    return loss, hidden, mx.zeros(TOKENS, mx.int32), weight


@pytest.mark.parametrize(("trainable", "products", "most_gb"), [(False, 2, 25), (True, 3, 37)])
def test_it_has_the_stock_products_and_few_kernels(trainable, products, most_gb):
    traffic = count(*qwen3_head(trainable))
    assert traffic.flops == products * 2 * TOKENS * VOCAB_SIZE * WIDTH
    assert traffic.bytes <= most_gb * 1e9
    assert traffic.kernels <= 150


@pytest.mark.parametrize("trainable", [False, True])
def test_a_block_waits_for_every_product_of_those_before_it(trainable):
    before, waited_for = {}, []
    for node in trace(*qwen3_head(trainable)):
        found = set().union(*(before.get(name, ()) for name, _, _ in node["inputs"]))
        name, shape, _ = node["outputs"][0]
        if node["name"] in PRODUCTS:
            if shape[-1] == VOCAB_SIZE:
                waited_for.append(len(found))
            found.add(name)
        before |= {name: found for name, _, _ in node["outputs"]}
    assert len(waited_for) > 4
    assert sorted(waited_for) == [block * (3 if trainable else 2) for block in range(len(waited_for))]


@pytest.fixture
def new_streams(monkeypatch):
    """The limits in force as each stream is made, which is when CUDA reads them."""
    limits, values = [], {}
    monkeypatch.delenv(MB, raising=False)
    monkeypatch.delenv(OPS, raising=False)
    monkeypatch.setattr(mx.config, "update", values.__setitem__)
    monkeypatch.setattr(mx, "set_default_stream", Mock())
    monkeypatch.setattr(mx, "new_stream", lambda _: limits.append((values.get(MB), mx.config.get(OPS, -1))) or "new")
    cce._committing_stream.cache_clear()
    yield limits
    cce._committing_stream.cache_clear()


def test_on_cuda_the_blocks_have_one_stream_that_commits_each_kernel(monkeypatch, new_streams):
    monkeypatch.setattr(cce, "_on_cuda", lambda: True)
    assert cce._block_stream() == cce._block_stream() == "new"
    assert new_streams == [(None, 0)]
    assert mx.config.get(OPS, -1) == -1


@pytest.mark.parametrize(
    ("asked", "variables", "applied", "logged"),
    [
        (None, {}, 50, f"{MB}=50"),
        (None, {MB: "9"}, None, f"{MB}=9"),
        (None, {OPS: "4"}, None, f"{OPS}=4"),
        (200, {MB: "9", OPS: "4"}, 200, f"{MB}=200, {OPS}=4"),
        (0, {}, None, "default"),
    ],
)
def test_the_queue_is_short_unless_the_user_chooses(monkeypatch, new_streams, asked, variables, applied, logged):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert shorten_queue(asked) == logged
    assert [megabytes for megabytes, _ in new_streams] == ([applied] if applied else [])
    assert mx.set_default_stream.called == bool(applied)
