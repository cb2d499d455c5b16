"""The LoRA parameters of an MoE model, in either layout, with the same values in both."""

from __future__ import annotations

from typing import Any

from mlflow_bench.workloads.moe_optimizer.config import Config

# Small enough that a step of AdamW is not rounded away in bfloat16.
INITIAL_SD = 0.01


class Adapters:
    """Attributes:
    parameters: What the optimizer is given.
    weights, gradients: One view per expert's matrix, in an order that no layout changes.
    """

    def __init__(self, config: Config, device: Any, seed: int) -> None:
        import torch

        def new(*shape: int) -> Any:
            parameter = torch.nn.Parameter(torch.empty(shape, dtype=getattr(torch, config.dtype), device=device))
            parameter.grad = torch.empty_like(parameter)
            self.parameters.append(parameter)
            return parameter

        self.parameters: list[Any] = []
        pairs = []
        for _ in range(config.layers):
            if config.layout == "fused":
                stacks = [new(config.experts, *shape) for shape in config.shapes]
                pairs += [(stack.data[e], stack.grad[e]) for e in range(config.experts) for stack in stacks]
            else:
                matrices = [new(*shape) for _ in range(config.experts) for shape in config.shapes]
                pairs += [(matrix.data, matrix.grad) for matrix in matrices]
        self.weights = [weight for weight, _ in pairs]
        self.gradients = [gradient for _, gradient in pairs]

        self._generator = torch.Generator(device).manual_seed(seed)
        for weight in self.weights:
            weight.normal_(std=INITIAL_SD, generator=self._generator)
        # The first expert and the last: a copy of every weight would count in the peak memory.
        count, per_expert = len(pairs), len(config.shapes)
        watched = sorted({*range(per_expert), *range(count - per_expert, count)})
        self._initial = {index: self.weights[index].clone() for index in watched}

    def fill_gradients(self) -> None:
        """Stand in for a backward pass."""
        for gradient in self.gradients:
            gradient.normal_(generator=self._generator)

    def descent(self) -> list[float]:
        """How far each watched matrix has moved against its latest gradient.

        AdamW's steps have much the same length whatever the gradient, so a norm would hide a wrong update.
        """
        distances = []
        for index, initial in self._initial.items():
            gradient = self.gradients[index].float()
            moved = initial.float() - self.weights[index].float()
            distances.append(float((moved * gradient).sum() / gradient.norm()))
        return distances
