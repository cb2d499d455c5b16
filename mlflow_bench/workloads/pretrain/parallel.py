"""Putting the model on its device, alone or as one of several ranks."""

from __future__ import annotations

from typing import Any

from mlflow_bench import Refusal
from mlflow_bench.workloads.pretrain.model import layers, text_parameters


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
