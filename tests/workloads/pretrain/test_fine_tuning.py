"""LoRA and the fused losses, on tiny real models."""

from dataclasses import replace

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.pretrain import fused_loss
from mlflow_bench.workloads.pretrain.config import Config, Prepared
from mlflow_bench.workloads.pretrain.flops import flops_per_token
from mlflow_bench.workloads.pretrain.fused_loss import check_loss
from mlflow_bench.workloads.pretrain.hardware import Hardware
from mlflow_bench.workloads.pretrain.model import add_adapters, load, skeleton
from mlflow_bench.workloads.pretrain.training import Training
from mlflow_bench.workloads.shared.models import fetch_model
from tests.support.models import VOCAB_SIZE, tiny_model

torch = pytest.importorskip("torch")
pytest.importorskip("peft")

IDS = torch.randint(3, VOCAB_SIZE, (1, 2, 24), generator=torch.Generator().manual_seed(0))
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def start(path, dtype="float32", **changes):
    config = Config(learning_rate=1e-2, **changes)
    exact = dtype == "float32" and config.autocast == "off"
    prepared = Prepared(str(path), "eager", dtype, "none", "loop", exact, VOCAB_SIZE, chunk_size=7)
    torch.manual_seed(0)
    model = load(config, prepared)
    if config.lora:
        add_adapters(model, config)
    if config.loss != "stock":
        fused_loss.fuse_loss(model, config, prepared, IDS[0])
    return Training(config, model, torch.device("cpu"), "loop")


def loss_and_gradient(path, **changes):
    training = start(path, **changes)
    loss = training.accumulate(IDS).item()
    return loss, torch.cat([each.grad.flatten().float() for each in training.model.parameters() if each.requires_grad])


@pytest.mark.parametrize(
    ("kind", "settings", "changes", "tolerance"),
    [
        ("llama", {"tie_word_embeddings": True}, {}, 1e-5),
        ("llama", {}, {"lora": True, "gradient_checkpointing": True}, 1e-5),
        ("llama", {}, {"autocast": "bfloat16"}, 3e-2),
        ("llama", {}, {"autocast": "float16"}, 1e-2),
        ("llama", {}, {"dtype": "bfloat16", "lora": True}, 3e-2),
        ("gpt2", {}, {"lora": True}, 1e-5),
        ("phi", {}, {}, 1e-5),
        ("cohere", {"logit_scale": 0.3}, {}, 1e-5),
        ("granite", {"logits_scaling": 6.0}, {}, 1e-5),
        ("mixtral", EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5}, {}, 1e-5),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2}, {"lora": True}, 1e-5),
        ("mamba", {}, {}, 1e-4),
    ],
    ids=str,
)
def test_the_chunked_loss_and_all_gradients_are_the_stock_ones(tmp_path, kind, settings, changes, tolerance):
    path = tiny_model(tmp_path, kind, initializer_range=0.2, **settings)
    (stock, wanted), (chunked, found) = (loss_and_gradient(path, loss=each, **changes) for each in ("stock", "chunked"))
    assert chunked == pytest.approx(stock, rel=tolerance)
    assert (found - wanted).norm() < tolerance * wanted.norm()


def test_the_chunked_loss_keeps_no_logits_for_the_backward_pass(llama):
    def keeps_logits(loss):
        training, shapes = start(llama, loss=loss), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape) or each, lambda x: x):
            training.accumulate(IDS)
        return (IDS.numel(), VOCAB_SIZE) in shapes

    assert keeps_logits("stock") and not keeps_logits("chunked")


def plain_kernel(hidden, weight, bias, labels, softcap):
    logits = torch.nn.functional.linear(hidden, weight, bias)
    return torch.nn.functional.cross_entropy(softcap * torch.tanh(logits / softcap) if softcap else logits, labels)


