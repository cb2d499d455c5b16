"""A workload of your own: is fused attention faster than writing it out?

mlflow-bench run examples/workload.py --seq_len 1024
python examples/workload.py
"""

from dataclasses import dataclass

import mlflow_bench
from mlflow_bench import Trial, param, workload


@dataclass(frozen=True)
class Config:
    seq_len: int = param(256, "tokens in the sequence", minimum=1)
    fused: bool = param(False, "use torch's fused kernel")


@workload(variants={"plain": {}, "fused": {"fused": True}}, requires=["torch"], steps=20, warmup=3)
def attention(config: Config, trial: Trial) -> None:
    """One attention layer, forward and backward."""
    import torch

    q, k, v = torch.randn(3, 1, 8, config.seq_len, 64, device=trial.use_torch()).unbind()
    q.requires_grad_()
    for step in trial.steps():
        with step.stage("forward"):
            if config.fused:
                out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
            else:
                out = (q @ k.mT / 8).softmax(-1) @ v
            loss = out.square().mean()
        with step.stage("backward"):
            torch.autograd.grad(loss, q)
        step.log(tokens=config.seq_len, loss=loss)


if __name__ == "__main__":
    result = mlflow_bench.run(attention)
    print(result)
    print(result.to_frame()[["variant", "step_ms", "peak_memory_mib"]])
