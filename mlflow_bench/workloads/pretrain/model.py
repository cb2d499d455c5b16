"""Building the transformers model, as a skeleton to check or for real, with its adapters and on its ranks."""

from __future__ import annotations

import importlib.util
from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.pretrain.config import Config, Prepared
from mlflow_bench.workloads.shared.models import ModelFiles, explain
from mlflow_bench.workloads.shared.parameters import choose_lora_modules


def skeleton(config: Config, files: ModelFiles) -> Any:
    """The model with no memory behind its weights."""
    import torch

    try:
        with torch.device("meta"):
            return _random(config, files.path, attn_implementation="eager")
    except Exception as error:
        if "auto_map" in files.config and not config.trust_remote_code:
            raise Refusal(
                f"the model {config.model} needs Python code of its own; read it, then add trust_remote_code=true"
            ) from None
        raise Refusal(
            f"transformers cannot build {config.model} as a causal language model: {explain(error)} "
            "Choose another model, or update transformers."
        ) from None


def load(config: Config, prepared: Prepared) -> Any:
    """On the CPU, so that a seed gives the same random weights on every rank and device."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    options = {"dtype": getattr(torch, prepared.dtype), "attn_implementation": prepared.attention}
    if config.weights == "random":
        model = _random(config, prepared.path, **options)
    else:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            prepared.path, trust_remote_code=config.trust_remote_code, output_loading_info=True, **options
        )
        if missing := sorted(loading["missing_keys"]):
            raise Refusal(
                f"the checkpoint {config.model} lacks {len(missing)} of the model's weights, such as {missing[0]}; "
                "choose a full checkpoint, or weights=random"
            )
    # transformers may swap in another kernel with no more than a warning.
    if (used := model.config._attn_implementation) != prepared.attention:
        raise Refusal(f"transformers replaced attention={prepared.attention} with {used}; choose another attention")
    model.config.use_cache = model.config.get_text_config().use_cache = False
    if config.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def layers(model: Any) -> list[Any]:
    """The outermost repeated blocks."""
    kinds = set(getattr(model, "_no_split_modules", None) or ())

    def within(module: Any) -> list[Any]:
        if type(module).__name__ in kinds:
            return [module]
        return [layer for child in module.children() for layer in within(child)]

    return within(model)


def text_layers(model: Any) -> list[Any]:
    """In order, without those of a vision or audio tower."""
    used = {id(each) for each in text_parameters(model).values()}
    return [layer for layer in layers(model) if any(id(each) in used for each in layer.parameters())]


def text_parameters(model: Any) -> dict[str, Any]:
    """Parameters by name, without those of a vision or audio tower, which text never reaches."""
    if model.config.get_text_config() is model.config:
        return dict(model.named_parameters())
    used = {id(each) for part in (model.get_decoder(), model.get_output_embeddings()) for each in part.parameters()}
    return {name: each for name, each in model.named_parameters() if id(each) in used}


def _random(config: Config, path: str, **options: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = AutoConfig.from_pretrained(path, trust_remote_code=config.trust_remote_code)
    return AutoModelForCausalLM.from_config(settings, trust_remote_code=config.trust_remote_code, **options)


def add_adapters(model: Any, config: Config) -> dict[str, object]:
    """Freeze the model, and put adapters into it. Returns the settings that took effect."""
    if importlib.util.find_spec("peft") is None:
        raise Refusal("lora=true needs peft; run `pip install peft`")
    import peft
    import torch
    from transformers.pytorch_utils import Conv1D

    layers = text_layers(model)[-config.lora_layers :]
    inside = {module for layer in layers for module in layer.modules()}
    # A subclass, such as a mixture's router, may return more than a product.
    targets = {name: m for name, m in model.named_modules() if m in inside and type(m) in (torch.nn.Linear, Conv1D)}
    if not targets:
        raise Refusal(f"the layers of {config.model} have nothing that LoRA can adapt; use lora=false")
    names = choose_lora_modules(config, {path.rpartition(".")[2] for path in targets})
    targets = {path: module for path, module in targets.items() if path.rpartition(".")[2] in names}
    settings = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    # Only reentrant checkpointing needs a gradient for the input, which takes the backward pass through layers with
    # no adapter. transformers and peft each ask for it, and only the last request can be taken back.
    model.disable_input_require_grads()
    try:
        peft.get_peft_model(model, settings)
    except ValueError as error:
        raise Refusal(
            f"peft cannot adapt {config.model}: {explain(error)} Set lora_modules to some of {', '.join(sorted(names))}"
        ) from None
    model.disable_input_require_grads()
    return {"lora_layers": len(layers), "lora_modules": ",".join(sorted(names))}


def choose_parallel(wanted: str, ranks: int) -> str:
    if wanted == "auto":
        return "ddp" if ranks > 1 else "none"
    if ranks == 1:
        raise Refusal(f"parallel={wanted} needs several ranks, and there is one; add nproc=2, or leave out parallel")
    return wanted


def place(model: Any, parallel: str, device: Any, *, compile: bool) -> Any:
    """The module to call. Its parameters are the ones to optimize."""
    import torch

    if parallel == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
        # Sharding moves one layer at a time to the device, so the whole model need not fit there.
        for layer in layers(model):
            if compile:  # FSDP's hooks break the graph between layers in any case.
                layer.compile()
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    model = model.to(device)
    if parallel == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(
            model,
            device_ids=[device.index] if device.type == "cuda" else None,
            find_unused_parameters=len(text_parameters(model)) < len(list(model.parameters())),
        )
    return torch.compile(model) if compile else model
