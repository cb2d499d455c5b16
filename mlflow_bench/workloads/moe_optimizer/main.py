"""AdamW over an MoE model's LoRA parameters: a tensor per expert, against one per layer."""

from __future__ import annotations

from typing import Any

from mlflow_bench import Trial, workload
from mlflow_bench.workloads.moe_optimizer.config import GPU_DEFAULTS, Config, translate
from mlflow_bench.workloads.moe_optimizer.memory import keep_freed_memory, refuse_what_cannot_fit

# Small enough that a step of AdamW is not rounded away in bfloat16.
INITIAL_SD = 0.01
LEARNING_RATE = 1e-4
MAX_GRAD_NORM = 1.0
# The layouts add up the gradient's norm in different orders, and so round the clipped gradients differently.
TOLERANCE = {"bfloat16": 2e-2, "float32": 1e-3}
# Those roundings add up, while the movement against the latest gradient shrinks. Later, they would pass for a fault.
COMPARED_AFTER_STEPS = 12


class Adapters:
    """The LoRA parameters of an MoE model, in either layout, with the same values in both.

    Attributes:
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


def make_optimizer(config: Config, parameters: list[Any]) -> Any:
    import torch

    mode = {"fused": True} if config.adamw == "fused" else {"foreach": config.adamw == "foreach"}
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, **mode)


@workload(
    variants={"fragmented": {"layout": "fragmented"}, "fused": {"layout": "fused"}},
    matrix={"experts": [1, 8, 64], "adamw": ["loop"]},
    gpu_defaults=GPU_DEFAULTS,
    prepare=refuse_what_cannot_fit,
    requires=["torch"],
    install="pip install 'mlflow-bench[moe-optimizer]'",
    preload=["torch", "torch._dynamo"],  # An optimizer imports the second.
    aliases={"inter": "intermediate", "iters": "steps"},
    translate=translate,
    device="cpu",
    steps=10,
    warmup=2,
)
def moe_optimizer(config: Config, trial: Trial) -> None:
    import torch

    device = trial.use_torch()
    trial.effective(keep_freed_memory=keep_freed_memory(config.keep_freed_memory, on_cpu=device.type == "cpu"))
    adapters = Adapters(config, device, trial.seed)
    optimizer = make_optimizer(config, adapters.parameters)
    trial.record(tensors=len(adapters.parameters), elements=sum(each.numel() for each in adapters.parameters))

    def clip() -> None:
        torch.nn.utils.clip_grad_norm_(adapters.parameters, MAX_GRAD_NORM)

    for step in trial.steps():
        with step.untimed():
            adapters.fill_gradients()
        with step.stage("clip"):
            clip()
        with step.stage("optimizer"):
            optimizer.step()
        # Extra steps for energy differ in number between variants, so the comparison comes before them.
        if step.phase != "energy" and step.index + 1 == min(trial.n_warmup + trial.n_steps, COMPARED_AFTER_STEPS):
            with step.untimed():
                trial.output("update", adapters.descent(), tolerance=TOLERANCE[config.dtype])

    def whole_step() -> None:
        clip()
        optimizer.step()

    trial.repeat("step", whole_step)
    trial.repeat("clip", clip)
    trial.repeat("optimizer", optimizer.step)
