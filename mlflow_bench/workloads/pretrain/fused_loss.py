"""Putting a fused kernel in the place of a model's head and loss, once it is shown to compute the same.

Models scale or soft-cap their logits under many config keys. None is looked up: what follows the head is measured.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.pretrain.config import Config, Prepared
from mlflow_bench.workloads.pretrain.hardware import Hardware
from mlflow_bench.workloads.pretrain.training import FIRST_LOSS_SCALE, mixed_precision
from mlflow_bench.workloads.shared.parameters import LOW_PRECISION_TOLERANCE

_CHECKED_TOKENS = 32
# Of the loss and of a gradient, relative. The stock loss rounds its logits to 16 bits, and a kernel may not.
_EXACT, _ROUNDED = (1e-4, 1e-3), (LOW_PRECISION_TOLERANCE, 0.1)
# A soft cap leaves the first as it is, and turns the second into the cap. Both are exact in 16 bits.
_TINY, _HUGE = 2.0**-6, 2.0**15
_IGNORED = -100
# From hidden states (tokens, width), the head's weight and bias, labels and a soft cap, to the mean loss.
Kernel = Callable[[Any, Any, Any, Any, float | None], Any]

_PACKAGES = {"liger": ("liger_kernel", "liger-kernel"), "cce": ("cut_cross_entropy", "cut-cross-entropy")}


@dataclass(frozen=True)
class HeadLoss:
    """The model's logits are `softcap * tanh(scale * head(hidden) / softcap)`."""

    kernel: Kernel
    dtype: Any
    scale: float
    softcap: float | None

    def __call__(self, hidden: Any, weight: Any, bias: Any, input_ids: Any) -> Any:
        import torch

        # Shifting the labels saves a copy of the hidden states.
        labels = torch.nn.functional.pad(input_ids[:, 1:], (0, 1), value=_IGNORED).flatten()
        if self.scale != 1:
            hidden, bias = hidden * self.scale, None if bias is None else bias * self.scale
        # Autocast does not reach into a kernel.
        operands = [None if each is None else each.to(self.dtype) for each in (hidden.flatten(0, 1), weight, bias)]
        with torch.autocast(hidden.device.type, enabled=False):
            return self.kernel(operands[0], operands[1], operands[2], labels, self.softcap).float()


def fuse_loss(model: Any, config: Config, prepared: Prepared, input_ids: Any) -> None:
    """From here on the model returns a loss and no logits. `input_ids` are a batch, on the device that trains."""
    import torch
    from transformers.modeling_outputs import CausalLMOutput

    head, sample = model.get_output_embeddings(), input_ids[:1, :_CHECKED_TOKENS]
    if type(head) is not torch.nn.Linear:
        raise Refusal(f"the head of {config.model} is no plain linear layer, as loss={config.loss} needs; use stock")
    dtype = getattr(torch, prepared.dtype if config.autocast == "off" else config.autocast)
    with _runnable(model, prepared, sample.device):
        loss = HeadLoss(find_kernel(config, prepared.chunk_size), dtype, *_after_head(model, sample))
        _check(model, loss, sample, config, _EXACT if prepared.exact else _ROUNDED)

    whole_model, held = model.forward, []

    def hold(hidden: Any) -> Any:
        held.append(hidden)
        return hidden.new_zeros(len(hidden), 1, head.out_features)

    # Inside the model's own forward, FSDP has gathered the head, and DDP sees its gradient.
    def forward(input_ids: Any, labels: Any) -> Any:
        output = whole_model(input_ids=input_ids)
        return CausalLMOutput(loss=loss(held.pop(), head.weight, head.bias, labels) + _router_loss(model, output))

    head.forward, model.forward = hold, forward


@contextmanager
def _runnable(model: Any, prepared: Prepared, device: Any) -> Iterator[None]:
    """Without dropout, which would use up random numbers. A model that is to be sharded may not fit on the device."""
    on_host = prepared.parallel == "fsdp"
    if on_host:
        model.set_attn_implementation("eager")
    else:
        model.to(device)
    model.eval()
    yield
    model.train()
    if on_host:
        model.set_attn_implementation(prepared.attention)


def _after_head(model: Any, sample: Any) -> tuple[float, float | None]:
    """The scale and the soft cap, from what the model makes of chosen outputs of its head."""
    import torch

    def chosen(module: Any, inputs: Any, output: Any) -> Any:
        values = torch.zeros_like(output, dtype=torch.float32)
        values[..., 0], values[..., 1] = _TINY, _HUGE
        return values

    with torch.no_grad(), model.get_output_embeddings().register_forward_hook(chosen):
        tiny, huge = model(input_ids=sample.to(model.device)).logits[0, 0, :2].tolist()
    scale = float(f"{tiny / _TINY:.6g}")
    return scale, huge if huge < scale * _HUGE / 2 else None