def test_a_soft_cap_is_measured_and_chunked_refuses_it(tmp_path, monkeypatch):
    path = tiny_model(tmp_path, "gemma2", initializer_range=0.5, final_logit_softcapping=12.0)
    with pytest.raises(Refusal, match="soft-caps its logits"):
        start(path, loss="chunked")
    monkeypatch.setattr(fused_loss, "find_kernel", lambda *_: plain_kernel)
    assert loss_and_gradient(path, loss="liger")[0] == pytest.approx(loss_and_gradient(path)[0], rel=1e-5)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda *given: 1.01 * plain_kernel(*given), "the loss"),
        (lambda h, w, *rest: plain_kernel(h, w.detach() + 0 * w, *rest), "the gradient of the head's weight"),
        (lambda h, *rest: plain_kernel((h + h.detach()) / 2, *rest), "the gradient of the hidden states"),
    ],
)
def test_a_wrong_kernel_is_refused_at_start_up(llama, monkeypatch, kernel, fault):
    monkeypatch.setattr(fused_loss, "find_kernel", lambda *_: kernel)
    with pytest.raises(Refusal, match=f"{fault} is off by"):
        start(llama, loss="chunked")


@pytest.mark.parametrize(
    ("loss", "hardware", "reason"),
    [
        ("liger", Hardware("cpu", "CPU", 0), "needs an NVIDIA or AMD GPU"),
        ("cce", Hardware("mps", "MPS", 0), "needs an NVIDIA or AMD GPU"),
        ("cce", Hardware("cuda", "A100", 0, 8), "no backward pass in float32"),
    ],
)
def test_a_loss_that_cannot_run_is_refused(loss, hardware, reason):
    with pytest.raises(Refusal, match=reason):
        check_loss(loss, hardware, "float32")


def test_lora_trains_the_chosen_adapters_alone(llama):
    training = start(llama, lora=True, lora_rank=4, lora_alpha=2, lora_layers=1, lora_modules="q_proj, v_proj")
    before = {name: each.clone() for name, each in training.model.named_parameters()}
    losses = [training.step(IDS).item() for _ in range(3)]
    changed = {name: each for name, each in training.model.named_parameters() if not torch.equal(each, before[name])}
    assert all(".layers.1." in name and "lora_" in name for name in changed)
    assert sum(each.numel() for each in changed.values()) == 4 * (64 + 64) + 4 * (64 + 32)
    assert training.model.model.layers[1].self_attn.q_proj.scaling == {"default": 0.5}
    assert losses[0] == pytest.approx(loss_and_gradient(llama)[0]) and losses[2] < losses[0]


def test_an_unknown_module_is_refused_with_the_choices(llama):
    with pytest.raises(Refusal, match="have no 'query'; choose from down_proj, gate_proj, k_proj"):
        start(llama, lora=True, lora_modules="query")


def test_checkpointing_recomputes_no_layer_before_the_first_adapter(llama):
    training, calls = start(llama, lora=True, lora_layers=1, gradient_checkpointing=True), []
    for place, layer in enumerate(training.model.model.layers):
        layer.input_layernorm.register_forward_hook(lambda *_, place=place: calls.append(place))
    training.step(IDS)
    assert calls == [0, 1, 1]


@pytest.mark.parametrize("layers", [0, 3])
def test_flops_with_lora_agree_with_torchs_own_count(tmp_path, layers):
    from torch.utils.flop_counter import FlopCounterMode

    path = tiny_model(tmp_path, num_hidden_layers=12)
    with FlopCounterMode(display=False) as counter:
        start(path, lora=True, lora_layers=layers).accumulate(IDS)
    config = replace(Config(), lora=True, lora_layers=layers)
    add_adapters(model := skeleton(config, fetch_model(str(path))), config)
    # The formula also counts norms, and the gradient of the first adapted layer's input.
    assert flops_per_token(model, 24) * IDS.numel() == pytest.approx(counter.get_total_flops(), rel=0.02)
