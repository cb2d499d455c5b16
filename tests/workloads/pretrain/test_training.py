"""The parts of the workload, in this process, on tiny real models."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.pretrain.config import Config, Prepared
from mlflow_bench.workloads.pretrain.flops import flops_per_token
from mlflow_bench.workloads.pretrain.model import load, skeleton
from mlflow_bench.workloads.pretrain.training import Batches, Training, compile_now
from mlflow_bench.workloads.shared.models import fetch_model
from tests.support.models import VOCAB_SIZE, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CONFIG = Config(batch_size=4, seq_len=16, learning_rate=1e-2, adamw="fused")


def start(path, config=CONFIG, **prepared):
    plain = Prepared(str(path), "sdpa", "float32", "none", config.adamw, exact=True, vocab_size=VOCAB_SIZE)
    model = load(config, replace(plain, **prepared))
    return Training(config, model, torch.device("cpu"), config.adamw)


def batches(config=CONFIG, ranks=1, seed=0):
    return Batches(config, tokens_path=None, vocab_size=VOCAB_SIZE, seed=seed, ranks=ranks)


@pytest.fixture(scope="module")
def plain_losses(llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for index in range(4):
        [ids] = batches().get(index, 0)
        loss = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 1e-5),
        ({"adamw": "foreach"}, 1e-5),
        ({"adamw": "loop"}, 1e-5),
        ({"batch_size": 1, "grad_accum": 4}, 1e-5),
        ({"gradient_checkpointing": True}, 1e-5),
        ({"autocast": "float16"}, 5e-3),
        ({"autocast": "bfloat16"}, 2e-2),
    ],
    ids=str,
)
def test_the_losses_are_those_of_a_plain_loop(llama, plain_losses, changes, tolerance):
    config = replace(CONFIG, **changes)
    training = start(llama, config)
    losses = [training.step(batches(config).get(index, 0)).item() for index in range(4)]
    assert losses == pytest.approx(plain_losses, rel=tolerance)


@pytest.mark.parametrize(
    ("changes", "prepared", "calls"),
    [
        ({}, {}, [torch.float32]),
        ({}, {"dtype": "bfloat16"}, [torch.bfloat16]),
        ({"autocast": "bfloat16"}, {}, [torch.bfloat16]),
        ({"gradient_checkpointing": True}, {}, [torch.float32] * 2),
    ],
)
def test_precision_and_checkpointing_take_effect(llama, changes, prepared, calls):
    training, seen = start(llama, replace(CONFIG, **changes), **prepared), []
    projection = training.model.model.layers[0].self_attn.q_proj
    projection.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    training.step(batches().get(0, 0))
    assert seen == calls


@pytest.mark.parametrize("autocast", ["off", "float16"])
def test_each_energy_loop_repeats_its_own_stage(llama, autocast):
    training, batch = start(llama, replace(CONFIG, autocast=autocast)), batches().get(0, 0)
    weight = training.model.lm_head.weight
    before = weight.clone()
    training.forward_and_backward(batch)
    once = weight.grad.clone()
    training.forward_and_backward(batch)
    assert torch.equal(weight.grad, once) and torch.equal(weight, before)
    training.update_only()
    unscaled, before = weight.grad.clone(), weight.clone()
    training.update_only()
    assert torch.equal(weight.grad, unscaled) and not torch.equal(weight, before)
    training.forward_only(batch)
    assert weight.grad is None


def test_batches_differ_by_step_rank_and_seed_and_add_up_to_one_ranks():
    halves = batches(replace(CONFIG, batch_size=2), ranks=2)
    assert torch.equal(torch.cat([halves.get(3, 0), halves.get(3, 1)], dim=1), batches().get(3, 0))
    assert not torch.equal(halves.get(3, 0), halves.get(3, 1))
    assert not torch.equal(batches().get(3, 0), batches().get(2, 0))
    assert not torch.equal(batches().get(3, 0), batches(seed=1).get(3, 0))


def test_random_weights_are_not_the_checkpoints(llama):
    random = start(llama, replace(CONFIG, weights="random")).model
    assert random.training
    assert not torch.equal(random.lm_head.weight, start(llama).model.lm_head.weight)


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    settings = tiny_model(tmp_path, num_hidden_layers=1) / "config.json"
    settings.write_text(settings.read_text().replace('"num_hidden_layers": 1', '"num_hidden_layers": 2'))
    with pytest.raises(Refusal, match="lacks 9 of the model's weights"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen3", {"tie_word_embeddings": False, "head_dim": 32}),
        ("gpt2", {}),
        ("mixtral", {"num_local_experts": 8, "num_experts_per_tok": 2}),
        ("gemma4_text", {"head_dim": 16, "global_head_dim": 64, "hidden_size_per_layer_input": 0}),
    ],
)
def test_flops_agree_with_torchs_own_count(tmp_path, kind, sizes):
    from torch.utils.flop_counter import FlopCounterMode

    path = tiny_model(tmp_path, kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path, attn_implementation="eager", experts_implementation="eager"
    )
    ids = torch.randint(VOCAB_SIZE, (1, 64))
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    ours = flops_per_token(skeleton(CONFIG, fetch_model(str(path))), 64)
    # The formula also counts norms and biases, which are about 1% of so small a model.
    assert ours * 64 == pytest.approx(counter.get_total_flops(), rel=0.015)


def test_a_config_that_cannot_be_read_costs_only_the_flops():
    assert flops_per_token(SimpleNamespace(config=None), 64) is None


def test_compile_that_compiles_nothing_is_refused():
    with pytest.raises(Refusal, match="torch compiled nothing"):
        compile_now(SimpleNamespace(), lambda: None)