def _router_loss(model: Any, output: Any) -> Any:
    """What a mixture of experts adds to its loss, where its config asks for that."""
    extra = getattr(output, "aux_loss", None)
    return 0.0 if extra is None else extra * getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)


def _check(model: Any, loss: HeadLoss, sample: Any, config: Config, tolerances: tuple[float, float]) -> None:
    """Equal gradients at the head mean equal gradients in all that comes before it."""
    import torch

    head, stock = model.get_output_embeddings(), {}

    def cut(module: Any, inputs: Any) -> Any:
        stock["hidden states"] = inputs[0].detach().requires_grad_()
        return stock["hidden states"]

    def gradients(value: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        trained = {f"gradient of the {name}": each for name, each in tensors.items() if each.requires_grad}
        found = torch.autograd.grad(value * FIRST_LOSS_SCALE, list(trained.values()))
        return {"loss": value.detach(), **dict(zip(trained, found, strict=True))}

    ids = sample.to(model.device)
    with head.register_forward_pre_hook(cut), mixed_precision(config, ids.device):
        output = model(input_ids=ids, labels=ids)
    if not stock:
        raise Refusal(f"{config.model} does not call its head, so loss={config.loss} cannot replace it; use stock")
    stock |= {f"head's {name}": each for name, each in head.named_parameters()}
    expected = gradients(output.loss, stock)
    ours = {name: each.detach().to(sample.device).requires_grad_(each.requires_grad) for name, each in stock.items()}
    value = loss(ours["hidden states"], ours["head's weight"], ours.get("head's bias"), sample)
    value = value + torch.as_tensor(_router_loss(model, output)).item()
    for name, found in gradients(value, ours).items():
        wanted, tolerance = expected[name].to(found.device), tolerances[name != "loss"]
        size = torch.linalg.vector_norm(wanted, dtype=torch.float32)
        error = (torch.linalg.vector_norm(found.sub_(wanted), dtype=torch.float32) / size).item()
        if not error <= tolerance:
            raise Refusal(
                f"loss={config.loss} does not compute what {config.model} does: the {name} is off by {error:.2%}, "
                f"and {tolerance:.2%} is allowed; use loss=stock"
            )


def check_loss(loss: str, hardware: Hardware, compute_dtype: str) -> None:
    import torch

    if loss == "chunked" and not hasattr(torch.nn.functional, "linear_cross_entropy"):
        raise Refusal(f"loss=chunked needs linear_cross_entropy, which torch {torch.__version__} lacks; install 2.13")
    if loss not in _PACKAGES:
        return
    module, package = _PACKAGES[loss]
    if not hardware.is_card:
        raise Refusal(f"loss={loss} needs an NVIDIA or AMD GPU, and this is the {hardware.name}; use loss=chunked")
    if loss == "cce" and compute_dtype == "float32":
        raise Refusal("loss=cce has no backward pass in float32; use dtype=bfloat16, or autocast")
    if importlib.util.find_spec(module) is None:
        raise Refusal(f"loss={loss} needs its package; run `pip install {package}`")


def choose_chunk_size(config: Config, hardware: Hardware) -> int:
    """Every chunk reads the whole head, so torch's own choice, often 8 or 16 tokens, is slow."""
    return min(config.chunk_size or (1024 if hardware.is_card else 256), config.batch_size * config.seq_len)


def find_kernel(config: Config, chunk_size: int) -> Kernel:
    if config.loss == "liger":
        return _liger()
    return _cce() if config.loss == "cce" else _chunked(chunk_size, compiled=config.compile)


def _chunked(chunk_size: int, *, compiled: bool) -> Kernel:
    import torch

    options = torch.nn.LinearCrossEntropyOptions(
        batch_chunk_size=chunk_size, chunking_method=None, allow_retain_graph=compiled
    )

    def kernel(hidden: Any, weight: Any, bias: Any, labels: Any, softcap: float | None) -> Any:
        if softcap:
            raise Refusal("this model soft-caps its logits, which loss=chunked cannot; use loss=stock, liger or cce")
        return torch.nn.functional.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, options=options)

    return kernel


def _liger() -> Kernel:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    def kernel(hidden: Any, weight: Any, bias: Any, labels: Any, softcap: float | None) -> Any:
        return liger_fused_linear_cross_entropy(hidden, weight, labels, bias=bias, softcap=softcap)

    return kernel


def _cce() -> Kernel:
    from cut_cross_entropy import linear_cross_entropy

    def kernel(hidden: Any, weight: Any, bias: Any, labels: Any, softcap: float | None) -> Any:
        if bias is not None:
            raise Refusal("this model's head has a bias, which loss=cce cannot add; use loss=chunked or liger")
        return linear_cross_entropy(hidden, weight, labels, softcap=softcap)

    return kernel
